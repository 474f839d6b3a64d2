"""Programs that end with the process that started them."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_SET_PARENT_DEATH_SIGNAL = 1


def start(words: Sequence[str], before: Callable[[], None] | None = None, **how: Any) -> Any:
    """On Linux the system itself ends it, should this process be killed."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    how = quiet | how | {"start_new_session": True}
    if sys.platform != "linux":
        return subprocess.Popen(words, preexec_fn=before, **how)
    prctl = ctypes.CDLL(None).prctl

    def tie() -> None:
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        if before:
            before()

    return subprocess.Popen(words, preexec_fn=tie, **how)


def end(process: Any, patience: float = 2.0) -> None:
    """With all that it has started. It must lead a session of its own."""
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
    if sys.platform != "win32":
        with suppress(OSError):  # what a launcher has left behind is no longer its child
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def last_words(log: Path) -> str:
    """To end a message with."""
    lines = log.read_text("utf-8", errors="replace").strip().splitlines()
    return f" It said: {lines[-1][:300]}" if lines else ""


def is_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0
