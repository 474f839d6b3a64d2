"""What a command prints: JSON, warnings, errors, and the command to type next."""

import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from typing import Any, TextIO

import typer

from qtool.cli.streams import reserve_stdout
from qtool.errors import InputError, describe_error
from qtool.runs.console import Console

_GYMNASIUMS_STYLE = re.compile(r"\A\x1b\[33m(WARN: )?|\x1b\[0m\Z")


@dataclass(frozen=True)
class Output:
    console: Console
    """Prints to stdout, or to stderr when stdout is reserved for JSON."""
    _json_stream: TextIO | None

    def say(self, *parts: str | tuple[str, str]) -> None:
        """Print one line, without reading markup. A part is a text, or a text and its style."""
        self.console.say(*parts)

    def row(self, label: str, text: str, width: int = 10) -> None:
        """Print a labelled line. What the user should type or open next is highlighted."""
        self.say((label.ljust(width), "dim"), (text, "bold cyan" * (label in ("Next", "Open"))))

    def json(self, document: Any) -> None:
        """Print a JSON document if --json was given."""
        if self._json_stream:
            print(json.dumps(document, allow_nan=False), file=self._json_stream, flush=True)


@contextmanager
def command(*, as_json: bool, markup: bool = False) -> Iterator[Output]:
    """Run a command's body: show each warning once, as a line, and a failure as one message."""
    stream = reserve_stdout() if as_json else None
    output = Output(Console(stderr=as_json, markup=markup), stream)
    report_once = cache(_report)
    with warnings.catch_warnings(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        warnings.showwarning = lambda message, *_, **__: report_once(
            "warning", "yellow", _GYMNASIUMS_STYLE.sub("", str(message))
        )
        try:
            yield output
        except KeyboardInterrupt:
            raise typer.Exit(130) from None
        except (typer.Exit, typer.Abort):
            raise
        except (Exception, SystemExit) as error:
            if os.environ.get("QTOOL_TRACEBACK"):
                raise
            notes = getattr(error, "__notes__", ())
            _report("error", "red", "\n".join([describe_error(error), *notes]))
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _report(label: str, colour: str, message: str) -> None:
    Console(stderr=True).say((f"{label}: ", f"bold {colour}"), message)
