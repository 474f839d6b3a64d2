"""Turning Ctrl-C, SIGTERM, SIGHUP and Ctrl-Break into a request to stop."""

import signal
import subprocess
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, Self

SIGNALS = {"interrupted": signal.SIGINT, "terminated": signal.SIGTERM}
"""The signals that stop a run, by the `stop_reason` that they give. Others count as SIGTERM."""
_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none, and only it has SIGBREAK
CAUGHT_ONCE = (*SIGNALS.values(), *filter(None, [getattr(signal, "SIGBREAK", None)]))
APART_FROM_THE_TERMINAL: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
"""The arguments of `Popen` for a child that Ctrl-C must not reach."""
_caught: dict[str, int] = {}
"""By `stop_reason`, the signal that last gave it."""

is_stopping = threading.Event()
"""Set while a run is being saved after a signal, which a second signal would interrupt."""


def signal_of(stop_reason: str) -> int:
    """Return the number of the signal that stopped a run for this reason."""
    return _caught.get(stop_reason, SIGNALS[stop_reason])


def pass_on(stop_reason: str) -> None:
    """Raise again the signal that stopped a run, so that the program around it stops too."""
    if stop_reason in SIGNALS:
        signal.raise_signal(signal_of(stop_reason))


class StopRequest:
    """Catches the first signal within its block and sets `reason`. A second one is not caught.

    Only SIGHUP is always caught, as both the shell and the kernel send it when a terminal closes.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in CAUGHT_ONCE:
                self._previous[number] = signal.signal(number, self._handle)
            if _HANG_UP and signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # as `nohup` sets it
                self._previous[_HANG_UP] = signal.signal(_HANG_UP, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        is_stopping.clear()
        self._restore(list(self._previous))

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self.reason:
            is_stopping.set()
            self.reason = "interrupted" if number == signal.SIGINT else "terminated"
            _caught[self.reason] = number
            self._restore(CAUGHT_ONCE)

    def _restore(self, numbers: Iterable[int]) -> None:
        for number in filter(self._previous.__contains__, numbers):
            handler = self._previous.pop(number)
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
