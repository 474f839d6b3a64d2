"""Reference images inside a recipe, and operations on images that the detectors share."""

import base64
import io
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from qtool.plugin import Array
from qtool_plugins.screen.moves import Box

DATA_PREFIX = "data:image/png;base64,"
_MAX_BYTES = 150_000
_MAX_PIXELS = 1_000_000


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


def cut(frame: Image.Image, box: Box) -> Image.Image:
    x, y, width, height = box
    return frame.crop((x, y, x + width, y + height))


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
