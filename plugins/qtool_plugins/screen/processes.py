"""Programs that end with the process that started them."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import psutil

_SET_PARENT_DEATH_SIGNAL = 1


def start(words: Sequence[str], before: Callable[[], None] | None = None, **how: Any) -> Any:
    """On Linux the system itself ends it, should this process be killed."""
    how = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | how
    if sys.platform != "linux":
        return subprocess.Popen(words, preexec_fn=before, **how)
    prctl = ctypes.CDLL(None).prctl

    def tie() -> None:
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        if before:
            before()

    return subprocess.Popen(words, preexec_fn=tie, **how)


def end(process: Any, patience: float = 2.0) -> None:
    """With all that it has started."""
    family = []
    if process.poll() is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
    for member in (*family, process):
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0
