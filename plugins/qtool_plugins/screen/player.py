"""The player: a child process that plays one game in real time, and the run's handle on it.

A player stops when its standard input closes, which also happens when the run is killed.
"""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from qtool.plugin import Array, InputError, RunError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.game import Game, GameExited, GameLost
from qtool_plugins.screen.listening import Listener
from qtool_plugins.screen.session import GameSession, open_session

NEXT_GAME: list[int] = []
"""Sent instead of an action, to start the next episode."""
_EXIT_SECONDS = 10
_WINDOWS_CRASHES = 0xC0000000  # the lowest exit status that Windows gives for one
_LATENESS_OF_A_TIMEOUT = 0.02 if sys.platform == "win32" else 0  # `time.sleep` is exact there
_STALL_SECONDS = _SECONDS_TO_GET_READY = 1
_SECONDS_TO_SHOW = 0.01
"""A key pressed later than this before a capture is not yet in it, and counts for the next step."""
_FREEZE_SECONDS, _STEPS_IN_MOTION = 3, 10
"""A game that was moving and stops may be about to exit, so the step waits this long to see."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """The first message to a player."""

    game: Game
    sends_images: bool
    follows_a_crash: bool
    has_restarted: bool
    """The run has already got from one episode to the next."""

    def play(self, session: GameSession, run: "RunConnection") -> None:
        Player(self, session, run).play()


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What a player sends at the start of an episode and after each step."""

    observation: Array
    image: Array | None
    action: Sequence[int] = ()
    """The action of the step that led here, as a choice for each dimension."""
    is_first: bool = False
    is_over: bool = False
    is_truncated: bool = False
    """It has reached `env.max_episode_steps`."""
    is_out_of_time: bool = False
    """It has reached the length that `env.game_over` gives."""
    score: float | None = None
    points: float = 0
    """How much the score rose in this step."""
    seconds: float = 0.0
    """The time since the previous snapshot."""
    was_late: bool = False
    """The keys were pressed more than half a step too late."""

    @property
    def ends_episode(self) -> bool:
        return self.is_over or self.is_truncated or self.is_out_of_time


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

    A job has a `game`, and a method `play` as `Job` does, which the child process calls.
    The player's snapshots, lines for the user and errors go to `messages` as (handle, message).
    """

    def __init__(self, copy: int, job: Any, messages: queue.SimpleQueue[Any]) -> None:
        self.copy = copy
        self.snapshot: Snapshot | None = None
        self.is_waiting = False
        """The player waits for an action, or for NEXT_GAME after an episode."""
        # In its own session, it survives a signal to the terminal and can clean up.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **desktop.OWN_SESSION,
        )
        threading.Thread(target=self._listen, args=[job, messages], daemon=True).start()

    def answer(self, action: list[int]) -> None:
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

    def _listen(self, job: Any, messages: queue.SimpleQueue[Any]) -> None:
        _write_message(self._process.stdin, job)  # on this thread, because a large job blocks
        for message in _read_messages(self._process.stdout):
            messages.put((self, message))
        messages.put((self, GameLost("The process that played the game has ended.")))


class Stopped(Exception):
    """The run has told this player to stop, or has ended."""


class _FocusWasLost(Exception):
    """The game went on unseen during a pause, so what follows is a new episode."""

    def __init__(self, *, has_ended: bool) -> None:
        self.has_ended = has_ended


class RunConnection:
    """The player's side of the pipe. All waiting goes through it, so no wait outlasts the run."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[os.dup(0)], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a blocked stdin can hang imports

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
        until = perf_counter() + seconds
        with suppress(queue.Empty):  # only a stop can arrive here
            self._received.get(timeout=max(seconds - _LATENESS_OF_A_TIMEOUT, 0))
            raise Stopped
        if (left := until - perf_counter()) > 0:
            time.sleep(left)

    def close(self, *_: object) -> None:
        self._received.put(None)

    def _listen(self, descriptor: int) -> None:
        for message in _read_messages(os.fdopen(descriptor, "rb")):
            self._received.put(message)
        self.close()


class Player:
    def __init__(self, job: Job, session: GameSession, run: RunConnection) -> None:
        self._job, self._session, self._run = job, session, run
        self._options = job.game.options
        self._choices = self._options.choices
        self._period = 1 / self._options.steps_per_second
        self._score: float | None = None
        self._listener = Listener(self._choices) if job.game.is_watched else None
        self._due = self._seen_at = self._changed_at = self._began_at = 0.0
        self._steps_in_motion = 0
        self._earlier: Image.Image | None = None
        self._may_freeze_to_exit = self._options.game_over == "exit"
        self._has_warned_of_a_status = False

    def play(self) -> None:
        session, options, score = self._session, self._options, self._options.score
        session.has_restarted = self._job.has_restarted
        if self._job.follows_a_crash:
            session.device.release_held(self._job.game.presses())
        if self._listener:
            self._listener.start(session.device)
        session.count_down()
        session.start()
        is_new_game, has_ended = self._job.game.can_launch, False
        while True:
            is_new_game |= bool(options.sign and session.vision.is_over(session.grab()))
            frame = session.begin(has_ended=has_ended and not options.sign)
            has_a_start = score and score.start is not None and is_new_game
            self._score = score.start if score and has_a_start else session.vision.score(frame)
            try:
                has_ended = self._play_an_episode(frame)
            except _FocusWasLost as lost:
                is_new_game = has_ended = lost.has_ended
                continue
            goes_on = options.seconds_of("after") and not options.restart_moves
            is_new_game = has_ended and not goes_on
            self._run.receive()
            if self._listener and has_ended:
                self._run.sleep(_SECONDS_TO_GET_READY)

    def _play_an_episode(self, frame: Image.Image) -> bool:
        """Play one episode, and return whether the game has to be restarted."""
        session, options = self._session, self._options
        self._due = self._seen_at = self._changed_at = self._began_at = perf_counter()
        self._steps_in_motion, length = 0, options.seconds_of("after") or math.inf
        if self._listener:
            self._hear(self._listener)  # what was pressed before does not count
        self._send(frame, is_first=True)
        for step in range(1, options.max_episode_steps + 1):
            about: dict[str, Any] = {"action": self._run.receive(session.device.release)}
            pauses = session.pauses
            try:
                self._act(about)
                frame, is_over = self._look(frame, about)
            except GameExited as exited:
                self._accept(exited)
                about["seconds"], is_over = about.get("seconds", self._period), True
            if is_over and session.pauses > pauses:  # the action is not to blame
                raise _FocusWasLost(has_ended=True)
            is_out_of_time = not is_over and self._due - self._began_at > length - self._period / 2
            is_last = step == options.max_episode_steps and not (is_over or is_out_of_time)
            if ends := is_over or is_out_of_time or is_last:
                session.device.release()
            about["points"] = self._last_points(frame) if ends else self._points(frame)
            ending = {"is_over": is_over, "is_out_of_time": is_out_of_time, "is_truncated": is_last}
            self._send(frame, **about, **ending)
            if is_over or is_out_of_time:
                return True
        return False

    def _act(self, about: dict[str, Any]) -> None:
        """Press the action, or hear the person's, and wait until the step is over."""
        self._pause()
        if not self._listener:
            chosen = zip(self._choices, about["action"], strict=True)
            self._session.press(*(choices[choice] for choices, choice in chosen))
        about["was_late"] = (pressed_at := perf_counter()) > self._due + self._period / 2
        # Never speed up to catch up.
        self._due = (pressed_at if about["was_late"] else self._due) + self._period
        if self._listener:
            self._run.sleep(self._due - perf_counter() - min(_SECONDS_TO_SHOW, self._period / 2))
            about["action"] = self._hear(self._listener)
        self._run.sleep(self._due - perf_counter())

    def _look(self, before: Image.Image, about: dict[str, Any]) -> tuple[Image.Image, bool]:
        """Capture the step's frame, and tell whether the game is over.

        While the game may have frozen at its end, the step goes on. So the end belongs to the
        action that caused it, and not to one of many that were pressed at a dead game.
        """
        session, options = self._session, self._options
        self._pause()  # another window may cover the game
        frame = session.grab()
        about["seconds"], self._seen_at = perf_counter() - self._seen_at, perf_counter()
        still_seconds = options.seconds_of("still")
        was_moving = self._may_freeze_to_exit and self._steps_in_motion >= _STEPS_IN_MOTION
        patience = still_seconds or _FREEZE_SECONDS * was_moving
        # An end screen often blinks.
        resting = [before, self._earlier] if still_seconds else [before]
        while (is_still := frame in resting) and perf_counter() < self._changed_at + patience:
            self._run.sleep(self._period / 4)
            self._pause()
            frame = session.grab()
            self._due = self._seen_at = perf_counter()
        self._steps_in_motion = 0 if is_still else self._steps_in_motion + 1
        if not is_still:
            self._changed_at, self._earlier = self._seen_at, before
        elif was_moving:
            self._may_freeze_to_exit = False  # this game also stands still in play
        is_over = bool(is_still and still_seconds) or session.vision.is_over(frame)
        if not is_over and self._seen_at - self._changed_at > (options.stuck_seconds or math.inf):
            raise session.failure(
                f"The game's image has not changed in {options.stuck_seconds:g} seconds, "
                "and it does not look over.",
                "env.region, env.start and env.game_over",
            )
        return frame, is_over

    def _accept(self, exited: GameExited) -> None:
        """Take an exit for the end of a game, or raise it. One by a signal is always a crash."""
        if not self._options.ends_at_exit or not 0 <= (exited.status or 0) < _WINDOWS_CRASHES:
            raise exited
        if exited.status and not self._has_warned_of_a_status:
            self._has_warned_of_a_status = True
            self._session.say(f"This counts as the end of a game: {exited}")

    def _pause(self) -> None:
        began = perf_counter()
        if self._session.pause_without_focus():
            if self._listener:
                raise _FocusWasLost(has_ended=False)
            self._due = self._seen_at = self._changed_at = perf_counter()
            self._began_at += perf_counter() - began

    def _hear(self, listener: Listener) -> list[int]:
        game = self._session.game
        listener.region, listener.grid_area = game.region, game.grid_area
        return listener.take(self._session.device.pointer())

    def _points(self, frame: Image.Image, *, is_last: bool = False) -> float:
        before, score = (
            self._score,
            self._session.vision.score(frame, may_wait=is_last, is_last=is_last),
        )
        if score is None or (is_last and score == 0):  # some games clear the score as they end
            return 0
        self._score = score
        return 0 if before is None else score - before

    def _last_points(self, frame: Image.Image) -> float:
        """Read the final score twice, because the first capture may have been half drawn."""
        points, vision = self._points(frame, is_last=True), self._session.vision
        if self._options.score and vision.is_over(frame):
            self._run.sleep(0.05)
            with suppress(GameExited):
                if vision.is_over(frame := self._session.grab()):
                    points += self._points(frame, is_last=True)
        return points

    def _send(self, frame: Image.Image, **fields: Any) -> None:
        observation = self._session.vision.observation(frame)
        image = np.asarray(frame) if self._job.sends_images else None
        self._run.send(Snapshot(observation=observation, image=image, score=self._score, **fields))


def main() -> None:
    run = RunConnection()
    for name in {"SIGINT", "SIGTERM", "SIGBREAK"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], run.close)
    try:
        job = run.receive()
        with open_session(job.game, run.sleep, run.send) as session:
            job.play(session, run)
    except Stopped:
        pass
    except (InputError, RunError) as error:
        run.send(error)
    except Exception as error:  # as when the display has gone
        run.send(GameLost(f"The game could not be played ({type(error).__name__}: {error})."))
    sys.stderr.flush()
    os._exit(0)  # the listening thread would hold up an ordinary exit
