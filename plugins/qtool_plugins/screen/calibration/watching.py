"""Records a running game tick by tick, and finds the moves that get past its waiting screens."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter

import numpy as np
from PIL import Image

from qtool_plugins.screen.calibration.endings import PROMPT, Sign
from qtool_plugins.screen.calibration.recording import TICK_SECONDS, Frame, Recording, Text
from qtool_plugins.screen.session import GameSession

ANSWER_SECONDS = 0.4
_BLINK_SECONDS, _MOTION_SECONDS, _SLOW_MOTION_SECONDS = 1.1, 1.25, 2.5
_SECONDS_BETWEEN_READINGS = 2
_MOST_PAGES = 4
_KEY_IN_A_PROMPT = re.compile(
    r"(?i)\b(space|enter|return|f\d)(?: ?bar)?\b|(?:press|hit)\W+([a-z])\b|\b([a-z])\W+(?:to|for)\b"
)


class Watcher:
    def __init__(self, session: GameSession, recording: Recording, *, can_read: bool) -> None:
        self._session, self._recording, self._can_read = session, recording, can_read
        self._reader = ThreadPoolExecutor(1)
        self._reading: Future[list[Text]] | None = None
        self._read_at = self._due = 0.0
        self._seen: set[bytes] = set()
        self._permanent: set[str] = set()
        """Prompts that also show during play."""
        self.image = Image.new("RGB", (1, 1))
        self.number = 0
        self.game: list[Frame] = []
        """The frames of the present game, whose number is `number`."""
        self.new_at = self.moved_at = self.began_at = perf_counter()
        """When the last new image came, the last move was tried, and this game began."""
        self.sign: Sign | None = None
        """What is known to show at a game's end."""

    def begin_a_game(self) -> None:
        self.number, self.began_at = self.number + 1, self.moved_at
        self.game, self._seen, self.new_at = [], set(), perf_counter()
        if (window := self._session.game.window) and window.is_chosen:
            self._recording.titles.append(window.title())

    def tick(self, *, is_in_play: bool = False) -> Frame:
        """Wait for the next frame, and record it."""
        session = self._session
        session.sleep(self._due - perf_counter())
        if session.pause_without_focus():
            self.new_at = perf_counter()
        self._due = perf_counter() + TICK_SECONDS
        self.image = session.grab()
        self.game.append(frame := self._recording.add(self.image, perf_counter(), self.number))
        frame.phase = "play" if is_in_play else "menu"
        if frame.pixels not in self._seen:
            self._seen.add(frame.pixels)
            self.new_at = frame.seconds
        is_due = frame.seconds > self._read_at + _SECONDS_BETWEEN_READINGS
        if is_in_play and self._can_read and is_due and (not self._reading or self._reading.done()):
            self._reading, self._read_at = self._reader.submit(frame.read_the_text), frame.seconds
        return frame

    def watch(self, seconds: float) -> list[Frame]:
        return [self.tick() for _ in range(round(seconds / TICK_SECONDS))]

    def close(self) -> None:
        self._reader.shutdown()

    @property
    def shows_the_sign(self) -> bool:
        return bool(self.sign and self.sign.is_in(self.image))

    def read(self) -> list[Text]:
        """Read the latest frame, and return its prompts. If the screen blinks, read both images."""
        frames = {frame.pixels: frame for frame in self.game[-8:] if frame.phase != "play"}
        others = [frame for frame in frames.values() if frame.pixels != self.game[-1].pixels]
        for frame in [self.game[-1], *others[-1:] * (not self.is_animated)]:
            if self._can_read:
                self._reader.submit(frame.read_the_text).result()
            if prompts := self._prompts(frame):
                return prompts
        return []

    def _prompts(self, frame: Frame) -> list[Text]:
        texts = [text for text in frame.texts or () if PROMPT.search(text.words)]
        return [text for text in texts if _letters(text) not in self._permanent]

    def recent_prompts(self, ticks: int) -> list[Sign]:
        """Return the prompts of the latest frames that were read, as pictures."""
        read = self._read_lately(ticks)
        return [Sign.cut_from(f.image, text.box) for f in read for text in self._prompts(f)]

    def _read_lately(self, ticks: int) -> list[Frame]:
        read = [frame for frame in self.game[-ticks:] if frame.texts is not None]
        return [frame for frame in read if read[-1].seconds - frame.seconds < 1.2]

    def is_in_motion(self) -> bool:
        """Watch briefly, and tell whether new images come without any input."""
        known = {frame.pixels for frame in self.game[-24:] + self.watch(ANSWER_SECONDS)}
        ticks = range(round(_MOTION_SECONDS / TICK_SECONDS))
        return any(self.tick().pixels not in known for _ in ticks)

    @property
    def is_animated(self) -> bool:
        """Whether new images keep coming, unlike on a screen that is still, blinks or loops."""
        is_fresh = self.game[-1].seconds - self.new_at < 0.5
        return is_fresh and len({frame.pixels for frame in self.game[-4:]}) > 2

    def leaves_the_page(self, moves: Sequence[str]) -> bool:
        """Perform moves on a screen that waits, and tell whether it gives way to another."""
        page = {frame.pixels for frame in self.game[-24:] if frame.phase != "play"}
        signs = self.recent_prompts(len(self.game))
        signs += [self.sign] if self.sign and self.shows_the_sign else []
        before, was_animated, new, has_shown = self.image, self.is_animated, set(), False
        self._session.perform(moves)
        self.moved_at = perf_counter()
        while (waited := perf_counter() - self.moved_at) < _SLOW_MOTION_SECONDS:
            new |= {self.tick().pixels} - page
            shows_a_sign = any(sign.is_in(self.image) for sign in signs)
            has_shown |= shows_a_sign and waited > ANSWER_SECONDS
            # A still screen that begins to move has gone, even if its button stays.
            if is_another_scene(before, self.image) or (len(new) > 2 and not was_animated):
                return True
            if waited > ANSWER_SECONDS and (not new or (was_animated and (has_shown or not signs))):
                return False
            if waited > _BLINK_SECONDS and signs and not has_shown:
                return True
        # A page without prompts may give way to another, but a button may also just light up.
        return not signs and _share_changed(before, self.image) > 0.02

    def get_going(self, likely: Sequence[Sequence[str]]) -> list[str] | None:
        """Find the moves from a screen that waits to a game in motion, through any menus."""
        moves: list[str] = []
        for _ in range(_MOST_PAGES):
            earlier = set(map(_letters, self.read()))
            if (step := next(filter(self.leaves_the_page, self._tries(likely)), None)) is None:
                break
            moves += ["wait 0.5"] * bool(moves) + list(step)
            if self.is_in_motion() and (prompts := set(map(_letters, self.read()))) <= earlier:
                self._permanent |= prompts
                return moves
        if self.is_in_motion():
            self._permanent |= set(map(_letters, self.read()))
            return moves
        return None

    def past_a_wordless_title(self) -> list[str]:
        """Return the move, if any, at which a screen in motion gives way to another at once."""
        for move in ("space", "enter", "click {} {}".format(*np.floor_divide(self.image.size, 2))):
            before = self.image
            self._session.perform([move])
            self.watch(ANSWER_SECONDS)
            if is_another_scene(before, self.image):
                return [move] if self.is_in_motion() and not self.read() else []
        return []

    def _tries(self, likely: Sequence[Sequence[str]]) -> Iterator[Sequence[str]]:
        """Yield the moves that may leave a page, the likeliest first."""
        texts = [text for frame in self._read_lately(len(self.game)) for text in frame.texts or ()]
        prompts = [text for text in texts if PROMPT.search(text.words)]
        words = " ".join(text.words for text in prompts)
        named = ["".join(groups).lower() for groups in _KEY_IN_A_PROMPT.findall(words)]
        keys = [key for key in (*named, "enter", "space", "r") if key != "q"]
        boxes = [*(text.box for text in prompts), (0, 0, *self.image.size)]
        clicks = [f"click {x + width // 2} {y + height // 2}" for x, y, width, height in boxes]
        first = named or clicks[:-1] * ("press" not in words.lower())
        taps = ((move,) for move in (*first, *keys, *clicks, "up", "right") if move != "q")
        yield from dict.fromkeys([*map(tuple, filter(None, likely)), *taps])
        # A game that polls its keys misses a tap.
        yield from (
            [f"hold {move}", "wait 0.1", "nothing"] for move in dict.fromkeys(keys + clicks)
        )


def is_another_scene(first: Image.Image, second: Image.Image) -> bool:
    """Whether most of the colours differ, which no scrolling or moving object brings about."""
    first_counts, second_counts = (
        np.bincount((np.asarray(image.resize((32, 32))) // 43 @ [36, 6, 1]).ravel(), minlength=216)
        for image in (first, second)
    )
    has_other_colors = np.minimum(first_counts, second_counts).sum() < 0.5 * first_counts.sum()
    return bool(has_other_colors) and _share_changed(first, second) > 0.5


def _share_changed(first: Image.Image, second: Image.Image) -> float:
    before, after = (np.asarray(image.resize((64, 64)), int) for image in (first, second))
    return float((abs(before - after).max(axis=-1) > 24).mean())


def _letters(text: Text) -> str:
    return re.sub(r"[^a-z]", "", text.words.lower())
