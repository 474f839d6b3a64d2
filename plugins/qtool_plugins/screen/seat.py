"""The run's end of a player's process. Nothing here waits for it, but for `wait`."""

import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from qtool_plugins.screen import processes
from qtool_plugins.screen.game import Lost
from qtool_plugins.screen.messages import Job, Sight

_LEAVING_SECONDS = 10


class Seat:
    """What the player sends is put on `news`, as (seat, message)."""

    def __init__(self, copy: int, job: Job, news: queue.SimpleQueue[Any]) -> None:
        self.copy = copy
        self.sight: Sight | None = None
        """The latest."""
        self.action = 0
        self.is_waiting = False
        """For an action, or after an episode for the word to begin the next."""
        # In a session of its own, so that it outlives a signal to the terminal and tidies up.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "qtool_plugins.screen.player"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        threading.Thread(target=self._listen, args=[job, news], daemon=True).start()

    def answer(self, action: int) -> None:
        self.action, self.is_waiting = action, False
        self._send(action)

    def dismiss(self) -> None:
        with suppress(OSError):
            self._process.stdin.close()

    @property
    def has_left(self) -> bool:
        return self._process.poll() is not None

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAVING_SECONDS)
        processes.end(self._process)

    def _send(self, message: object) -> None:
        with suppress(OSError, ValueError):  # the listener reports a player that has gone
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _listen(self, job: Job, news: queue.SimpleQueue[Any]) -> None:
        self._send(job)  # here, as a large one waits for the player to start
        with suppress(EOFError, pickle.UnpicklingError), self._process.stdout as pipe:
            while True:
                news.put((self, pickle.load(pipe)))
        news.put((self, Lost("The process that played the game has ended.")))
