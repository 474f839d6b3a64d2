"""The process that plays one copy, by its own clock: python -m qtool_plugins.screen.player

It stops when its input closes, which also happens when the run is killed.
"""

import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np
from PIL import Image

from qtool.plugin import InputError, RunError
from qtool_plugins.screen.game import Lost
from qtool_plugins.screen.messages import Job, Sight
from qtool_plugins.screen.moves import read_press
from qtool_plugins.screen.stage import Stage, open_stage

_PATIENCE_SECONDS = 1


class Dismissed(Exception):
    """The run needs this player no more."""


class Link:
    """To the run. Every wait is one of its, so that none outlasts the run."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._received: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with suppress(OSError):
            pickle.dump(message, self._output)
            self._output.flush()

    def receive(self, if_kept_waiting: Callable[[], None] = lambda: None) -> Any:
        try:
            message = self._received.get(timeout=_PATIENCE_SECONDS)
        except queue.Empty:  # as after Ctrl-Z
            if_kept_waiting()
            message = self._received.get()
        if message is None:
            raise Dismissed
        return message

    def sleep(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._received.get(timeout=max(seconds, 0))  # only the end can come unasked
            raise Dismissed

    def close(self, *_: object) -> None:
        self._received.put(None)

    def _listen(self) -> None:
        with (
            suppress(EOFError, OSError, pickle.UnpicklingError),
            os.fdopen(os.dup(0), "rb") as pipe,
        ):
            while True:
                self._received.put(pickle.load(pipe))
        self.close()


class Player:
    def __init__(self, job: Job, stage: Stage, link: Link) -> None:
        self._job, self._stage, self._link = job, stage, link
        self._options = job.game.options
        self._actions = list(map(read_press, self._options.actions))
        self._period = 1 / self._options.steps_per_second
        self._score: int | None = None

    def play(self) -> None:
        stage, score = self._stage, self._options.score
        stage.is_proven = self._job.is_proven
        if self._job.follows_a_crash:
            stage.hands.let_go_of(self._actions)
        stage.count_down()
        stage.perform(self._options.start)
        is_new_game = self._job.game.can_launch
        while True:
            is_new_game |= stage.vision.is_over(stage.grab())
            frame = stage.begin()
            has_a_start = score and score.start is not None and is_new_game
            self._score = score.start if score and has_a_start else stage.vision.score(frame)
            is_new_game = self._play_an_episode(frame)
            self._link.receive()

    def _play_an_episode(self, frame: Image.Image) -> bool:
        """Whether the game came to its end."""
        stage, options = self._stage, self._options
        due = seen_at = changed_at = monotonic()
        self._send(frame, is_first=True)
        for step in range(1, options.max_episode_steps + 1):
            action = self._link.receive(stage.hands.let_go)
            if stage.pause_without_focus():
                due = seen_at = changed_at = monotonic()
            stage.press(self._actions[action])
            was_late = (pressed_at := monotonic()) > due + self._period / 2
            due = (pressed_at if was_late else due) + self._period  # no hurrying to catch up
            self._link.sleep(due - monotonic())
            if stage.pause_without_focus():  # another window may cover the game
                due = seen_at = changed_at = monotonic()
            before, frame = frame, stage.grab()
            seconds, seen_at = monotonic() - seen_at, monotonic()
            is_over, is_last = stage.vision.is_over(frame), step == options.max_episode_steps
            if frame != before:
                changed_at = seen_at
            elif options.stuck_seconds and seen_at - changed_at > options.stuck_seconds:
                raise stage.fault(
                    f"The game's picture has not changed in {options.stuck_seconds:g} seconds, "
                    "and it does not look over.",
                    "env.region, env.start and env.game_over",
                )
            if is_over or is_last:
                stage.hands.let_go()
            points = self._points(frame) + (self._last_points() if is_over else 0)
            ending = {"is_over": is_over, "is_cut_off": is_last and not is_over}
            self._send(frame, points=points, seconds=seconds, was_late=was_late, **ending)
            if is_over:
                return True
        return False

    def _points(self, frame: Image.Image) -> int:
        before, score = self._score, self._stage.vision.score(frame)
        if score is None:
            return 0
        self._score = score
        return 0 if before is None else score - before

    def _last_points(self) -> int:
        """A second look, as the first may have caught the picture half drawn."""
        if not self._options.score:
            return 0
        self._link.sleep(0.05)
        frame = self._stage.grab()
        return self._points(frame) if self._stage.vision.is_over(frame) else 0

    def _send(self, frame: Image.Image, **news: Any) -> None:
        observation = self._stage.vision.observation(frame)
        picture = np.asarray(frame) if self._job.sends_pictures else None
        self._link.send(Sight(observation=observation, picture=picture, score=self._score, **news))


def main() -> None:
    link = Link()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, link.close)
    try:
        job = link.receive()
        with open_stage(job.game, link.sleep, link.send) as stage:
            Player(job, stage, link).play()
    except Dismissed:
        pass
    except (InputError, RunError) as error:
        link.send(error)
    except Exception as error:  # as when the display has gone
        link.send(Lost(f"The game could not be played ({type(error).__name__}: {error})."))
    sys.stderr.flush()
    os._exit(0)  # the listening thread would hold up an ordinary exit


if __name__ == "__main__":
    main()
