"""Flags that several commands share."""

from typing import Annotated, Any

import typer

from qtool.backend import BACKENDS
from qtool.cli import completion
from qtool.recipe.sources import Source, from_overrides, parse_assignment

Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document. All else goes to stderr.")
]
Recipe = Annotated[
    str,
    typer.Argument(
        metavar="RECIPE",
        help="A TOML file, or a shipped recipe such as `frozenlake`.",
        autocompletion=completion.recipes,
    ),
]
Checkpoint = Annotated[
    str,
    typer.Argument(
        metavar="CHECKPOINT", help="A `.keras` file, or a run folder for its `best.keras`."
    ),
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Run the code that the checkpoint names, unasked.")
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting, as in `--set train.steps=5000`.",
        autocompletion=completion.assignments,
    ),
]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="tensorflow|jax",
        help="Default: the recipe's, else `KERAS_BACKEND`, else TensorFlow.",
        show_default=False,
        autocompletion=lambda: list(BACKENDS),
    ),
]


def assignments(texts: list[str] | None) -> Source:
    """The tables of all the `--set` flags."""
    return from_overrides(dict(map(parse_assignment, texts or [])), "--set")


def overrides(texts: list[str] | None, by_flag: dict[str, Any]) -> list[Source]:
    """The `--set` flags, and then those flags that each stand for one key."""
    return [assignments(texts)] + [
        from_overrides({key: value}, f"--{key.rpartition('.')[2].replace('_', '-')}")
        for key, value in by_flag.items()
        if value is not None
    ]
