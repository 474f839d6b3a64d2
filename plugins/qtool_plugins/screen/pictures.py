"""Pictures in a recipe. A file's content replaces its name, so that it travels in a checkpoint."""

import base64
import io
from pathlib import Path
from typing import IO, Annotated

from PIL import Image
from pydantic import AfterValidator, TypeAdapter, ValidationInfo

from qtool.plugin import FilePath

MOST_PIXELS = 1_000_000
MOST_BYTES = 150_000
_PREFIX = "data:image/png;base64,"


def embed(image: Image.Image) -> str:
    content = io.BytesIO()
    image.convert("L").save(content, "PNG")
    if content.tell() > MOST_BYTES:
        raise ValueError(f"is over the limit of {MOST_BYTES:,} bytes. Cut out a smaller part")
    return _PREFIX + base64.b64encode(content.getvalue()).decode()


def unpack(picture: str) -> Image.Image:
    """In grey."""
    return _open(io.BytesIO(base64.b64decode(picture.removeprefix(_PREFIX))))


def _open(file: Path | IO[bytes]) -> Image.Image:
    try:
        with Image.open(file, formats=("PNG", "JPEG", "BMP", "GIF")) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            return image.convert("L")
    except Image.DecompressionBombError:
        raise ValueError(f"has over {MOST_PIXELS:,} pixels. Cut out a smaller part") from None
    except (OSError, SyntaxError) as error:
        raise ValueError("cannot be read as a picture. Save it as PNG") from error


def _embedded(text: str, info: ValidationInfo) -> str:
    if text.startswith(_PREFIX):
        unpack(text)
        return text
    path = Path(TypeAdapter(FilePath).validate_python(text, context=info.context))
    if not path.is_file():
        raise ValueError(f"is missing: there is no file {path}. `qtool screen calibrate` makes one")
    return embed(_open(path))


Picture = Annotated[str, AfterValidator(_embedded)]
