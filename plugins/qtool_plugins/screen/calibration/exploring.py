"""qtool plays the game by itself: to find how it starts and ends, and to try its controls."""

import random
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import repeat
from time import monotonic

import numpy as np
from scipy import ndimage

from qtool_plugins.screen.calibration import effects
from qtool_plugins.screen.calibration.endings import OVER, PROMPT, End, Sign, find_sign
from qtool_plugins.screen.calibration.recording import (
    CLICK,
    POINT,
    TICK_SECONDS,
    Frame,
    Inputs,
    Recording,
    Text,
)
from qtool_plugins.screen.calibration.showing import Shown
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
_ANSWER_SECONDS, _BLINK_SECONDS, _MOTION_SECONDS = 0.4, 0.75, 1.25
_SECONDS_BETWEEN_READINGS = 2
_MOST_PAGES = _ENDS_READ = 4
_LONGEST_INTRO_SECONDS = 15
_KEY_IN_A_PROMPT = re.compile(
    r"(?i)\b(space|enter|return|f\d)(?: ?bar)?\b|(?:press|hit)\W+([a-z])\b|\b([a-z])\W+(?:to|for)\b"
)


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
        run.send(_Explorer(self, session).explore())


class _Explorer:
    def __init__(self, job: ExploringJob, session: GameSession) -> None:
        self._job, self._session, self._shown = job, session, job.shown
        self._found = Findings(job.shown.recording, tried=job.shown.controls or [*USUAL_CONTROLS])
        self._recording = self._found.recording
        self._random = random.Random()
        self._reader = ThreadPoolExecutor(1)
        self._reading: Future[list[Text]] | None = None
        self._read_at = self._due = self._new_at = 0.0
        self._game: list[Frame] = []
        self._number = 0
        self._seen: set[int] = set()
        self._permanent: set[str] = set()
        """Prompts that also show during play."""
        self._small: deque[np.ndarray] = deque(maxlen=40)
        self._sign: Sign | None = None
        self._has_said_over = False
        self._cleared = {CLICK, POINT}
        """Inputs that do not pause the game."""
        self._longest_pause = 0.0
        self._moved_at = self._began_at = monotonic()
        """When the latest move on a waiting screen was made, and the one that began this game."""
        self._is_stopped = False

    def explore(self) -> Findings:
        session, found, seconds = self._session, self._found, self._job.seconds
        session.count_down()
        session.say("Looking for the moves that start a game.")
        if self._shown.restart:
            self._sign = find_sign(self._recording, may_be_wordless=True)
        self._start()
        if found.moves_by_itself:
            session.say("Pressing nothing, to see how a game ends.")
            self._play(repeat(None), 2 * seconds, games=1)
            if self._has_passed_an_intro():
                self._play(repeat(None), 2 * seconds, games=1)
        session.say("Pressing keys and clicking at random, to see which have an effect.")
        self._play(self._several_at_once(), 2.5 * seconds)
        analysis = effects.Analysis(self._recording, found.tried, bool(self._shown.controls))
        if not (analysis.has_found_a_control or self._is_stopped):
            session.say("None stands out yet, so that goes on.")
            self._play(self._several_at_once(), 4 * seconds)
            analysis = effects.Analysis(self._recording, found.tried, bool(self._shown.controls))
        if keys := analysis.likely_keys():
            session.say(f"Tapping and holding {', '.join(keys)}.")
            self._play(self._one_at_a_time(keys), seconds * max(len(keys) / 3, 0.6))
        if len(found.ends) < 2 and not self._is_stopped:
            session.say("Playing on, to see another game end.")
            self._play(self._several_at_once(), 2 * seconds, games=1)
        found.controls = analysis.controls()
        self._reader.shutdown()
        return found

    # Watching

    def _tick(self) -> Frame:
        """Wait for the next frame, and record it."""
        session = self._session
        session.sleep(self._due - monotonic())
        if session.pause_without_focus():
            self._new_at = monotonic()
        self._due = monotonic() + TICK_SECONDS
        self._image = session.grab()
        frame = self._recording.add(self._image, monotonic(), self._number)
        self._game.append(frame)
        if hash(frame.pixels) not in self._seen:
            self._seen.add(hash(frame.pixels))
            self._new_at = frame.seconds
        return frame

    def _watch(self, seconds: float) -> None:
        for _ in range(round(seconds / TICK_SECONDS)):
            self._tick().phase = "menu"

    def _prompts(self, frame: Frame) -> list[Text]:
        texts = [text for text in frame.texts or () if PROMPT.search(text.words)]
        return [text for text in texts if _letters(text) not in self._permanent]

    def _read_now(self) -> list[Text]:
        """Return the prompts of the latest frame."""
        if self._job.can_read:
            self._reader.submit(self._game[-1].read_the_text).result()
        return self._prompts(self._game[-1])

    def _read_meanwhile(self, frame: Frame) -> None:
        is_due = frame.seconds > self._read_at + _SECONDS_BETWEEN_READINGS
        if self._job.can_read and is_due and (not self._reading or self._reading.done()):
            self._reading, self._read_at = self._reader.submit(frame.read_the_text), frame.seconds

    def _begin_a_game(self) -> None:
        self._number, self._began_at = self._number + 1, self._moved_at
        self._game, self._seen, self._new_at = [], set(), monotonic()
        if (window := self._session.game.window) and window.is_chosen:
            self._recording.titles.append(window.title())

    def _launch(self) -> None:
        self._session.perform(["launch", *self._found.start])
        self._moved_at = monotonic()
        self._session.sleep(TICK_SECONDS * bool(self._found.start))  # for the last move to show
        self._begin_a_game()

    # Starting and restarting

    def _start(self) -> None:
        found, can_launch = self._found, self._session.game.can_launch
        self._begin_a_game()
        try:
            if can_launch and self._shown.start:
                self._session.perform(self._shown.start)
                found.start = self._shown.start
            moves = [] if self._is_in_motion() and not self._read_now() else self._get_going()
        except GameExited:  # a game that starts at once may be over already
            moves = []
        found.moves_by_itself = moves is not None
        found.start = found.start + (moves or [])
        if can_launch:
            self._launch()
        else:  # it may have been over, or at its title screen
            self._begin_a_game()

    def _has_passed_an_intro(self) -> bool:
        """If the first "game" looks unlike the next, take it for an intro, and start after it."""
        found, first = (
            self._found,
            [frame for frame in self._recording.of("play") if frame.game > 0],
        )
        if not (found.restart and first and found.ends[0].seconds < _LONGEST_INTRO_SECONDS):
            return False
        self._watch(_ANSWER_SECONDS)
        before, now = (np.asarray(i.resize((32, 32)), int) for i in (first[-1].image, self._image))
        if (abs(before - now).max(axis=-1) > 24).mean() < 0.5:
            return False
        found.start += [f"wait {found.ends[0].seconds + 0.5:.1f}", *found.restart]
        found.restart, found.ends, self._sign = None, [], None
        for frame in (frame for frame in self._recording.frames if frame.game > 0):
            frame.phase = "menu"
        return True

    def _is_in_motion(self) -> bool:
        """Watch briefly, and tell whether new images come without any input."""
        self._watch(_ANSWER_SECONDS)
        since = monotonic()
        for _ in range(round(_MOTION_SECONDS / TICK_SECONDS)):
            if self._tick_in_a_menu().seconds == self._new_at > since:
                return True
        return False

    def _tick_in_a_menu(self) -> Frame:
        (frame := self._tick()).phase = "menu"
        return frame

    def _get_going(self) -> list[str] | None:
        """Find the moves from a screen that waits to a game in motion, through any menus."""
        moves: list[str] = []
        for _ in range(_MOST_PAGES):
            prompts = self._read_now()
            if (step := next(filter(self._leaves_the_page, self._tries(prompts)), None)) is None:
                break
            moves += ["wait 0.5"] * bool(moves) + step
            if self._is_in_motion() and not self._read_now():
                return moves
        if self._is_in_motion():
            self._permanent |= set(map(_letters, self._read_now()))
            return moves
        return None

    def _tries(self, prompts: list[Text]) -> Iterator[list[str]]:
        """Yield the moves that may leave a page, the likeliest first."""
        words = " ".join(text.words for text in prompts)
        named = ["".join(groups).lower() for groups in _KEY_IN_A_PROMPT.findall(words)]
        keys = [key for key in (*named, "enter", "space", "r") if key != "q"]
        middle = Text("", (0, 0, *self._image.size))
        places = [(x + w // 2, y + h // 2) for x, y, w, h in (t.box for t in (*prompts, middle))]
        clicks = ["click {} {}".format(*place) for place in (*self._shown.clicks[:1], *places)]
        is_a_button = bool(prompts) and not named and "press" not in words.lower()
        taps = [*clicks[:-1] * is_a_button, *keys, *clicks, "up", "right"]
        yield from filter(None, [self._shown.restart] * bool(self._found.ends))
        yield from ([move] for move in dict.fromkeys(taps))
        # A game that polls its keys misses a tap.
        holds = dict.fromkeys([*keys, *clicks])
        yield from ([f"hold {move}", "wait 0.1", "nothing"] for move in holds)

    def _leaves_the_page(self, moves: list[str]) -> bool:
        """Perform moves, and tell whether the screen then shows something else."""
        read = [frame for frame in self._game if frame.texts is not None][-1:]
        signs = [Sign.cut_from(f.image, text.box) for f in read for text in self._prompts(f)]
        signs += [self._sign] if self._sign and self._sign.is_in(self._image) else []
        was_animated = len({frame.pixels for frame in self._game[-4:]}) > 2
        known = len(self._seen)
        self._session.perform(moves)
        self._moved_at = monotonic()
        for tick in range(round((_ANSWER_SECONDS + _BLINK_SECONDS) / TICK_SECONDS)):
            self._tick_in_a_menu()
            shows_a_sign = any(sign.is_in(self._image) for sign in signs)
            if len(self._seen) > known + 2 and not (shows_a_sign or (was_animated and signs)):
                return True
            if tick * TICK_SECONDS > _ANSWER_SECONDS and (shows_a_sign or len(self._seen) == known):
                return False
        return True

    def _is_resumed_by_a_key(self) -> bool:
        """Press the last keys before the game stopped again, because one may have paused it."""
        found, game = self._found, self._game
        pressed = [f.inputs for f in game if f.inputs and f.seconds < self._new_at][-2:]
        keys = {name for inputs in pressed for name in inputs.names} - self._cleared
        self._cleared |= keys
        if not (key := next((k for k in keys if self._leaves_the_page([k])), None)):
            return False
        self._session.perform([key])
        if self._is_in_motion():  # it has restarted the game
            found.restart = found.restart or [key]
            self._record_the_end(has_exited=False)
        else:
            self._session.perform([key])
            found.tried.remove(key)
            found.pause_keys.append(key)
            self._forget_the_ends(game)
        self._begin_a_game()
        return True

    def _restart(self) -> None:
        """Get from a game's end to the next game, with the known moves if they still work."""
        found, session = self._found, self._session
        if found.restart and self._leaves_the_page(found.restart):
            return self._begin_a_game()
        if found.restart:
            known = len(self._seen)
            self._watch(1)  # many games are slow to answer, or ignore keys just after their end
            if len(self._seen) > known + 2 and not (self._sign and self._sign.is_in(self._image)):
                return self._begin_a_game()
            if self._leaves_the_page(found.restart):
                is_delayed = found.restart[0] == "wait 1.5"
                found.restart = ["wait 1.5"] * (not is_delayed) + found.restart
                return self._begin_a_game()
            found.restart = None
        elif len(found.ends) <= 1:
            session.say("Looking for the moves that start the next game.")
            found.restart = self._get_going()
            if found.restart is not None:
                return self._begin_a_game()
        elif found.restart == []:
            return self._begin_a_game()
        self._is_stopped = not session.game.can_launch
        return None if self._is_stopped else self._launch()

    # Playing

    def _play(self, inputs: Iterator[Names | None], seconds: float, games: int = 0) -> None:
        """Play for some seconds, which do not include restarts, or until some games have ended."""
        ticks, found = round(seconds / TICK_SECONDS), self._found
        last, deadline = len(found.ends) + games, monotonic() + 5 * seconds + 20
        while ticks > 0 and monotonic() < deadline and not self._is_stopped:
            try:
                frame = self._tick()
                self._read_meanwhile(frame)
                if self._looks_over(frame):
                    self._go_on_from_a_rest()
                elif not self._may_have_ended(frame):
                    self._press(frame, next(inputs))
                    ticks -= 1
                else:
                    self._session.device.release()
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
        """Whether to press nothing, because a key could restart the game before its end is seen."""
        return self._is_continuous() and frame.seconds > self._new_at

    def _looks_over(self, frame: Frame) -> bool:
        is_known = len(self._found.ends) >= 3 and self._is_continuous()
        patience = max(1, 1.5 * self._longest_pause) if is_known else _IDLE_SECONDS
        is_repeating = self._found.moves_by_itself or len({f.pixels for f in self._game[-24:]}) == 1
        if frame.seconds - self._new_at > patience and is_repeating:
            return True
        if self._sign and self._sign.is_in(self._image):
            return True
        read = [frame for frame in self._game[-16:] if self._prompts(frame)]
        signs = [Sign.cut_from(f.image, text.box) for f in read for text in self._prompts(f)]
        return any(sign.is_in(self._image) for sign in signs)

    def _go_on_from_a_rest(self) -> None:
        """Deal with a game that waits: it is over, or paused, or between two lives."""
        found, is_known = self._found, bool(self._sign and self._sign.is_in(self._image))
        self._session.device.release()
        self._label_the_end()
        self._watch(_ANSWER_SECONDS)
        is_new = not is_known and (len(found.ends) < _ENDS_READ or not self._is_continuous())
        prompts = self._read_now() if is_new or (self._sign and not is_known) else []
        says_over = any(OVER.search(text.words) for text in prompts)
        if not (is_known or says_over):
            if found.go_on and self._leaves_the_page(found.go_on):
                return self._forget_the_ends(self._game)
            if self._is_resumed_by_a_key():
                return None
        if says_over and found.ends and not self._has_said_over and len(found.restart or ()) == 1:
            # The earlier ends were lost lives, and what seemed to restart the game continues it.
            found.go_on, found.restart, found.ends = found.restart or [], None, []
            self._forget_the_ends(f for f in self._recording.frames if 0 < f.game < self._number)
        self._has_said_over |= says_over
        if not is_known:
            self._game[-1].phase = "over"  # for its text
            is_wordless = bool(found.ends) and not self._is_continuous()
            self._sign = find_sign(self._recording, may_be_wordless=is_wordless)
        self._record_the_end(has_exited=False)
        return self._restart()

    def _label_the_end(self) -> None:
        frames = [frame for frame in self._game if frame.phase == "play"]
        is_idle = bool(frames) and frames[-1].seconds - self._new_at > 0.5
        over = [frame for frame in frames[1:] if frame.seconds >= self._new_at] if is_idle else []
        for frame in over or frames[-1:]:
            frame.phase = "over"

    def _forget_the_ends(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            frame.phase = "menu" if frame.phase == "over" else frame.phase

    def _record_the_end(self, *, has_exited: bool) -> None:
        found = self._found
        if self._sign:
            self._sign.mark(self._game)
        played = Recording([frame for frame in self._game if frame.phase == "play"])
        if found.ends and found.ends[-1].game == self._number:  # while it was being restarted
            found.restart = None
        elif len(played.frames) < 2:
            self._forget_the_ends(self._game)
        else:
            seconds = played.frames[-1].seconds - self._began_at + TICK_SECONDS / 2
            found.ends.append(End(self._number, has_exited, seconds, played.share_in_motion()))
            self._longest_pause = max(self._longest_pause, played.longest_pause())

    def _several_at_once(self) -> Iterator[Names]:
        tried = self._found.tried
        key_chance = max(_KEY_CHANCE, min(1 / (len(tried) + 1), 0.3))
        while True:
            names = [n for n in tried if self._random.random() < _CHANCES.get(n, key_chance)]
            yield tuple(self._random.sample(names, len(names)))

    def _one_at_a_time(self, keys: list[str]) -> Iterator[Names]:
        choices = [(), (), *((key,) for key in keys), *(("tap", key) for key in keys)]
        while True:
            yield from self._random.sample(choices, len(choices))

    def _press(self, frame: Frame, names: Names | None) -> None:
        if names is None:  # unlike an empty choice, this was not drawn, so it is no evidence
            return
        is_tapped, (place, is_aimed) = "tap" in names, self._choose_a_place()
        names = names[is_tapped:]
        frame.inputs = Inputs(names=names, is_tapped=is_tapped, place=place, is_aimed=is_aimed)
        pointer: dict[str, Part] = {
            CLICK: Click("left", Place(*place)),
            POINT: MoveTo(Place(*place)),
        }
        self._session.device.release()
        parts = tuple(pointer.get(name, name) for name in names)
        self._session.press(Press(parts, is_held=not is_tapped))

    def _choose_a_place(self) -> tuple[tuple[int, int], bool]:
        """Choose a place at random, half of the time on an object, which chance rarely hits."""
        width, height = self._image.size
        small = np.asarray(self._image.reduce(4).convert("L"), np.int16)
        if self._small and self._small[-1].shape != small.shape:
            self._small.clear()
        self._small.append(small)
        left, top, right, bottom = 1, 1, width - 2, height - 2
        if len(clicks := self._shown.clicks) > 2:  # stay off the window's buttons and menus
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


def _letters(text: Text) -> str:
    return re.sub(r"[^a-z]", "", text.words.lower())
