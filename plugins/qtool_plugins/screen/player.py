"""The player: a child process that plays one game in real time, and the run's handle on it.

A player stops when its standard input closes, which also happens when the run is killed.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from qtool.plugin import Array, InputError, RunError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.controls import read_press
from qtool_plugins.screen.game import Game, GameLost, GameSession, open_session
from qtool_plugins.screen.listening import Listener

NEXT_GAME = -1
"""Sent instead of an action, to start the next episode."""
_EXIT_SECONDS = 10
_STALL_SECONDS = _SECONDS_TO_GET_READY = 1
_SECONDS_TO_SHOW = 0.01
"""A key pressed later than this before a capture is not yet in it, and counts for the next step."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """The first message to a player."""

    game: Game
    sends_images: bool
    follows_a_crash: bool
    has_restarted: bool
    """The run has already got from one episode to the next."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What a player sends at the start of an episode and after each step."""

    observation: Array
    image: Array | None
    action: int = 0
    """The action of the step that led here."""
    is_first: bool = False
    is_over: bool = False
    is_truncated: bool = False
    score: int | None = None
    points: int = 0
    """How much the score rose in this step."""
    seconds: float = 0.0
    """The time since the previous snapshot."""
    was_late: bool = False
    """The keys were pressed more than half a step too late."""

    @property
    def ends_episode(self) -> bool:
        return self.is_over or self.is_truncated


def _write_message(pipe: BinaryIO, message: object) -> None:
    with suppress(OSError, ValueError):  # the reading side notices that the other process is gone
        pickle.dump(message, pipe)
        pipe.flush()


def _read_messages(pipe: BinaryIO) -> Iterator[Any]:
    with suppress(EOFError, OSError, pickle.UnpicklingError), pipe:
        while True:
            yield pickle.load(pipe)


class PlayerHandle:
    """The run's side of a player. Only `wait` blocks.

    The player's snapshots, lines for the user and errors go to `messages` as (handle, message).
    """

    def __init__(self, copy: int, job: Job, messages: queue.SimpleQueue[Any]) -> None:
        self.copy = copy
        self.snapshot: Snapshot | None = None
        self.is_waiting = False
        """The player waits for an action, or for NEXT_GAME after an episode."""
        # In its own session, it survives a signal to the terminal and can clean up.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        threading.Thread(target=self._listen, args=[job, messages], daemon=True).start()

    def answer(self, action: int) -> None:
        self.is_waiting = False
        _write_message(self._process.stdin, action)

    def stop(self) -> None:
        with suppress(OSError):
            self._process.stdin.close()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        desktop.end_process(self._process)

    def _listen(self, job: Job, messages: queue.SimpleQueue[Any]) -> None:
        _write_message(self._process.stdin, job)  # on this thread, because a large job blocks
        for message in _read_messages(self._process.stdout):
            messages.put((self, message))
        messages.put((self, GameLost("The process that played the game has ended.")))


class Stopped(Exception):
    """The run has told this player to stop, or has ended."""


class _FocusWasLost(Exception):
    """A person who is being watched has left the game for a while."""


class RunConnection:
    """The player's side of the pipe. All waiting goes through it, so no wait outlasts the run."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        _write_message(self._output, message)

    def receive(self, on_stall: Callable[[], None] = lambda: None) -> Any:
        try:
            message = self._received.get(timeout=_STALL_SECONDS)
        except queue.Empty:  # as after Ctrl-Z
            on_stall()
            message = self._received.get()
        if message is None:
            raise Stopped
        return message

    def sleep(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._received.get(timeout=max(seconds, 0))  # only a stop can arrive here
            raise Stopped

    def close(self, *_: object) -> None:
        self._received.put(None)

    def _listen(self) -> None:
        for message in _read_messages(os.fdopen(os.dup(0), "rb")):
            self._received.put(message)
        self.close()


class Player:
    def __init__(self, job: Job, session: GameSession, run: RunConnection) -> None:
        self._job, self._session, self._run = job, session, run
        self._options = job.game.options
        self._actions = list(map(read_press, self._options.actions))
        self._period = 1 / self._options.steps_per_second
        self._score: int | None = None
        self._listener = Listener(self._actions) if job.game.is_watched else None

    def play(self) -> None:
        session, score = self._session, self._options.score
        session.has_restarted = self._job.has_restarted
        if self._job.follows_a_crash:
            session.device.release_held(self._actions)
        if self._listener:
            self._listener.start(session.device)
        session.count_down()
        session.perform(self._options.start)
        is_new_game = self._job.game.can_launch
        while True:
            is_new_game |= session.vision.is_over(session.grab())
            frame = session.begin()
            has_a_start = score and score.start is not None and is_new_game
            self._score = score.start if score and has_a_start else session.vision.score(frame)
            try:
                is_new_game = self._play_an_episode(frame)
            except _FocusWasLost:  # the game went on unseen, so what follows is a new episode
                is_new_game = False
                continue
            self._run.receive()
            if self._listener and is_new_game:
                self._run.sleep(_SECONDS_TO_GET_READY)

    def _play_an_episode(self, frame: Image.Image) -> bool:
        """Play one episode, and return whether it terminated rather than being truncated."""
        session, options = self._session, self._options
        due = seen_at = changed_at = monotonic()
        if self._listener:
            self._hear(self._listener)  # what was pressed before does not count
        self._send(frame, is_first=True)
        for step in range(1, options.max_episode_steps + 1):
            action = self._run.receive(session.device.release)
            if self._pause():
                due = seen_at = changed_at = monotonic()
            if not self._listener:
                session.press(self._actions[action])
            was_late = (pressed_at := monotonic()) > due + self._period / 2
            due = (pressed_at if was_late else due) + self._period  # never speed up to catch up
            if self._listener:
                self._run.sleep(due - monotonic() - min(_SECONDS_TO_SHOW, self._period / 2))
                action = self._hear(self._listener)
            self._run.sleep(due - monotonic())
            if self._pause():  # another window may cover the game
                due = seen_at = changed_at = monotonic()
            before, frame = frame, session.grab()
            seconds, seen_at = monotonic() - seen_at, monotonic()
            is_over, is_last = session.vision.is_over(frame), step == options.max_episode_steps
            if frame != before:
                changed_at = seen_at
            elif options.stuck_seconds and seen_at - changed_at > options.stuck_seconds:
                raise session.failure(
                    f"The game's image has not changed in {options.stuck_seconds:g} seconds, "
                    "and it does not look over.",
                    "env.region, env.start and env.game_over",
                )
            if is_over or is_last:
                session.device.release()
            points = self._points(frame) + (self._last_points() if is_over else 0)
            ending = {"is_over": is_over, "is_truncated": is_last and not is_over}
            timing = {"seconds": seconds, "was_late": was_late}
            self._send(frame, action=action, points=points, **timing, **ending)
            if is_over:
                return True
        return False

    def _pause(self) -> bool:
        has_paused = self._session.pause_without_focus()
        if has_paused and self._listener:
            raise _FocusWasLost
        return has_paused

    def _hear(self, listener: Listener) -> int:
        listener.region = self._session.game.region
        return listener.take()

    def _points(self, frame: Image.Image) -> int:
        before, score = self._score, self._session.vision.score(frame)
        if score is None:
            return 0
        self._score = score
        return 0 if before is None else score - before

    def _last_points(self) -> int:
        """Read the final score again, because the first capture may have been half drawn."""
        if not self._options.score:
            return 0
        self._run.sleep(0.05)
        frame = self._session.grab()
        return self._points(frame) if self._session.vision.is_over(frame) else 0

    def _send(self, frame: Image.Image, **fields: Any) -> None:
        observation = self._session.vision.observation(frame)
        image = np.asarray(frame) if self._job.sends_images else None
        self._run.send(Snapshot(observation=observation, image=image, score=self._score, **fields))


def main() -> None:
    run = RunConnection()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, run.close)
    try:
        job = run.receive()
        with open_session(job.game, run.sleep, run.send) as session:
            Player(job, session, run).play()
    except Stopped:
        pass
    except (InputError, RunError) as error:
        run.send(error)
    except Exception as error:  # as when the display has gone
        run.send(GameLost(f"The game could not be played ({type(error).__name__}: {error})."))
    sys.stderr.flush()
    os._exit(0)  # the listening thread would hold up an ordinary exit
