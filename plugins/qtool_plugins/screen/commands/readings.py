"""What a recipe's detectors make of each frame."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from PIL import Image

from qtool_plugins.screen.vision import Vision


@dataclass(frozen=True)
class Reading:
    frame: Image.Image
    match: float
    is_over: bool
    score: int | None


def read(vision: Vision, frames: Iterable[Image.Image]) -> Iterator[Reading]:
    for frame in frames:
        reading = Reading(frame, vision.match(frame), vision.is_over(frame), vision.score(frame))
        if reading.is_over:
            vision.forget()
        yield reading
