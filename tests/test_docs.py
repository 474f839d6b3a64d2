"""The manual names all that there is, and its examples and commands run."""

import re
import shlex
import shutil
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer

import qtool
from docs import generate
from qtool.backend import choose_backend
from qtool.cli import app
from qtool.plugin import registry
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import shipped_recipes
from qtool.recipe.tables import ENV_ALIASES
from qtool.testing import checks
from tests.helpers import QUICK, REPOSITORY, python, rows

PAGES = {
    str(path.relative_to(REPOSITORY)): path
    for pattern in ("*.md", "docs/*.md", "plugins/example/*.md")
    for path in sorted(REPOSITORY.glob(pattern))
}
BLOCK = re.compile(r"(?:`([\w/.]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)

SHORT = "--set train.steps=640 --set train.warmup_steps=320 --set eval.every_steps=0"
SHORT += f" --backend {choose_backend(None)}"  # that of this process
SHORTENED = {
    "train": SHORT,
    "eval": "--episodes 1",
    "experiment": f"{SHORT} --seeds 1 --episodes 2",
    "tune": f"{SHORT} --trials 1 --seeds 1 --episodes 2",
}
# These need real time, a person, a cluster, gigabytes or minutes. They are only parsed here.
NOT_RUN = re.compile("dino|dodge|flappy|my-play|runs/four|--scheduler|pong-gpu|atari-[nlb]")
SLOW_PAGES = ("docs/atari.md", "docs/experiments.md", "docs/results.md")
SLOW_PAGES += ("docs/demonstrations.md", "docs/screen.md", "plugins/example/README.md")
SLOW_PAGES += ("docs/actions.md", "docs/games.md", "docs/memory.md", "docs/vector.md")
PAGE_MARKS = dict.fromkeys(SLOW_PAGES, pytest.mark.slow)
PAGE_MARKS["docs/export.md"] = pytest.mark.every_backend  # exporting needs TensorFlow


def text(name):
    return PAGES[name].read_text(encoding="utf-8")


def quoted(name):
    return set(re.findall(r"`([\w.-]+)`", text(f"docs/{name}")))


def write_the_example_environment():
    Path("my_env.py").write_text(BLOCK.search(text("docs/environments.md"))[3], "utf-8")


def commands(block):
    for line in block.splitlines():
        for part in line.split("&&"):
            words = shlex.split(part, comments=True)
            words = [name for word in words for name in expanded(word)]
            if words:
                yield [words[0].removeprefix(".venv/bin/"), *words[1:]]


def expanded(word):
    found = re.fullmatch(r"(.*)\{(.*)\}(.*)", word)
    return [found[1] + name + found[3] for name in found[2].split(",")] if found else [word]


@pytest.mark.parametrize("name", PAGES)
def test_every_command_is_one_that_exists(name):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    packages = {re.split("[>;]", need)[0] for need in project["optional-dependencies"]["all"]}
    blocks = [block for _, language, block in BLOCK.findall(text(name)) if language == "sh"]
    for words in (words for block in blocks for words in commands(block)):
        match words:
            case ["qtool", *rest]:
                command = typer.main.get_command(app)
                while rest and rest[0] in getattr(command, "commands", ()):
                    command = command.commands[rest.pop(0)]
                command.make_context("qtool", rest[: rest.index(">")] if ">" in rest else rest)
            case ["python", "-m", module, *_]:
                assert find_spec(module)
            case ["pip", "install", *names]:
                assert {n for n in names if n[0] not in ".-"} <= {*packages, "uv", "freegames"}
            case _:
                assert words[0] in ("python3", "uv", "pytest", "sudo", "dask"), words


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=PAGE_MARKS.get(name, ()))
        for name in PAGES
        if BLOCK.search(text(name))
    ],
)
def test_the_examples_and_commands_of_a_page_run(name, cli, pip_install):
    """From top to bottom in one folder, with shorter runs."""
    for folder in ("recipes", "benchmarks/study", "plugins/example"):
        shutil.copytree(REPOSITORY / folder, folder)
    if name == "README.md":
        write_the_example_environment()
    if name == "docs/formats.md":
        follow(["qtool", "train", "frozenlake"], cli, pip_install)
    if name == "docs/export.md" and choose_backend(None) != "tensorflow":
        pytest.skip("TensorFlow converts")
    names = {}
    for file, language, block in BLOCK.findall(text(name)):
        if file:
            Path(file).write_text(block, "utf-8")
            if "/src/" in file:  # in place of the editable install
                pip_install(f"./{Path(file).parts[0]}")
        elif language == "python":
            exec(block, names)
        elif language == "toml" and not NOT_RUN.search(block):
            Path("example.toml").write_text(block, "utf-8")
            assert cli("check", "example.toml").exit_code == 0
        else:
            known = "sh", "toml", "text", "mermaid", "powershell"  # see the test for the last
            assert language in known, f"Nothing runs ```{language}."
        for words in commands(block) if language == "sh" else ():
            follow(words, cli, pip_install)


def follow(words, cli, pip_install):
    """Run one command of the manual. One that is left out must be named here, with the reason."""
    match words:
        case ["pip", "install", *_, folder] if folder.startswith("./"):
            pip_install(folder)
        case ["qtool", "play", *rest]:
            assert "Your move" in cli("play", *rest).stdout
        case ["qtool", "plugins", "test", name]:  # it changes sys.path
            result = python("-m", "qtool", "plugins", "test", name)
            assert result.returncode == 0, result.stdout
        case ["qtool", *rest, ">", file]:
            result = cli(*rest)
            assert result.exit_code == 0, (words, result.output)
            Path(file).write_bytes(result.stdout_bytes)
            read_recipe(file)
        case ["qtool", _, *rest] if NOT_RUN.search(" ".join(rest)):
            pass
        case ["qtool", name, *rest]:
            result = cli(name, *rest, *SHORTENED.get(name, "").split())
            assert result.exit_code == 0, (words, result.output)
        case ["python3", "-m", "venv", _] | ["pytest", *_] | ["uv", "pip", *_, ".[dev]"]:
            pass  # .ci/run runs these
        case ["pip", "install", *names] if not any("/" in name for name in names):
            pass  # these are already installed
        case ["sudo", "apt", "install", *_] | ["dask", "scheduler" | "worker", *_]:
            pass  # these change the machine, or never end
        case ["python", "-m", module, *_] if module.startswith("benchmarks."):
            pass  # these take up to hours
        case _:
            pytest.fail(f"This test does not know how to run: {shlex.join(words)}")


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(name):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text(name)):
        path = PAGES[name].parent / file if file else PAGES[name]
        assert path.exists(), file
        headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else ()
        slugs = {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
        assert not anchor or anchor in slugs, (file, anchor)


@pytest.mark.parametrize("name", PAGES)
def test_every_key_that_is_named_exists(name):
    for table, key in re.findall(rf"(?:`|--set \"?)({'|'.join(CORE)})\.(\w+)", text(name)):
        known = {k for own in (CORE[table], *kinds_of(table).values()) for k in own.model_fields}
        users_own = {"chance", "width", "step", "retries", "KEY"}
        assert key in {"kind", *known, *ENV_ALIASES, *users_own}, f"{table}.{key}"


def test_the_powershell_commands_are_the_others_in_its_syntax():
    blocks = [(language, block) for _, language, block in BLOCK.findall(text("README.md"))]
    ours = [block for language, block in blocks if language == "sh" and "venv" in block]
    theirs = [block for language, block in blocks if language == "powershell"]
    assert len(ours) == len(theirs) == 2
    for posix, windows in zip(ours, theirs, strict=True):
        expected = posix.replace("python3", "py").replace(".venv/bin/", ".venv\\Scripts\\")
        assert windows == expected.replace(" && ", "; ")


def test_the_generated_pages_are_current():
    for path, content in generate.pages().items():
        assert path.read_text("utf-8") == content, "Run: python -m docs.generate"


def test_every_shipped_recipe_is_listed():
    assert "frozenlake" in shipped_recipes()
    assert shipped_recipes().keys() <= quoted("recipes.md") & quoted("results.md")


def test_every_method_and_check_is_described():
    entries = [e for e in registry.installed() if e.category in ("replay", "exploration", "agents")]
    assert {"uniform", "dqn"} < {entry.name for entry in entries} <= quoted("methods.md")
    assert {"shapes"} < {check.name for check in checks("qtool")} <= quoted("plugins.md")


def test_every_logged_column_is_explained():
    goals = {"window_episodes": 5, "solved_at": 0, "stop_learning_at": 0}
    run = qtool.train(QUICK, overrides={"replay.kind": "prioritized", "train": goals}, quiet=True)
    columns = {log.name: rows(log)[0].keys() for log in run.run_dir.glob("*.csv")}
    assert {"beta", "loss", "learning_stopped_at_step"} <= columns["progress.csv"]
    assert columns.pop("progress.csv") <= quoted("metrics.md")
    assert {column for log in columns.values() for column in log} <= quoted("formats.md")


def test_the_example_environment_is_learned(cli):
    write_the_example_environment()
    assert cli("init", "my_env.py:Corridor").exit_code == 0
    assert "Nothing wrong" in cli("check", "corridor.toml").stdout
    run = qtool.train("corridor.toml", overrides={"train.steps": 4000}, quiet=True)
    assert run.best_return > 0.9
