"""The flags that several commands share, and their completion in the shell."""

import warnings
from glob import escape, glob
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any

import typer

from qtool.backend import BACKENDS
from qtool.plugin.options import Options, describe
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.inline import inline_toml
from qtool.recipe.sources import Source, from_overrides, parse_assignment, shipped_recipes
from qtool.recipe.tables import ENV_ALIASES, TopLevel


def _complete_recipe(incomplete: str) -> list[str]:
    start = expanduser(incomplete)
    found = glob(f"{escape(start)}*") + glob(f"{escape(start)}*/*")  # noqa: PTH207
    files = [incomplete + path[len(start) :] for path in sorted(found) if path.endswith(".toml")]
    return [*shipped_recipes(), *files]


def complete_assignment(incomplete: str) -> list[str]:
    """Complete KEY=VALUE without reading the recipe, which could run the user's code."""
    with warnings.catch_warnings(action="ignore"):
        values = _values_by_key()
    keys = [key for key in values if f"{key}=".startswith(incomplete)]
    if len(keys) > 1:
        return [f"{key}=" for key in keys]
    # Offering several values stops the shell from adding a space after the equals sign.
    key = keys[0] if keys else incomplete.partition("=")[0]
    return [f"{key}={value}" for value in ["", *values[key]]] if key in values else []


def _values_by_key() -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    tables: dict[str, type[Options]] = {"": TopLevel, **CORE}
    for table, core in tables.items():
        prefix, kinds = f"{table}." if table else "", kinds_of(table)
        if kinds:
            values[f"{prefix}kind"] = list(kinds)
        for options in (core, *kinds.values()):
            for name, about in describe(options).items():
                values.setdefault(prefix + name, _values(about))
    for kind, options in kinds_of("callbacks").items():
        values[f"callbacks.{kind}"] = ["{}", "false"]
        for name, about in describe(options).items():
            values[f"callbacks.{kind}.{name}"] = _values(about)
    return {f"env.{alias}": values[f"env.{key}"] for alias, key in ENV_ALIASES.items()} | values


def _values(option: dict[str, Any]) -> list[str]:
    if isinstance(default := option["default"], bool):
        return ["true", "false"]
    is_plain = isinstance(default, int | float)
    return list(map(str, option["choices"] or [inline_toml(default) if is_plain else "VALUE"]))


def count(text: str, most: int = 1_000_000) -> Any:
    """Declare a flag that takes a positive whole number."""
    return typer.Option(min=1, max=most, metavar="N", help=text)


def setting(text: str, metavar: str = "KEY=VALUE", flag: str = "--set") -> Any:
    """Declare a flag that takes a recipe key and a value."""
    return typer.Option(flag, metavar=metavar, help=text, autocompletion=complete_assignment)


def recipe(text: str, metavar: str = "RECIPE") -> Any:
    """Declare an argument that names a recipe."""
    return typer.Argument(metavar=metavar, help=text, autocompletion=_complete_recipe)


def path(text: str, metavar: str, *names: str) -> Any:
    """Declare a flag that takes a path, which may begin with ~."""
    return typer.Option(*names, metavar=metavar, help=text, callback=expand_home)


def expand_home(given: Path | None) -> Path | None:
    return given and Path(expanduser(given))


Texts = list[str] | None
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and send other output to stderr.")
]
Recipe = Annotated[str, recipe("A TOML file, or a shipped recipe such as `frozenlake`.")]
RecipeOrEnv = Annotated[
    str,
    recipe(
        "A TOML file, a shipped recipe such as `frozenlake`, an environment such as "
        "`CartPole-v1` or `my_env.py:MyEnv`, or a dataset's folder.",
    ),
]
Checkpoint = Annotated[
    str,
    typer.Argument(
        metavar="CHECKPOINT", help="A `.keras` file, or a run folder to use its `best.keras`."
    ),
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Run the code that its recipe names without asking.")
]
Set = Annotated[Texts, setting("Change a setting, as in `--set train.steps=5000`.")]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="|".join(BACKENDS),
        help="The Keras backend. Default: the recipe's, `KERAS_BACKEND`, or the first installed.",
        autocompletion=lambda: list(BACKENDS),
    ),
]


def assignments(texts: list[str] | None) -> Source:
    """Turn all the `--set` flags into one source of settings."""
    return from_overrides(dict(map(parse_assignment, texts or [])), "--set")


def overrides(texts: list[str] | None, by_flag: dict[str, Any]) -> list[Source]:
    """Return the `--set` flags, followed by the flags that each set one key, such as `--seed`."""
    return [assignments(texts)] + [
        from_overrides({key: value}, f"--{key.rpartition('.')[2].replace('_', '-')}")
        for key, value in by_flag.items()
        if value is not None
    ]
