"""Shifting and stretching a batch's images, inside the compiled update."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from keras import ops

from qtool.experience.records import SHIFT, Batch, Observations
from qtool.plugin import Tensor


@dataclass(frozen=True)
class Shift:
    """Moves all the frames of each sample alike, as the batch's extra `SHIFT` says."""

    height_axes: Mapping[str, int]
    """By the image's name, counted from the end. Its width is the next axis."""
    is_horizontal: bool
    is_vertical: bool

    def apply(self, batch: Batch) -> Batch:
        extras = dict(batch.extras or {})
        if (moves := extras.pop(SHIFT, None)) is None:
            return batch
        return replace(
            batch,
            observations=self._moved(batch.observations, moves),
            successors=batch.successors and self._moved(batch.successors, moves),
            extras=extras or None,
        )

    def _moved(self, observations: Observations, moves: Tensor) -> Observations:
        frames = dict(observations.frames)
        for name, height_axis in self.height_axes.items():
            moved = ops.cast(frames[name], "float32")
            if self.is_horizontal:
                moved = shifted(moved, height_axis + 1, moves[:, 0], moves[:, 2])
            if self.is_vertical:
                moved = shifted(moved, height_axis, moves[:, 1], ops.ones_like(moves[:, 2]))
            is_bytes = ops.dtype(frames[name]) == "uint8"
            frames[name] = ops.cast(moved + 0.5, "uint8") if is_bytes else moved
        return replace(observations, frames=frames)


def shifted(frames: Tensor, axis: int, offsets: Tensor, factors: Tensor) -> Tensor:
    """Shift [B, ...] along an axis by [B] pixels, interpolating and repeating the edge.

    Then stretch it by [B] factors, away from the axis's start.
    """
    size = frames.shape[axis]
    pixels = ops.arange(size, dtype="float32")
    places = (pixels + 0.5) / factors[:, None, None] - 0.5
    sources = ops.clip(places - offsets[:, None, None], 0, size - 1)
    weights = ops.relu(1 - ops.abs(pixels[:, None] - sources))  # [B, from, to]
    lines = ops.moveaxis(frames, axis, -1)
    moved = ops.matmul(ops.reshape(lines, (frames.shape[0], -1, size)), weights)
    return ops.moveaxis(ops.reshape(moved, tuple(lines.shape)), -1, axis)
