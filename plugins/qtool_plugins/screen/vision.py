"""Computes the observation, whether the game is over, and the score from a captured frame."""

import math

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from qtool.plugin import Array
from qtool_plugins.screen.images import cut, ink, standardised, unpack
from qtool_plugins.screen.moves import Box
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.scores import Color, ScoreReader

_FOLLOWED_SIDE, _FOLLOWED_TOLERANCE = 240, 10
_OUTSIDE = 128, 128, 128
"""What a followed view shows beyond the game's edges, which have to be seen on any background."""


def _pattern(grey: Image.Image) -> Array:
    return standardised(np.asarray(grey).ravel())


def _filtered(image: Image.Image, name: str) -> Image.Image:
    if name == "contrast":
        inked = ink(np.asarray(image.convert("L")))
        return Image.fromarray(inked * np.uint8(255)).convert(image.mode)
    if name == "edges":
        return ImageChops.subtract(image.filter(ImageFilter.MaxFilter(3)), image)
    return ImageChops.invert(image)


def pixels_of_color(frame: Image.Image, color: Color) -> Array:
    """Return the [x, y] of the pixels of about this colour, from a sample that is quick to scan."""
    stride = math.ceil(max(frame.size) / _FOLLOWED_SIDE)
    size = math.ceil(frame.width / stride), math.ceil(frame.height / stride)
    near = abs(np.arange(256) - np.array(color)[:, None]) <= _FOLLOWED_TOLERANCE
    bands = frame.resize(size, Image.Resampling.NEAREST).point((near * 255).ravel().tolist())
    found = np.flatnonzero(np.asarray(bands.convert("L")) == 255)
    return np.stack([found % size[0], found // size[0]], axis=1) * stride + stride // 2


def place_of(pixels: Array, size: tuple[int, int]) -> tuple[int, int] | None:
    """Return the middle of the largest cluster of pixels, so that a few stray ones do not count."""
    if not len(pixels):
        return None
    sample = pixels[:: math.ceil(len(pixels) / 64)]
    is_near = abs(sample[:, None] - sample).max(axis=-1) < 0.12 * max(size)
    x, y = sample[is_near[is_near.sum(axis=1).argmax()]].mean(axis=0)
    return round(x), round(y)


class Vision:
    def __init__(self, options: ScreenOptions) -> None:
        self._options = options
        over = options.sign
        self._template = unpack(over.picture) if over and over.picture else None
        self._pattern = _pattern(self._template) if self._template else np.zeros(0)
        self._reader: ScoreReader | None = None
        self._player: tuple[int, int] | None = None

    def load_the_score_reader(self) -> ScoreReader | None:
        """Return the score's reader. Making the first takes a second."""
        if (score := self._options.score) and not self._reader:
            self._reader = ScoreReader(unpack(score.digits) if score.digits else None, score.color)
        return self._reader

    def places(self) -> dict[str, Box]:
        """Return the box of each area that is read, by the recipe key that defines it."""
        options = self._options
        over, template_size = options.sign, self._template.size if self._template else (1, 1)
        boxes = {
            "follow.at": (*options.follow.at, 1, 1) if options.follow else None,
            "crop": options.crop,
            "game_over": (*over.at, *template_size) if over else None,
            "score.region": options.score.region if options.score else None,
        }
        return {key: box for key, box in boxes.items() if box}

    def shift(self, frame: Image.Image) -> tuple[int, int]:
        """Return how far `env.follow` shifts a frame. A hidden player is where it was last seen."""
        if not (follow := self._options.follow):
            return 0, 0
        self._player = place_of(pixels_of_color(frame, follow.color), frame.size) or self._player
        x, y = self._player or follow.at
        return follow.at[0] - x, follow.at[1] - y

    def places_in(self, frame: Image.Image) -> dict[str, Box]:
        """Return `places` as they lie in a frame, which differs if the player is followed."""
        places, (right, down) = self.places(), self.shift(frame)
        for key, margin in (("crop", 0), ("follow.at", 12)):
            if key in places:
                x, y, width, height = places[key]
                size = width + 2 * margin, height + 2 * margin
                places[key] = x - right - margin, y - down - margin, *size
        return places

    def observation(self, frame: Image.Image) -> Array:
        """Shift, crop, filter and shrink a frame to uint8 [height, width], or with 3 colours."""
        options = self._options
        if options.follow:
            shifted = Image.new("RGB", frame.size, _OUTSIDE)
            shifted.paste(frame, self.shift(frame))
            frame = shifted
        image = cut(frame, options.crop) if options.crop else frame
        image = image if options.color else image.convert("L")
        for name in options.filters:
            image = _filtered(image, name)
        return np.asarray(image.resize(options.size, Image.Resampling.BOX))

    def match(self, frame: Image.Image) -> float:
        """Measure, from 0 to 1, how well the frame matches `env.game_over`."""
        if not (over := self._options.sign):
            return 0.0
        if self._template:
            shown = cut(frame, (*over.at, *self._template.size)).convert("L")
            return abs(float(_pattern(shown) @ self._pattern))
        pixel = np.asarray(cut(frame, (*over.at, 1, 1)), int)
        return 1 - float(np.abs(pixel - np.array(over.color)).max()) / 255

    def is_over(self, frame: Image.Image) -> bool:
        if not (over := self._options.sign):
            return False
        least = over.threshold if self._template else 1 - over.tolerance / 255
        return self.match(frame) >= least - 1e-5

    def score(
        self, frame: Image.Image, *, may_wait: bool = True, is_last: bool = False
    ) -> float | None:
        """Read the score. Without `may_wait`, digits that OCR has yet to see give no reading."""
        if not ((reader := self.load_the_score_reader()) and self._options.score):
            return None
        return reader.read(
            cut(frame, self._options.score.region), may_wait=may_wait, is_last=is_last
        )

    def reset(self) -> None:
        if self._reader:
            self._reader.reset()
