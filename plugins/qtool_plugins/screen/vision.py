"""Computes the observation, whether the game is over, and the score from a captured frame."""

import base64
import io
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageChops, ImageFilter

from qtool.plugin import Array

if TYPE_CHECKING:
    from qtool_plugins.screen.options import Box, ScreenOptions

DATA_PREFIX = "data:image/png;base64,"
_MAX_BYTES = 150_000
_MAX_PIXELS = 1_000_000
_MIN_MATCH = 0.75
_MAX_DIGITS = 15
_MAX_OVERLAP = 0.25  # kerning tucks a 4 under a 7
_READINGS_TO_ACCEPT_FEWER_DIGITS = 5


def embed(image: Image.Image) -> str:
    """Encode an image as a data URL, so that it travels inside a recipe or a checkpoint."""
    content = io.BytesIO()
    image.convert("L").save(content, "PNG")
    if content.tell() > _MAX_BYTES:
        raise ValueError(f"is over the limit of {_MAX_BYTES:,} bytes. Cut out a smaller part")
    return DATA_PREFIX + base64.b64encode(content.getvalue()).decode()


def unpack(url: str) -> Image.Image:
    """Decode an embedded image, in grey."""
    return open_image(io.BytesIO(base64.b64decode(url.removeprefix(DATA_PREFIX))))


def open_image(file: Path | IO[bytes]) -> Image.Image:
    try:
        with Image.open(file, formats=("PNG", "JPEG", "BMP", "GIF")) as image:
            if image.width * image.height > _MAX_PIXELS:
                raise Image.DecompressionBombError
            return image.convert("L")
    except Image.DecompressionBombError:
        raise ValueError(f"has over {_MAX_PIXELS:,} pixels. Cut out a smaller part") from None
    except (OSError, SyntaxError) as error:
        raise ValueError("cannot be read as an image. Save it as PNG") from error


def cut(frame: Image.Image, box: "Box") -> Image.Image:
    x, y, width, height = box
    return frame.crop((x, y, x + width, y + height))


def _pattern(grey: Image.Image) -> Array:
    return standardised(np.asarray(grey).ravel())


def _filtered(image: Image.Image, name: str) -> Image.Image:
    if name == "contrast":
        inked = ink(np.asarray(image.convert("L")))
        return Image.fromarray(inked * np.uint8(255)).convert(image.mode)
    if name == "edges":
        return ImageChops.subtract(image.filter(ImageFilter.MaxFilter(3)), image)
    return ImageChops.invert(image)


class Vision:
    def __init__(self, options: "ScreenOptions") -> None:
        self._options = options
        over, score = options.game_over, options.score
        self._template = unpack(over.picture) if over and over.picture else None
        self._pattern = _pattern(self._template) if self._template else np.zeros(0)
        self._reader = NumberReader(unpack(score.digits)) if score else None

    def places(self) -> dict[str, "Box"]:
        """Return the box of each area that is read, by the recipe key that defines it."""
        options = self._options
        over, template_size = options.game_over, self._template.size if self._template else (1, 1)
        boxes = {
            "crop": options.crop,
            "game_over": (*over.at, *template_size) if over else None,
            "score.region": options.score.region if options.score else None,
        }
        return {key: box for key, box in boxes.items() if box}

    def observation(self, frame: Image.Image) -> Array:
        """Crop, filter and shrink a frame to uint8 [height, width], or [height, width, 3]."""
        options = self._options
        image = cut(frame, options.crop) if options.crop else frame
        image = image if options.color else image.convert("L")
        for name in options.filters:
            image = _filtered(image, name)
        return np.asarray(image.resize(options.size, Image.Resampling.BOX))

    def match(self, frame: Image.Image) -> float:
        """Measure, from 0 to 1, how well the frame matches `env.game_over`."""
        if not (over := self._options.game_over):
            return 0.0
        if self._template:
            shown = cut(frame, (*over.at, *self._template.size)).convert("L")
            return abs(float(_pattern(shown) @ self._pattern))
        pixel = np.asarray(cut(frame, (*over.at, 1, 1)), int)
        return 1 - float(np.abs(pixel - np.array(over.color)).max()) / 255

    def is_over(self, frame: Image.Image) -> bool:
        if not (over := self._options.game_over):
            return False
        least = over.threshold if self._template else 1 - over.tolerance / 255
        return self.match(frame) >= least - 1e-5

    def score(self, frame: Image.Image) -> int | None:
        if not (self._reader and self._options.score):
            return None
        return self._reader.read(np.asarray(cut(frame, self._options.score.region).convert("L")))

    def reset(self) -> None:
        if self._reader:
            self._reader.reset()


def background(grey: Array) -> int:
    """Return the most common shade."""
    return int(np.bincount(grey.ravel()).argmax())


def ink(grey: Array, shade: int | None = None) -> Array:
    """Mark the pixels that differ from the background by over half of the largest difference."""
    difference = np.abs(grey.astype(np.int16) - (background(grey) if shade is None else shade))
    return difference > difference.max() // 2


def standardised(pixels: Array) -> Array:
    """Scale rows to mean 0 and length 1 (0 if flat), so that a dot product is a correlation."""
    centred = pixels - pixels.mean(axis=-1, keepdims=True, dtype=np.float32)
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), 1e-3)


def split_strip(strip: Image.Image) -> list[Array]:
    """Cut an image of 0 to 9 into digits, each with a column of background on either side."""
    grey, glyphs = np.asarray(strip), []
    shade = background(grey)
    for cell in np.array_split(grey, 10, axis=1):
        if strip.width % 10 or not (columns := np.flatnonzero(ink(cell, shade).any(axis=0))).size:
            raise ValueError("needs `digits` that show 0 to 9 in ten cells of equal width")
        inked = cell[:, columns[0] : columns[-1] + 1]
        glyphs.append(np.pad(inked, ((0, 0), (1, 1)), constant_values=shade))
    return glyphs


class NumberReader:
    """Reads a whole number of any colour and spacing by sliding the ten digits along it."""

    def __init__(self, strip: Image.Image) -> None:
        glyphs = split_strip(strip)
        self._widths = [glyph.shape[1] for glyph in glyphs]
        self._patterns = [standardised(glyph.ravel()) for glyph in glyphs]
        self._last_seen: tuple[bytes, str] = (b"", "")
        self.reset()

    def reset(self) -> None:
        """Prepare for a new game, whose score may have fewer digits."""
        self._length = self._shorter_readings = 0

    def read(self, grey: Array) -> int | None:
        """Return the number, or None if there is none or one of its digits seems to be covered."""
        if (pixels := grey.tobytes()) != self._last_seen[0]:
            self._last_seen = pixels, self._digits(grey)
        if not (digits := self._last_seen[1]):
            return None
        self._shorter_readings = self._shorter_readings + 1 if len(digits) < self._length else 0
        if 0 < self._shorter_readings < _READINGS_TO_ACCEPT_FEWER_DIGITS:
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
        for digit, x in sorted(np.argwhere(matches > _MIN_MATCH), key=lambda at: -matches[*at]):
            inked = slice(x + 1, x + self._widths[digit] - 1)
            if is_taken[inked].mean() <= _MAX_OVERLAP:
                is_taken[inked], found[x] = True, digit
        has_a_gap = (np.diff(np.flatnonzero(is_taken)) > max(self._widths)).any()
        if has_a_gap or len(found) > _MAX_DIGITS:
            return ""
        return "".join(str(found[x]) for x in sorted(found))
