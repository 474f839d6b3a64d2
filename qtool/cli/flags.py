"""Flags that several commands share."""

from typing import Annotated

import typer

from qtool.recipe.sources import Source, from_overrides, parse_assignment

Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON document. All else goes to stderr.")
]
Backend = Annotated[
    str | None,
    typer.Option(
        metavar="tensorflow|jax",
        help="Default: the recipe's, else `KERAS_BACKEND`, else TensorFlow.",
        show_default=False,
    ),
]


def assignments(texts: list[str] | None) -> Source:
    """The tables of all the `--set` flags."""
    return from_overrides(dict(map(parse_assignment, texts or [])), "--set")
