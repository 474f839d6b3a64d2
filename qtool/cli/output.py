"""What a command prints: JSON, warnings, errors, and the command to type next."""

import json
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

from qtool.errors import InputError, describe_error, is_from_the_user
from qtool.extras import shell_line


@dataclass(frozen=True)
class Output:
    console: Console
    """Prints to stdout, or to stderr when stdout is reserved for JSON."""
    _json_stream: TextIO | None

    def say(self, *parts: str | tuple[str, str]) -> None:
        """Print one line, without reading markup. A part is a text, or a text and its style."""
        self.console.print(Text.assemble(*parts), soft_wrap=True)

    def row(self, label: str, text: str, width: int = 10) -> None:
        """Print a labelled line. What the user should type or open next is highlighted."""
        self.say((label.ljust(width), "dim"), (text, "bold cyan" * (label in ("Next", "Open"))))

    def json(self, document: Any) -> None:
        """Print a JSON document if --json was given."""
        if self._json_stream:
            print(json.dumps(document, allow_nan=False), file=self._json_stream, flush=True)


@contextmanager
def command(*, as_json: bool) -> Iterator[Output]:
    """Run a command's body: show each warning as a line, and a failure as one message."""
    stream = _reserve_stdout() if as_json else None
    output = Output(Console(stderr=as_json, highlight=False), stream)
    with warnings.catch_warnings(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        warnings.showwarning = lambda message, *_, **__: _report("warning", "yellow", str(message))
        try:
            yield output
        except KeyboardInterrupt:
            raise typer.Exit(130) from None
        except (typer.Exit, typer.Abort):
            raise
        except (Exception, SystemExit) as error:
            notes = getattr(error, "__notes__", ())
            # print and rich raise these when our output's pipe has closed, as under `| head`.
            is_closed = isinstance(error, BrokenPipeError | SystemExit)
            is_closed = is_closed and not (notes or is_from_the_user(error))
            if is_closed or os.environ.get("QTOOL_TRACEBACK"):
                raise
            _report("error", "red", "\n".join([describe_error(error), *notes]))
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _reserve_stdout() -> TextIO:
    """Return the real stdout, and redirect all other output, even compiled code's, to stderr."""
    if sys.stdout is not sys.__stdout__:
        return sys.stdout
    reserved = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)
    return reserved


def _report(label: str, colour: str, message: str) -> None:
    text = Text.assemble((f"{label}: ", f"bold {colour}"), message)
    Console(stderr=True).print(text, soft_wrap=True)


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
