"""Long dotted keys are refused before they are parsed, and backslashes in a path are explained."""

import tomllib
from pathlib import Path

import pytest

from qtool import InputError
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides, parse_assignment
from qtool.recipe.syntax import parse_toml

DOTS = ".".join("a" * 20_000)
SPACED = " . ".join(['"a"', "'b.#'", "1", '""', r'"\""'] * 4000)
ENV = '[env]\nid = "CartPole-v1"\n'


@pytest.fixture
def no_parsing(monkeypatch):
    loads = tomllib.loads
    monkeypatch.setattr(
        tomllib, "loads", lambda text: pytest.fail("parsed") if len(text) > 1000 else loads(text)
    )


@pytest.mark.usefixtures("no_parsing")
@pytest.mark.parametrize("key", [DOTS, SPACED], ids=["bare", "quoted"])
@pytest.mark.parametrize(
    "line",
    [
        "kwargs.KEY = 1",
        "[env.kwargs.KEY]",
        "[[env.kwargs.KEY]]",
        "kwargs = { x = [{ KEY = 1 }] }",
        "KEY",
        "# it's \"\"\"\nkwargs = { x = '''\"''''', y = \"\"\"#\\\\\"\"\"\", z = '\\', KEY = 1 }",
    ],
)
def test_a_long_key_is_refused_before_it_is_parsed(write_recipe, key, line):
    write_recipe(ENV + line.replace("KEY", key), "base.toml")
    with pytest.raises(InputError, match=r"base\.toml nests .* the limit of 16"):
        read_recipe(write_recipe('extends = "base.toml"'))


@pytest.mark.usefixtures("no_parsing")
def test_so_is_one_in_a_flag():
    with pytest.raises(InputError, match="the limit of 16"):
        parse_assignment(f"env.kwargs={{ {DOTS} = 1 }}")
    with pytest.raises(InputError, match="the limit of 16"):
        from_overrides(dict([parse_assignment(f"env.kwargs.{DOTS}=1")]), "--set")
    assert parse_assignment(f"env.id={DOTS}") == ("env.id", DOTS)


@pytest.mark.parametrize(
    "text",
    [
        *(f"x = {quote}{DOTS}{quote}" for quote in ('"', "'", '"""', "'''")),
        f'x = """\n""\\"\n{DOTS} = 1\n"""',
        f'x = "\\"{DOTS}"',
        f'"{DOTS}" = 1 # {DOTS}',
        f"x = {[0.5] * 5000}",
        "\n".join(f"a{number}.b = 1.5" for number in range(100)),
        f"{'.'.join('a' * 16)} = 1.5",
    ],
    ids=lambda text: text[:12],
)
def test_other_dots_are_left_alone(text):
    assert parse_toml(text) == tomllib.loads(text)


@pytest.mark.parametrize(
    ("text", "key", "written"),
    [
        *(("[env]\nid = PATH", "env.id", rf"envs\{letter}est.py:E") for letter in "tnbfr"),
        ("extends = PATH", "extends", r"recipes\base"),
        (ENV + "wrappers = [PATH]", "env.wrappers", r"my envs\frames.py:Skip"),
        (ENV + "[train]\ninit_from = PATH", "train.init_from", r"runs\first"),
        (ENV + "[network]\nkind = PATH", "network.kind", r"C:\nets\tiny.py:build"),
        (ENV + "kwargs = { level = PATH }", "env.kwargs.level", r"levels\first"),
    ],
)
def test_a_windows_path_in_double_quotes_is_explained(write_recipe, text, key, written):
    Path("levels/first").mkdir(parents=True)
    with pytest.raises(InputError) as caught:
        read_recipe(write_recipe(text.replace("PATH", f'"{written}"')))
    assert f'recipe.toml: {key} = "{written}" has a' in str(caught.value)
    assert str(caught.value).endswith('backslashes: "{}".'.format(written.replace("\\", "/")))


def test_so_is_one_in_a_python_string():
    with pytest.raises(InputError, match=r"has a tab in its path.*envs/test\.py:E"):
        from_overrides({"env.id": "envs\test.py:E"}, "overrides")


def test_text_that_is_no_path_may_have_any_character():
    kwargs = {"map": "SF\nFG", "path": "up\tdown", "files": "a.png\nb.png"}
    assert from_overrides({"env.kwargs": kwargs}, "").tables == {"env": {"kwargs": kwargs}}
