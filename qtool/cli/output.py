"""What a command prints: JSON, warnings, errors, and the command to type next."""

import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import typer

from qtool.cli.streams import reserve_stdout
from qtool.errors import InputError, describe_error
from qtool.extras import shell_line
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


def command_line(name: str, path: Path, *flags: str) -> str:
    """Return a qtool command that takes a path, quoted for this system's shell."""
    place = f".{os.sep}{path}" if str(path)[0] == "-" else str(path)
    return shell_line(*_program(), *name.split(), place, *flags)


def _program() -> list[str]:
    """Return the words that start qtool. An inactive virtual environment is not on PATH."""
    started_as, on_path = Path(sys.argv[0]), shutil.which("qtool")
    if started_as.stem == "qtool":
        is_on_path = on_path and Path(on_path).resolve().parent == started_as.resolve().parent
        return ["qtool" if is_on_path else sys.argv[0]]
    return ["qtool"] if on_path else [sys.executable, "-m", "qtool"]
