"""From raw observations to features, in stock Keras layers that travel in the checkpoint."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers, ops

from qtool.experience.records import Array
from qtool.experience.spaces import Leaf
from qtool.plugin.base import Tensor


def make_inputs(leaves: Sequence[Leaf], history: int) -> dict[str, Tensor]:
    frames = (history,) if history > 1 else ()
    return {
        leaf.name: keras.Input((*frames, *leaf.shape), dtype=leaf.dtype, name=leaf.name)
        for leaf in leaves
    }


def encode(inputs: dict[str, Tensor], leaves: Sequence[Leaf], *, scale: bool) -> Tensor:
    """[B, F] float: categories one-hot and numbers scaled, all side by side."""
    parts = []
    for leaf in leaves:
        raw = inputs[leaf.name]
        part = _one_hot(raw, leaf) if leaf.categorical else _numbers(raw, leaf, scale)
        parts.append(part if len(part.shape) == 2 else layers.Flatten()(part))
    return parts[0] if len(parts) == 1 else layers.Concatenate()(parts)


def _one_hot(raw: Tensor, leaf: Leaf) -> Tensor:
    low, high = leaf.bounds
    if low.any():
        from_zero = _normalise(ops.cast(raw, "float32"), leaf, low, np.ones_like(low))
        raw = ops.cast(from_zero, "int32")
    return ops.one_hot(raw, int((high - low).max()) + 1)


def _numbers(raw: Tensor, leaf: Leaf, scale: bool) -> Tensor:
    numbers = raw if leaf.dtype == "float32" else ops.cast(raw, "float32")
    low, high = leaf.bounds
    # Elements from 0 to 1 stay as they are, so that sparse features stay sparse.
    scaled = np.isfinite(low) & np.isfinite(high) & (low < high) & ~((low == 0) & (high == 1))
    if not (scale and scaled.any()):
        return numbers
    low, high = np.where(scaled, low, 0), np.where(scaled, high, 0)
    centre = low if leaf.dtype == "uint8" else (low + high) / 2
    return _normalise(numbers, leaf, centre, np.where(scaled, high - centre, 1))


def _normalise(numbers: Tensor, leaf: Leaf, centre: Array, radius: Array) -> Tensor:
    """(numbers − centre) / radius, element by element of the leaf."""
    if np.ptp(centre) == np.ptp(radius) == 0:
        return layers.Rescaling(float(1 / radius[0]), float(-centre[0] / radius[0]))(numbers)
    return layers.Normalization(
        axis=tuple(range(len(numbers.shape) - len(leaf.shape), len(numbers.shape))),
        mean=centre.reshape(leaf.shape).tolist(),
        variance=(radius**2).reshape(leaf.shape).tolist(),
    )(numbers)
