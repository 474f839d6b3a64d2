"""From a frame of the game's region: the observation, whether the game is over, and its score."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from qtool.plugin import Array
from qtool_plugins.screen.digits import NumberReader, ink, standardised
from qtool_plugins.screen.options import Box, ScreenOptions
from qtool_plugins.screen.pictures import unpack


def cut(frame: Image.Image, box: Box) -> Image.Image:
    x, y, width, height = box
    return frame.crop((x, y, x + width, y + height))


def _pattern(grey: Image.Image) -> Array:
    return standardised(np.asarray(grey).ravel())


def _contrast(image: Image.Image) -> Image.Image:
    grey = image.convert("L")
    return Image.fromarray(ink(np.asarray(grey)) * np.uint8(255)).convert(image.mode)


def _edges(image: Image.Image) -> Image.Image:
    return ImageChops.subtract(image.filter(ImageFilter.MaxFilter(3)), image)


_FILTERS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "contrast": _contrast,
    "edges": _edges,
    "invert": ImageChops.invert,
}


class Vision:
    def __init__(self, options: ScreenOptions) -> None:
        self._options = options
        over, score = options.game_over, options.score
        self._sign = unpack(over.picture) if over and over.picture else None
        self._pattern = _pattern(self._sign) if self._sign else np.zeros(0)
        self._reader = NumberReader(unpack(score.digits)) if score else None

    def places(self) -> dict[str, Box]:
        """All that is looked at, by the key that says where."""
        options = self._options
        over, sign_size = options.game_over, self._sign.size if self._sign else (1, 1)
        boxes = {
            "crop": options.crop,
            "game_over": (*over.at, *sign_size) if over else None,
            "score.region": options.score.region if options.score else None,
        }
        return {key: box for key, box in boxes.items() if box}

    def observation(self, frame: Image.Image) -> Array:
        """[height, width] bytes, or in colour [height, width, 3]."""
        options = self._options
        image = cut(frame, options.crop) if options.crop else frame
        image = image if options.color else image.convert("L")
        for name in options.filters:
            image = _FILTERS[name](image)
        return np.asarray(image.resize(options.size, Image.Resampling.BOX))

    def match(self, frame: Image.Image) -> float:
        """From 0 to 1: how like the sign of a game that is over."""
        if not (over := self._options.game_over):
            return 0.0
        if self._sign:
            shown = cut(frame, (*over.at, *self._sign.size)).convert("L")
            return abs(float(_pattern(shown) @ self._pattern))
        pixel = np.asarray(cut(frame, (*over.at, 1, 1)), int)
        return 1 - float(np.abs(pixel - np.array(over.color)).max()) / 255

    def is_over(self, frame: Image.Image) -> bool:
        if not (over := self._options.game_over):
            return False
        least = over.threshold if self._sign else 1 - over.tolerance / 255
        return self.match(frame) >= least - 1e-5

    def score(self, frame: Image.Image) -> int | None:
        if not (self._reader and self._options.score):
            return None
        return self._reader.read(np.asarray(cut(frame, self._options.score.region).convert("L")))

    def forget(self) -> None:
        """A new game begins."""
        if self._reader:
            self._reader.forget()
