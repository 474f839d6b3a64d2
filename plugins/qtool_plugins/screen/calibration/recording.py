"""A recording of a game: its frames, what was pressed after each, and the text that they show."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal, TypeVar

import numpy as np
from PIL import Image

from qtool_plugins.screen.moves import Box
from qtool_plugins.screen.scores import ocr

Item = TypeVar("Item")
TICK_SECONDS = 0.125
"""The time between two frames. Even a slow game draws once in it."""
CLICK, POINT = "click", "point"
"""The names of two inputs besides the keys: a click at a place, and moving the pointer there."""
_TEXT_SIDE = 960  # the longer side at which text is looked for, so that small digits are found


@dataclass(frozen=True)
class Text:
    words: str
    box: Box


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What qtool pressed at random after a frame."""

    names: tuple[str, ...]
    is_tapped: bool
    place: tuple[int, int]
    """Where the pointer went if it moved. It is drawn either way, for comparison."""
    is_aimed: bool
    """The place is on an object, and not just anywhere."""


@dataclass(eq=False)
class Frame:
    pixels: bytes
    size: tuple[int, int]
    seconds: float
    game: int
    """Which game of the recording it belongs to."""
    phase: Literal["menu", "play", "over"]
    inputs: Inputs | None = None
    texts: list[Text] | None = None
    """None until OCR has read the frame."""

    @property
    def image(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, zlib.decompress(self.pixels))

    def read_the_text(self) -> list[Text]:
        if self.texts is None:
            scale = _TEXT_SIDE / max(self.size)
            size = max(round(self.size[0] * scale), 1), max(round(self.size[1] * scale), 1)
            found = ocr()(self.image.resize(size), use_det=True)
            lines = (
                zip(found.txts, found.boxes, strict=True) if getattr(found, "txts", None) else ()
            )
            self.texts = [Text(words, self._around(corners / scale)) for words, corners in lines]
        return self.texts

    def _around(self, corners: np.ndarray) -> Box:
        left, top = np.floor(corners.min(axis=0)).clip(0, np.subtract(self.size, 1)).astype(int)
        right, bottom = np.ceil(corners.max(axis=0)).clip((left + 1, top + 1), self.size)
        return int(left), int(top), int(right - left), int(bottom - top)


@dataclass
class Recording:
    frames: list[Frame] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)

    def add(self, image: Image.Image, seconds: float, game: int) -> Frame:
        pixels = zlib.compress(image.tobytes(), 1)
        if self.frames and pixels == self.frames[-1].pixels:
            pixels = self.frames[-1].pixels  # to share the memory
        self.frames.append(frame := Frame(pixels, image.size, seconds, game, "play"))
        return frame

    @property
    def size(self) -> tuple[int, int]:
        """The size of the window in play."""
        return (self._in("play") or self.frames)[-1].size

    def _in(self, phase: str) -> list[Frame]:
        return [frame for frame in self.frames if frame.phase == phase]

    def of(self, phase: str) -> list[Frame]:
        """Return the frames of a phase, without any that were taken at another size."""
        size = self.size
        return [frame for frame in self._in(phase) if frame.size == size]

    def games(self, phase: str = "play") -> list[list[Frame]]:
        return [list(frames) for _, frames in groupby(self.of(phase), lambda frame: frame.game)]

    def background(self) -> Image.Image:
        """Return each pixel's median over the frames of play."""
        images = [
            np.asarray(frame.image) for frame in spread(self.of("play") or self.frames[-1:], 15)
        ]
        return Image.fromarray(np.sort(images, axis=0)[len(images) // 2])

    def share_in_motion(self) -> float:
        """Return the share of the frames of play that differ from the one before."""
        pairs = [pair for game in self.games() for pair in pairwise(game)]
        return sum(first.pixels != second.pixels for first, second in pairs) / max(len(pairs), 1)

    def longest_pause(self) -> float:
        """Return the most seconds for which the image stood still in play."""
        runs = (list(run) for game in self.games() for _, run in groupby(game, lambda f: f.pixels))
        return max((run[-1].seconds - run[0].seconds + TICK_SECONDS for run in runs), default=0)


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Pick at most `count` items, evenly from the first to the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(count, len(items)))]
