"""Pictures for a person to look at."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from qtool.plugin import Array
from qtool_plugins.screen.vision import Vision

_MARGIN = 32
_PAPER, _PEN = "white", "#d0106a"


def with_rulers(frame: Image.Image) -> Image.Image:
    """Enlarged if it is small, and with its own coordinates along the edges."""
    zoom = max(1, min(4, 1200 // frame.width, 800 // frame.height))
    large = frame.resize((frame.width * zoom, frame.height * zoom), Image.Resampling.NEAREST)
    sheet = Image.new("RGB", (large.width + 2 * _MARGIN, large.height + 2 * _MARGIN), _PAPER)
    sheet.paste(large, (_MARGIN, _MARGIN))
    pen, step = ImageDraw.Draw(sheet, "RGBA"), {1: 50, 2: 20}.get(zoom, 10)
    for x in range(0, frame.width + 1, step):
        pen.line((at := _MARGIN + x * zoom, _MARGIN - 5, at, _MARGIN + large.height), f"{_PEN}50")
        pen.text((at, _MARGIN - 7), str(x), "black", anchor="mb")
    for y in range(0, frame.height + 1, step):
        pen.line((_MARGIN - 5, at := _MARGIN + y * zoom, _MARGIN + large.width, at), f"{_PEN}50")
        pen.text((_MARGIN - 7, at), str(y), "black", anchor="rm")
    return sheet


def in_a_row(pictures: Sequence[Image.Image | Array], zoom: int = 1) -> Image.Image:
    images = [p if isinstance(p, Image.Image) else Image.fromarray(p) for p in pictures]
    width = sum(image.width * zoom + 8 for image in images) + 8
    sheet, x = Image.new("RGB", (width, max(i.height for i in images) * zoom + 16), _PEN), 8
    for image in images:
        size = image.width * zoom, image.height * zoom
        sheet.paste(image.resize(size, Image.Resampling.NEAREST), (x, 8))
        x += size[0] + 8
    return sheet


def beside_its_observation(frame: Image.Image, vision: Vision) -> Image.Image:
    """With a frame around each place that is looked at."""
    marked, places = frame.copy(), vision.places()
    for x, y, width, height in places.values():
        ImageDraw.Draw(marked).rectangle((x - 1, y - 1, x + width, y + height), outline=_PEN)
    size = places["crop"][2:] if "crop" in places else frame.size
    seen = Image.fromarray(vision.observation(frame)).resize(size, Image.Resampling.NEAREST)
    return in_a_row([marked, seen])
