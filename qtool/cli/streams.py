"""The process's stdout and stderr, which may be closed at any time, as under `| head`."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, cast

from qtool.runs.console import GuardedStream
from qtool.signals import is_stopping

_CLOSED_PIPE_STATUS = 141  # 128 + SIGPIPE, which Windows lacks
_pipe_is_closed = False


class _Stream(GuardedStream):
    """A stream of a command. Once a pipe has closed, each write asks a run to save and stop."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream, _note_the_closed_pipe)

    def write(self, text: Any) -> int:
        if _pipe_is_closed:  # perhaps before the run began
            _stop_any_run()
        return super().write(text)


def _note_the_closed_pipe() -> None:
    global _pipe_is_closed
    _pipe_is_closed = True
    _stop_any_run()


def _stop_any_run() -> None:
    # A run catches the signal once. At any other time it would end the process with work unsaved.
    if callable(signal.getsignal(signal.SIGTERM)) and not is_stopping.is_set():
        signal.raise_signal(signal.SIGTERM)


@contextmanager
def guarding_the_streams() -> Iterator[None]:
    """Let no write to stdout or stderr fail. After a closed pipe, exit as SIGPIPE would."""
    for name in ("stdout", "stderr"):  # None if the shell closed it, with >&-
        stream = getattr(sys, name) or Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
        if isinstance(stream, io.TextIOWrapper) and name == "stdout":
            stream.reconfigure(errors="replace")  # a Windows pipe may be unable to encode ε
        setattr(sys, name, _Stream(stream))
    try:
        yield
    except SystemExit as ending:
        sys.stdout.flush()
        if _pipe_is_closed and ending.code in (0, None, 128 + signal.SIGTERM):
            sys.exit(_CLOSED_PIPE_STATUS)
        raise


def reserve_stdout() -> TextIO:
    """Return the real stdout, and redirect all other output, even compiled code's, to stderr."""
    if not isinstance(sys.stdout, _Stream):  # the command runs within another program
        return sys.stdout
    reserved = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="ascii")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return cast(TextIO, _Stream(reserved))
