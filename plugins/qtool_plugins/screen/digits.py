"""Reading a whole number from the screen, by sliding pictures of the ten digits along it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from qtool.plugin import Array

LEAST_MATCH = 0.75
_MOST_DIGITS = 15
_MOST_OVERLAP = 0.25  # kerning tucks a 4 under a 7
_READINGS_TO_BELIEVE_FEWER_DIGITS = 5


def background(grey: Array) -> int:
    """The commonest shade."""
    return int(np.bincount(grey.ravel()).argmax())


def ink(grey: Array, behind: int | None = None) -> Array:
    """Where a pixel differs from the background by over half of the largest such difference."""
    difference = np.abs(grey.astype(np.int16) - (background(grey) if behind is None else behind))
    return difference > difference.max() // 2


def standardised(pixels: Array) -> Array:
    """Rows with mean 0 and length 1, so that their product is their correlation. 0 if flat."""
    centred = pixels - pixels.mean(axis=-1, keepdims=True, dtype=np.float32)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-3)


def split_strip(strip: Image.Image) -> list[Array]:
    """Each digit's columns of ink, with one of background on either side."""
    grey, glyphs = np.asarray(strip), []
    behind = background(grey)
    for cell in np.array_split(grey, 10, axis=1):
        if strip.width % 10 or not (columns := np.flatnonzero(ink(cell, behind).any(axis=0))).size:
            raise ValueError("needs `digits` that show 0 to 9 in ten cells of equal width")
        inked = cell[:, columns[0] : columns[-1] + 1]
        glyphs.append(np.pad(inked, ((0, 0), (1, 1)), constant_values=behind))
    return glyphs


class NumberReader:
    """The digits may be of any colour, spacing and alignment."""

    def __init__(self, strip: Image.Image) -> None:
        glyphs = split_strip(strip)
        self._widths = [glyph.shape[1] for glyph in glyphs]
        self._patterns = [standardised(glyph.ravel()) for glyph in glyphs]
        self._last_seen: tuple[bytes, str] = (b"", "")
        self.forget()

    def forget(self) -> None:
        """For a new game, whose score may be shorter."""
        self._length = self._shorter_readings = 0

    def read(self, grey: Array) -> int | None:
        """None where there is no number, or where one of its digits seems to be covered."""
        if (pixels := grey.tobytes()) != self._last_seen[0]:
            self._last_seen = pixels, self._digits(grey)
        if not (digits := self._last_seen[1]):
            return None
        self._shorter_readings = self._shorter_readings + 1 if len(digits) < self._length else 0
        if 0 < self._shorter_readings < _READINGS_TO_BELIEVE_FEWER_DIGITS:
            return None
        self._length = len(digits)
        return int(digits)

    def _digits(self, grey: Array) -> str:
        padded = np.pad(grey, ((0, 0), (1, 1)), constant_values=background(grey))
        height, width = padded.shape
        matches = np.zeros((10, width))
        for glyph_width in {w for w in self._widths if w <= width}:
            windows = sliding_window_view(padded, (height, glyph_width))[0]
            windows = standardised(windows.reshape(len(windows), -1))
            for digit in np.flatnonzero(np.equal(self._widths, glyph_width)):
                matches[digit, : len(windows)] = np.abs(windows @ self._patterns[digit])
        found: dict[int, int] = {}
        is_taken = np.zeros(width, bool)
        for digit, x in sorted(np.argwhere(matches > LEAST_MATCH), key=lambda at: -matches[*at]):
            inked = slice(x + 1, x + self._widths[digit] - 1)
            if is_taken[inked].mean() <= _MOST_OVERLAP:
                is_taken[inked], found[x] = True, digit
        has_a_gap = (np.diff(np.flatnonzero(is_taken)) > max(self._widths)).any()
        if has_a_gap or len(found) > _MOST_DIGITS:
            return ""
        return "".join(str(found[x]) for x in sorted(found))
