import json
import re
import sys
from importlib.resources import files
from pathlib import Path

import nbclient
import nbformat
import pytest
from typer.testing import CliRunner

import qtool
from qtool.cli import app
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import shipped_recipes
from tests.helpers import QUICK, python


def completed(line):
    words = line.split(" ")
    asking = {"_QTOOL_COMPLETE": "complete_bash", "COMP_WORDS": line}
    return CliRunner().invoke(app, env=asking | {"COMP_CWORD": str(len(words) - 1)}).stdout.split()


def test_the_shell_completes_recipes_and_files():
    Path("cars").mkdir()
    for name in ("cart.toml", "cart.txt", "cars/red.toml"):
        Path(name).touch()
    assert set(completed("qtool train car")) == {
        *(name for name in shipped_recipes() if name.startswith("cartpole")),
        *("cart.toml", "cars/red.toml"),
    }
    assert completed("qtool experiment taxi cars/") == ["cars/red.toml"]


def test_the_shell_completes_keys_and_their_values():
    assert completed("qtool train taxi --set agent.ga") == ["agent.gamma=", "agent.gamma=0.99"]
    assert {"replay.alpha=", "replay.capacity="} < set(completed("qtool check taxi --set replay."))
    assert completed("qtool train taxi --set replay.kind=pr") == ["replay.kind=prioritized"]
    assert completed("qtool resume run --set nothing") == []


def test_the_version(cli):
    assert cli("--version").stdout == f"qtool {qtool.__version__}\n"


def test_the_shipped_recipes_are_listed_and_can_be_copied(cli):
    listed = {row["name"]: row["summary"] for row in json.loads(cli("recipes", "--json").stdout)}
    assert listed.keys() == shipped_recipes().keys()
    assert listed["cartpole"] == "A deep Q-network that balances a pole on a cart."
    Path("mine.toml").write_bytes(cli("recipes", "taxi").stdout_bytes)
    assert read_recipe("mine.toml") == read_recipe("taxi")
    assert "Did you mean `taxi`?" in cli("recipes", "taxy").stderr


COMMANDS = [
    ["recipes"],
    ["plugins"],
    ["check", QUICK],
    ["train", QUICK],
    ["eval", "no"],
]
COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349][0-8])(?:;\d+)*m")


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_no_color_turns_the_colours_off(cli, monkeypatch, words):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = cli(*words)
    monkeypatch.setenv("NO_COLOR", "1")
    plain = cli(*words)
    assert coloured.exit_code == plain.exit_code == (2 if words[0] == "eval" else 0)
    assert COLOUR.search(coloured.output)
    assert plain.output
    assert not COLOUR.search(plain.output)


@pytest.mark.parametrize("words", COMMANDS[:3], ids=lambda words: words[0])
def test_a_narrow_terminal_cuts_nothing_off(cli, monkeypatch, words):
    def letters(width):
        monkeypatch.setenv("COLUMNS", str(width))
        lines = cli(*words).stdout.splitlines()
        assert max(map(len, lines)) <= width
        return sorted(re.findall("[a-z]", "".join(lines)))

    assert letters(44) == letters(200)


@pytest.mark.parametrize(
    ("module", "words", "message"),
    [
        ("optuna", ["tune", QUICK, "--trials", 1, "--out", "o"], "optuna, from the `tune` extra"),
        ("pandas", ["report", "."], "pandas, from the `plots` extra"),
        ("tensorboardX", ["train", QUICK, "--tensorboard"], "from the `tensorboard` extra"),
        ("ale_py", ["train", "pong"], "ale-py, from the `atari` extra"),
    ],
)
def test_a_missing_extra_is_named_with_a_command(cli, monkeypatch, module, words, message):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("PATH", "")
    result = cli(*words)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert f"Run: {sys.executable} -m pip install " in result.stderr


def test_the_help_shows_a_switch_as_one_and_cuts_no_name_off(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    shown = cli("train", "--help").stdout
    assert ("--tensorboard" in shown, "<bool>" in shown) == (True, False)


def test_the_types_are_published():
    assert files("qtool").joinpath("py.typed").is_file()


def test_a_plugin_that_imports_keras_gets_the_recipes_backend(install, tmp_path):
    install("eager", "import keras")
    script = "import qtool, sys\nfrom qtool.recipe.reader import read_recipe\n"
    script += "read_recipe('pong-gpu')\nprint(sys.modules['keras'].backend.backend())"
    result = python("-c", script, PYTHONPATH=str(tmp_path / "site"), KERAS_BACKEND="tensorflow")
    assert result.stdout == "jax\n"


NOTEBOOK = """
import gymnasium, qtool

class Coin(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, action, True, False, {}

run = qtool.train({"env": {"id": Coin}, "train": {"steps": 2000}})
qtool.load(run.run_dir).act(0)
"""


def test_a_notebook_has_one_live_table_and_its_own_environment(monkeypatch, tmp_path):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    table, action = nbclient.execute(notebook).cells[0].outputs
    assert "100%" in table.data["text/html"]
    assert action.data["text/plain"] == "1"
