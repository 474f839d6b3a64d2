"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

SIGNALS = {"interrupted": signal.SIGINT, "terminated": signal.SIGTERM}
"""The signals that stop a run, by the `stop_reason` that they give."""

is_stopping = threading.Event()
"""Set while a run is being saved after a signal, which a second signal would interrupt."""


def pass_on(stop_reason: str) -> None:
    """Raise again the signal that stopped a run, so that the program around it stops too."""
    if stop_reason in SIGNALS:
        signal.raise_signal(SIGNALS[stop_reason])


class StopRequest:
    """Catches the first signal within its block and sets `reason`. A second one is not caught."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS.values():
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        is_stopping.clear()
        self._restore()

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_stopping.set()
        self.reason = next(reason for reason, known in SIGNALS.items() if known == number)
        self._restore()

    def _restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
