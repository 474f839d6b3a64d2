"""Naming the code that a checkpoint or a run folder would run, and asking the user first."""

import sys
from pathlib import Path

import typer

from qtool.errors import InputError
from qtool.runs import trust as signatures
from qtool.runs.loading import Consent


def for_a_checkpoint(doing: str, path: Path, *, trust: bool) -> Consent:
    """Return a function that asks before a checkpoint runs any code. It needs a terminal."""

    def ask(risks: list[str]) -> None:
        notice = f"{doing} {path} would {_listed(risks)}."
        if not _can_ask():
            raise InputError(f"{notice} If you trust the checkpoint, add --trust.")
        _confirm(notice)

    return (lambda risks: None) if trust else ask


def for_a_run(folder: Path, *, trust: bool) -> Consent:
    """Return a function that names a run's code, and in a terminal asks if it is not the user's."""

    def ask(risks: list[str]) -> None:
        if trust or not _can_ask() or not signatures.unsigned(folder, risks):
            typer.echo(f"Resuming {folder} will {_listed(risks)}.", err=True)
        else:
            _confirm(f"Resuming {folder} would {_listed(risks)}.")
            signatures.sign(folder, risks)

    return ask


def _listed(risks: list[str]) -> str:
    return "".join(c if c.isprintable() else "?" for c in " and ".join(risks))


def _can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _confirm(notice: str) -> None:
    if not typer.confirm(f"{notice} Continue?", err=True):
        raise InputError("Nothing was run.")
