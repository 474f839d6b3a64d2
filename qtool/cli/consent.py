"""Asking before a checkpoint, maybe a stranger's, runs anything."""

import sys
from pathlib import Path

import typer

from qtool.errors import InputError
from qtool.runs.loading import Consent


def asking(doing: str, path: Path, *, trust: bool) -> Consent:
    def ask(risks: list[str]) -> None:
        shown = ("".join(c if c.isprintable() else "?" for c in risk) for risk in risks)
        notice = f"{doing} {path} would {' and '.join(shown)}."
        if not (sys.stdin and sys.stdin.isatty()):
            raise InputError(f"{notice} If you trust the checkpoint, add --trust.")
        if not typer.confirm(f"{notice} Go on?", err=True):
            raise InputError("Nothing was run.")

    return (lambda risks: None) if trust else ask
