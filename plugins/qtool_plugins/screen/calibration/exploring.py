"""qtool plays the game by itself: to find how it starts and ends, and to try its controls."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import repeat
from time import perf_counter

import numpy as np
from PIL import Image
from scipy import ndimage

from qtool_plugins.screen.calibration import effects
from qtool_plugins.screen.calibration.endings import OVER, End, find_sign
from qtool_plugins.screen.calibration.recording import (
    CLICK,
    POINT,
    TICK_SECONDS,
    Frame,
    Inputs,
    Recording,
)
from qtool_plugins.screen.calibration.showing import Shown
from qtool_plugins.screen.calibration.watching import ANSWER_SECONDS, Watcher, is_another_scene
from qtool_plugins.screen.game import Game, GameExited
from qtool_plugins.screen.moves import Click, MoveTo, Part, Place, Press
from qtool_plugins.screen.player import RunConnection
from qtool_plugins.screen.session import GameSession

Names = tuple[str, ...]
USUAL_CONTROLS = ("left", "right", "up", "down", "space", *"adwsjlikzx", CLICK, POINT)
"""Not Esc, Enter, P, Q, F or R, which quit, pause, resize or restart a game."""
_CHANCES = {CLICK: 0.3, POINT: 0.2}
_KEY_CHANCE = 0.12
_IDLE_SECONDS = 3.0
"""A game that shows no new image for this long is waiting. A timer ticks more often."""
_ENDS_READ, _TICKS_OF_A_SCENE, _SEARCHES, _ROUNDS_OF_TAPPING = 4, 4, 2, 3
_LONGEST_INTRO_SECONDS = 15


@dataclass
class Findings:
    recording: Recording
    start: list[str] = field(default_factory=list)
    restart: list[str] | None = None
    """None if no moves restart the game."""
    go_on: list[str] = field(default_factory=list)
    """The move that continues a game that waits, as after a lost life."""
    ends: list[End] = field(default_factory=list)
    moves_by_itself: bool = True
    tried: list[str] = field(default_factory=list)
    pause_keys: list[str] = field(default_factory=list)
    controls: effects.Controls = field(default_factory=effects.Controls)


@dataclass(frozen=True, kw_only=True)
class ExploringJob:
    game: Game
    shown: Shown
    seconds: float
    can_read: bool
    """OCR is installed."""

    def play(self, session: GameSession, run: RunConnection) -> None:
        with closing(Watcher(session, self.shown.recording, can_read=self.can_read)) as watcher:
            found = _Explorer(self, session, watcher).explore()
        run.send(found)


class _Explorer:
    def __init__(self, job: ExploringJob, session: GameSession, watcher: Watcher) -> None:
        self._job, self._session, self._watcher, self._shown = job, session, watcher, job.shown
        self._found = Findings(job.shown.recording, tried=job.shown.controls or [*USUAL_CONTROLS])
        self._recording = self._found.recording
        self._inputs = _RandomInputs(session, job.shown.clicks)
        self._cleared = {CLICK, POINT}
        """Inputs that do not pause the game."""
        self._scene: Image.Image | None = None
        """The latest frame that looked like play."""
        self._ticks_elsewhere = self._searches = 0
        self._longest_pause = 0.0
        self._has_said_over = self._is_stopped = False

    def explore(self) -> Findings:
        session, found, seconds = self._session, self._found, self._job.seconds
        session.count_down()
        session.say("Looking for the moves that start a game.")
        if self._shown.restart:
            self._watcher.sign = find_sign(self._recording, may_be_wordless=True)
        self._start()
        if found.moves_by_itself:
            session.say("Pressing nothing, to see how a game ends.")
            self._play(repeat(None), 2 * seconds, games=1)
            if self._has_passed_an_intro():
                self._play(repeat(None), 2 * seconds, games=1)
        session.say("Pressing keys and clicking at random, to see which have an effect.")
        self._play(self._inputs.several_at_once(found.tried), 2.5 * seconds)
        analysis = effects.Analysis(self._recording, found.tried, bool(self._shown.controls))
        if not (analysis.has_found_a_control or self._is_stopped):
            session.say("None stands out yet, so that goes on.")
            self._play(self._inputs.several_at_once(found.tried), 4 * seconds)
            analysis = effects.Analysis(self._recording, found.tried, bool(self._shown.controls))
        if keys := analysis.likely_keys():
            session.say(f"Tapping and holding {', '.join(keys)}.")
            for _ in range(_ROUNDS_OF_TAPPING):
                self._play(self._inputs.one_at_a_time(keys), seconds * max(len(keys) / 3, 0.6))
                if not analysis.controls().is_in_doubt:
                    break
        if len(found.ends) < 2 and not self._is_stopped:
            session.say("Playing on, to see another game end.")
            self._play(self._inputs.several_at_once(found.tried), 2 * seconds, games=1)
        found.controls = analysis.controls()
        return found

    # Starting and restarting

    def _begin_a_game(self) -> None:
        self._watcher.begin_a_game()
        self._scene, self._ticks_elsewhere = None, 0

    def _launch(self) -> None:
        self._session.perform(["launch", *self._found.start])
        self._watcher.moved_at = perf_counter()
        self._session.sleep(2 * TICK_SECONDS * bool(self._found.start))  # for the last move to show
        self._begin_a_game()

    def _start(self) -> None:
        found, watcher, can_launch = self._found, self._watcher, self._session.game.can_launch
        self._begin_a_game()
        try:
            if can_launch and self._shown.start:
                self._session.perform(self._shown.start)
                found.start = self._shown.start
            if not watcher.is_in_motion() or watcher.read():
                moves = watcher.get_going(self._likely_moves())
            else:
                moves = watcher.past_a_wordless_title() if can_launch and not found.start else []
        except GameExited:  # a game that starts at once may be over already
            moves = []
        found.moves_by_itself = moves is not None
        found.start = found.start + (moves or [])
        if can_launch:
            self._launch()
        else:
            self._begin_a_game()

    def _likely_moves(self) -> list[list[str]]:
        clicks = [["click {} {}".format(*place)] for place in self._shown.clicks[:1]]
        return [self._shown.restart, self._found.start[-1:], *clicks]

    def _has_passed_an_intro(self) -> bool:
        """If the first "game" looks unlike the next, take it for an intro, and start after it."""
        found, watcher = self._found, self._watcher
        first = [frame for frame in self._recording.of("play") if frame.game > 0]
        if not (found.restart and found.ends and found.ends[0].seconds < _LONGEST_INTRO_SECONDS):
            return False
        if not (first and is_another_scene(first[len(first) // 2].image, watcher.image)):
            return False
        found.start += [f"wait {found.ends[0].seconds + 0.5:.1f}", *found.restart]
        found.restart, found.ends, watcher.sign, self._searches = None, [], None, 0
        for frame in (frame for frame in self._recording.frames if frame.game > 0):
            frame.phase = "menu"
        return True

    def _is_resumed_by_a_key(self) -> bool:
        """Press the last keys before the game stopped again, because one may have paused it."""
        found, watcher = self._found, self._watcher
        pressed = [f.inputs for f in watcher.game if f.inputs and f.seconds < watcher.new_at][-2:]
        keys = {name for inputs in pressed for name in inputs.names} - self._cleared
        if watcher.is_animated:
            return False
        self._cleared |= keys
        if not (key := next((k for k in keys if watcher.leaves_the_page([k])), None)):
            return False
        was_in_motion = watcher.is_in_motion()
        self._session.perform([key])
        if was_in_motion and not watcher.is_in_motion():
            self._session.perform([key])
            found.tried.remove(key)
            found.pause_keys.append(key)
            self._forget_the_ends(watcher.game)
        else:  # it has restarted the game
            found.restart = found.restart or [key]
            self._record_the_end(has_exited=False)
        self._begin_a_game()
        return True

    def _restart(self) -> None:
        """Get from a game's end to the next game, with the known moves if they still work."""
        found, watcher, session = self._found, self._watcher, self._session
        if found.restart:
            has_restarted = watcher.leaves_the_page(found.restart) or self._restarts_later()
            found.restart = found.restart if has_restarted else None
        elif found.restart is None and self._searches < _SEARCHES and len(found.ends) <= 1:
            self._searches += 1
            session.say("Looking for the moves that start the next game.")
            found.restart = watcher.get_going(self._likely_moves())
        if found.restart == [] and not self._restarts_by_itself():
            found.restart = None
        if found.restart is not None:
            self._begin_a_game()
        elif session.game.can_launch:
            self._launch()
        else:
            self._is_stopped = True

    def _restarts_by_itself(self) -> bool:
        watcher = self._watcher
        for _ in range(round(2 * _IDLE_SECONDS / TICK_SECONDS)):
            watcher.tick()
            prompts = watcher.recent_prompts(len(watcher.game))
            waits = watcher.shows_the_sign or any(sign.is_in(watcher.image) for sign in prompts)
            if watcher.is_animated and not waits:
                return True
        return False

    def _restarts_later(self) -> bool:
        """Wait and try again, as many games are slow to answer, or ignore keys after their end."""
        watcher, moves = self._watcher, self._found.restart or []
        frames = watcher.watch(1)
        if len({frame.pixels for frame in frames}) > 2 and not watcher.shows_the_sign:
            return True
        self._found.restart = ["wait 1.5"] * (moves[0] != "wait 1.5") + moves
        return watcher.leaves_the_page(moves)

    # Playing

    def _play(self, inputs: Iterator[Names | None], seconds: float, games: int = 0) -> None:
        """Play for some seconds, which do not include restarts, or until some games have ended."""
        ticks, found, watcher = round(seconds / TICK_SECONDS), self._found, self._watcher
        last, deadline = len(found.ends) + games, perf_counter() + 3 * seconds + 20
        while ticks > 0 and perf_counter() < deadline and not self._is_stopped:
            try:
                frame = watcher.tick(is_in_play=True)
                is_elsewhere = self._scene and is_another_scene(self._scene, watcher.image)
                self._ticks_elsewhere = self._ticks_elsewhere + 1 if is_elsewhere else 0
                self._scene = self._scene if is_elsewhere else watcher.image
                if self._looks_over(frame):
                    self._go_on_from_a_rest()
                elif is_elsewhere or self._may_have_ended(frame):
                    self._session.device.release()  # a key could restart it before its end is seen
                else:
                    frame.inputs = self._inputs.press(next(inputs), watcher.image)
                    ticks -= 1
            except GameExited:
                if not self._session.game.can_launch:
                    raise
                self._label_the_end()
                self._record_the_end(has_exited=True)
                self._launch()
            if games and len(found.ends) >= last:
                break
        self._session.device.release()

    def _is_continuous(self) -> bool:
        return bool(self._found.ends) and self._found.ends[0].share_in_motion > 0.8

    def _may_have_ended(self, frame: Frame) -> bool:
        """Whether a game that always moves has stopped, or another is as old as the first got."""
        watcher, ends = self._watcher, self._found.ends
        if self._is_continuous():
            return frame.seconds > watcher.new_at
        overtime = frame.seconds - watcher.began_at - ends[0].seconds if ends else -1
        return not watcher.sign and -0.3 < overtime < _IDLE_SECONDS + 1

    def _looks_over(self, frame: Frame) -> bool:
        found, watcher = self._found, self._watcher
        is_known = len(found.ends) >= 3 and self._is_continuous()
        patience = max(1, 1.5 * self._longest_pause) if is_known else _IDLE_SECONDS
        is_repeating = found.moves_by_itself or len({f.pixels for f in watcher.game[-24:]}) == 1
        return (
            (frame.seconds - watcher.new_at > patience and is_repeating)
            or self._ticks_elsewhere >= _TICKS_OF_A_SCENE
            or watcher.shows_the_sign
            or any(prompt.is_in(watcher.image) for prompt in watcher.recent_prompts(16))
        )

    def _go_on_from_a_rest(self) -> None:
        """Deal with a game that waits: it is over, or paused, or between two lives."""
        found, watcher, is_known = self._found, self._watcher, self._watcher.shows_the_sign
        self._session.device.release()
        self._label_the_end()
        watcher.watch(ANSWER_SECONDS)
        may_have_words = watcher.sign or len(found.ends) < _ENDS_READ or not self._is_continuous()
        prompts = watcher.read() if may_have_words and not is_known else []
        says_over = any(OVER.search(text.words) for text in prompts)
        if not (is_known or says_over):
            if found.go_on and watcher.leaves_the_page(found.go_on):
                self._scene = None
                return self._forget_the_ends(watcher.game)
            if self._is_resumed_by_a_key():
                return None
        if says_over and found.ends and not self._has_said_over and len(found.restart or ()) == 1:
            # The earlier ends were lost lives, and what seemed to restart the game continues it.
            found.go_on, found.restart, found.ends, self._searches = (
                found.restart or [],
                None,
                [],
                0,
            )
            self._forget_the_ends(f for f in self._recording.frames if 0 < f.game < watcher.number)
        self._has_said_over |= says_over
        if not is_known:
            for frame in [frame for frame in watcher.game[-8:] if frame.texts is not None]:
                frame.phase = "over" if frame.phase == "menu" else frame.phase  # for its text
            is_wordless = bool(found.ends) and (watcher.is_animated or not self._is_continuous())
            watcher.sign = find_sign(self._recording, may_be_wordless=is_wordless)
        self._record_the_end(has_exited=False)
        return self._restart()

    def _label_the_end(self) -> None:
        frames = [frame for frame in self._watcher.game if frame.phase == "play"]
        idle = [frame for frame in frames[1:] if frame.seconds >= self._watcher.new_at]
        count = max(len(idle) if len(idle) > 4 else 1, self._ticks_elsewhere)
        for frame in frames[-count:]:
            frame.phase = "over"

    def _forget_the_ends(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            frame.phase = "menu" if frame.phase == "over" else frame.phase

    def _record_the_end(self, *, has_exited: bool) -> None:
        found = self._found
        if self._watcher.sign:
            self._watcher.sign.mark(self._watcher.game)
        played = Recording([frame for frame in self._watcher.game if frame.phase == "play"])
        if (
            found.ends and found.ends[-1].game == self._watcher.number
        ):  # while it was being restarted
            found.restart = None
        elif len(played.frames) < 2:
            self._forget_the_ends(self._watcher.game)
        else:
            seconds = played.frames[-1].seconds - self._watcher.began_at + TICK_SECONDS / 2
            found.ends.append(
                End(self._watcher.number, has_exited, seconds, played.share_in_motion())
            )
            self._longest_pause = max(self._longest_pause, played.longest_pause())


class _RandomInputs:
    """Draws keys and places at random, and presses them."""

    def __init__(self, session: GameSession, shown_clicks: list[tuple[int, int]]) -> None:
        self._session, self._shown_clicks, self._random = session, shown_clicks, random.Random()
        self._small: deque[np.ndarray] = deque(maxlen=40)

    def several_at_once(self, tried: list[str]) -> Iterator[Names]:
        key_chance = max(_KEY_CHANCE, min(1 / (len(tried) + 1), 0.3))
        while True:
            names = [n for n in tried if self._random.random() < _CHANCES.get(n, key_chance)]
            yield tuple(self._random.sample(names, len(names)))

    def one_at_a_time(self, keys: list[str]) -> Iterator[Names]:
        choices = [(), (), *((key,) for key in keys), *(("tap", key) for key in keys)]
        while True:
            yield from self._random.sample(choices, len(choices))

    def press(self, names: Names | None, image: Image.Image) -> Inputs | None:
        if names is None:  # unlike an empty choice, this was not drawn, so it is no evidence
            return None
        is_tapped, (place, is_aimed) = "tap" in names, self._choose_a_place(image)
        names = names[is_tapped:]
        pointer: dict[str, Part] = {
            CLICK: Click("left", Place(*place)),
            POINT: MoveTo(Place(*place)),
        }
        self._session.device.release()
        parts = tuple(pointer.get(name, name) for name in names)
        self._session.press(Press(parts, is_held=not is_tapped))
        return Inputs(names=names, is_tapped=is_tapped, place=place, is_aimed=is_aimed)

    def _choose_a_place(self, image: Image.Image) -> tuple[tuple[int, int], bool]:
        """Choose a place at random, half of the time on an object, which chance rarely hits."""
        width, height = image.size
        small = np.asarray(image.reduce(4).convert("L"), np.int16)
        if self._small and self._small[-1].shape != small.shape:
            self._small.clear()
        self._small.append(small)
        left, top, right, bottom = 1, 1, width - 2, height - 2
        if len(clicks := self._shown_clicks) > 2:  # stay off the window's buttons and menus
            left, top = np.min(clicks, axis=0).clip(0, (right, bottom)).tolist()
            right, bottom = np.max(clicks, axis=0).clip(0, (right, bottom)).tolist()
        if self._random.random() < 0.5:
            places = _objects(small, np.median(list(self._small)[::-4], axis=0)) * 4 + 2
            places = places[((places >= (left, top)) & (places <= (right, bottom))).all(axis=1)]
            if len(places):
                x, y = places[self._random.randrange(len(places))].tolist()
                return (x, y), True
        return (self._random.randint(left, right), self._random.randint(top, bottom)), False


def _objects(image: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return the [x, y] of each small object that is not part of the background."""
    stands_out = (abs(image - background) > 16) & (abs(image - np.median(image)) > 16)
    labels, count = ndimage.label(ndimage.binary_closing(stands_out, iterations=2))
    areas = np.bincount(labels.ravel())
    small = [label for label in range(1, count + 1) if 3 < areas[label] < 0.05 * image.size]
    middles = ndimage.center_of_mass(labels > 0, labels, small) if small else []
    return np.reshape(middles, (-1, 2))[:, ::-1].round().astype(int)
