"""Moving the pictures of a batch a little, so that what is learned holds for nearby places too."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qtool.errors import InputError
from qtool.experience.leaf import SMALLEST_PICTURE_SIDE, Leaf
from qtool.experience.records import Array, Batch, Observations


class RandomShift:
    """A sample's history and its successor all move alike, so speeds stay true."""

    def __init__(
        self, leaves: Sequence[Leaf], most: tuple[float, float], rng: np.random.Generator
    ) -> None:
        """`most`: the furthest sideways, and up or down, in pixels."""
        self.rng = rng
        self._most = most
        self._height_axes = {
            leaf.name: leaf.picture_axis - len(leaf.shape)
            for leaf in leaves
            if any(most) and leaf.picture_axis is not None
        }
        if any(most) and not self._height_axes:
            raise InputError(
                "train.random_shift moves pictures, and the observation has none of at least "
                f"{SMALLEST_PICTURE_SIDE} pixels a side. Set it to 0."
            )

    def apply(self, batch: Batch) -> Batch:
        if not self._height_axes:
            return batch
        offsets = self.rng.uniform(-1, 1, (*batch.actions.shape, 2)) * self._most
        return replace(
            batch,
            observations=self._moved(batch.observations, offsets),
            successors=batch.successors and self._moved(batch.successors, offsets),
        )

    def _moved(self, observations: Observations, offsets: Array) -> Observations:
        frames = dict(observations.frames)
        for name, height_axis in self._height_axes.items():
            moved = frames[name].astype(np.float32)
            for index, axis in enumerate((height_axis + 1, height_axis)):
                if self._most[index]:
                    moved = shifted(moved, axis, offsets[..., index])
            is_bytes = frames[name].dtype == np.uint8
            frames[name] = (moved + 0.5).astype(np.uint8) if is_bytes else moved
        return replace(observations, frames=frames)


def shifted(frames: Array, axis: int, offsets: Array) -> Array:
    """[K, B, ...] moved along an axis by [K, B] pixels: interpolated, with the edge repeated."""
    pixels = np.arange(frames.shape[axis], dtype=np.float32)
    sources = (pixels - offsets[..., None, None].astype(np.float32)).clip(0, pixels[-1])
    weights = np.maximum(1 - np.abs(pixels[:, None] - sources), 0)  # [K, B, from, to]
    lines = np.moveaxis(frames, axis, -1)
    moved = lines.reshape(*offsets.shape, -1, len(pixels)) @ weights
    return np.moveaxis(moved.reshape(lines.shape), -1, axis)
