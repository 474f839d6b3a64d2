"""What a command prints, and how it fails."""

import json
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

from qtool.errors import InputError, QtoolError

_OURS = [
    Path(__file__).resolve().parents[1],
    *(Path(sysconfig.get_path(p)) for p in ("stdlib", "purelib")),
]


@dataclass(frozen=True)
class Output:
    console: Console
    """For people: stdout, or stderr when stdout is kept for JSON."""
    _stdout: TextIO

    def json(self, document: Any) -> None:
        print(json.dumps(document, allow_nan=False), file=self._stdout)


@contextmanager
def command(*, as_json: bool) -> Iterator[Output]:
    """Turn warnings into lines, and any failure into one message and an exit status."""
    output = Output(Console(stderr=as_json, highlight=False), sys.stdout)
    with warnings.catch_warnings(), redirect_stdout(sys.stderr if as_json else sys.stdout):
        warnings.showwarning = lambda message, *_, **__: _say("warning", "yellow", str(message))
        try:
            yield output
        except KeyboardInterrupt:
            raise typer.Exit(130) from None
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("QTOOL_TRACEBACK"):
                raise
            _say("error", "red", "\n".join([_describe(error), *getattr(error, "__notes__", ())]))
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _say(label: str, colour: str, message: str) -> None:
    text = Text.assemble((f"{label}: ", f"bold {colour}"), message)
    Console(stderr=True).print(text, soft_wrap=True)


def _describe(error: Exception) -> str:
    if isinstance(error, QtoolError):
        return str(error)
    lines = [f"{type(error).__name__}: {error}"]
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if _is_the_users(frame.filename)]
    if isinstance(error, OSError) and not theirs:
        return f"{lines[0]}. Check that the disk has room and that the folder can be written."
    if not isinstance(error, SyntaxError):  # its own text has the place
        frame = (theirs or frames)[-1]
        lines += [f"  in {frame.filename}, line {frame.lineno}", f"    {frame.line}"]
    return "\n".join([*lines, "Set QTOOL_TRACEBACK=1 to see the whole traceback."])


def _is_the_users(filename: str) -> bool:
    path = Path(filename)
    is_library = any(path.is_relative_to(folder) for folder in _OURS)
    return path.is_file() and not is_library and "qtool_plugins" not in path.parts
