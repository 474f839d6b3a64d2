"""Gathering a game's digits from its frames."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from PIL import Image

from qtool.plugin import Array
from qtool_plugins.screen.digits import background, ink

_MOST_SHOWN = 20


class Glyphs:
    """The shapes that stand apart in the score's region, each with a column of background."""

    def __init__(self) -> None:
        self._known: set[tuple[bytes, int]] = set()
        self._behind = 0

    def new_in(self, scores: Iterable[Image.Image]) -> list[Array]:
        """The commonest of those that were not given before, in the order in which they came."""
        counts: Counter[tuple[bytes, int]] = Counter()
        found: dict[tuple[bytes, int], Array] = {}
        for grey in (np.asarray(score.convert("L")) for score in scores):
            self._behind, inked = background(grey), ink(grey)
            edges = np.flatnonzero(np.diff(inked.any(axis=0), prepend=False, append=False))
            padded = np.pad(grey, ((0, 0), (1, 1)), constant_values=self._behind)
            for left, right in edges.reshape(-1, 2):
                if (shape := (inked[:, left:right].tobytes(), right - left)) not in self._known:
                    counts[shape] += 1
                    found.setdefault(shape, padded[:, left : right + 2])
        common = {shape for shape, _ in counts.most_common(_MOST_SHOWN)}
        self._known |= common
        return [glyph for shape, glyph in found.items() if shape in common]

    def strip(self, digits: Mapping[str, Array]) -> Image.Image:
        height, width = np.max([glyph.shape for glyph in digits.values()], axis=0)
        strip = Image.new("L", (10 * width, height), self._behind)
        for digit, glyph in digits.items():
            strip.paste(Image.fromarray(glyph), (int(digit) * width, 0))
        return strip
