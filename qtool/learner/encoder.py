"""From raw observations to features, in stock Keras layers that travel in the checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.src.utils.naming import uniquify

from qtool.experience.records import Array
from qtool.experience.spaces import Leaf
from qtool.plugin.base import Tensor
from qtool.plugin.network import Network
from qtool.recipe.tables import NetworkTable

_MOST_DEVIATIONS = 10.0


@dataclass(frozen=True)
class Normaliser:
    """A layer that holds a running mean and variance, and the way to what it is given."""

    layer: Any
    its_input: keras.Model


def make_inputs(leaves: Sequence[Leaf], history: int) -> dict[str, Tensor]:
    frames = (history,) if history > 1 else ()
    for leaf in leaves:
        uniquify(leaf.name)  # so that Keras does not also call a layer "mean" or "activation"
    return {
        leaf.name: keras.Input((*frames, *leaf.shape), dtype=leaf.dtype, name=leaf.name)
        for leaf in leaves
    }


def encode(
    inputs: dict[str, Tensor], leaves: Sequence[Leaf], network: Network, settings: NetworkTable
) -> tuple[Tensor, list[Normaliser]]:
    """[B, F] float: categories one-hot, numbers scaled, pictures convolved, all side by side."""
    parts, normalisers = [], []
    for leaf in leaves:
        raw = inputs[leaf.name]
        if leaf.categorical:
            parts.append(flat(_one_hot(raw, leaf)))
            continue
        axis = leaf.picture_axis if settings.convolve else None
        is_normalised = settings.normalize_inputs and axis is None
        numbers = _numbers(raw, leaf, settings.scale_inputs and not is_normalised)
        if axis is not None:
            parts.append(network.picture(_channels_last(numbers, leaf, axis)))
        elif is_normalised:
            # Frozen, it only applies its statistics. The update is what keeps them.
            layer = layers.BatchNormalization(
                center=False, scale=False, epsilon=1e-8, trainable=False
            )
            numbers = flat(numbers)
            normalisers.append(Normaliser(layer, keras.Model(inputs, numbers)))
            parts.append(ops.clip(layer(numbers), -_MOST_DEVIATIONS, _MOST_DEVIATIONS))
        else:
            parts.append(flat(numbers))
    joined = parts[0] if len(parts) == 1 else layers.Concatenate()(list(map(flat, parts)))
    return joined, normalisers


def flat(tensor: Tensor) -> Tensor:
    return tensor if len(tensor.shape) == 2 else layers.Flatten()(tensor)


def _channels_last(numbers: Tensor, leaf: Leaf, picture_axis: int) -> Tensor:
    """[B, height, width, C]. Every other axis, the history's too, becomes channels."""
    rank = len(numbers.shape)
    height = rank - len(leaf.shape) + picture_axis
    order = [height, height + 1, *(axis for axis in range(1, rank) if not 0 <= axis - height <= 1)]
    if order != sorted(order):
        numbers = layers.Permute(order)(numbers)
    if rank != 4:
        numbers = layers.Reshape((*numbers.shape[1:3], math.prod(numbers.shape[3:])))(numbers)
    return numbers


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
