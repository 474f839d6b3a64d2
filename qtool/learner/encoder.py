"""From raw observations to features, in stock Keras layers that travel in the checkpoint."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from keras.src.utils.naming import uniquify

from qtool.experience.leaf import Leaf
from qtool.experience.records import Array
from qtool.learner.centring import Centring
from qtool.plugin.base import Tensor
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


@dataclass(frozen=True)
class Encoding:
    features: Tensor
    """[B, F] float: categories one-hot, numbers scaled, pictures convolved, all side by side."""
    normalisers: list[Normaliser]
    centrings: list[Centring]


def encode(
    inputs: dict[str, Tensor],
    leaves: Sequence[Leaf],
    see_picture: Callable[[Tensor], Tensor],
    settings: NetworkTable,
) -> Encoding:
    parts, normalisers, centrings = [], [], []
    for leaf in leaves:
        raw = inputs[leaf.name]
        if leaf.categorical:
            parts.append(flat(_one_hot(raw, leaf)))
            continue
        axis = leaf.picture_axis if settings.convolve else None
        is_normalised = settings.normalize_inputs and axis is None
        is_centred = settings.center_pictures and leaf.picture_axis is not None
        numbers = raw if leaf.dtype == "float32" else ops.cast(raw, "float32")
        if is_centred:
            centrings.append(Centring.of(leaf))
            numbers = centrings[-1].apply(numbers)
        if settings.scale_inputs and not is_normalised:
            numbers = _scaled(numbers, leaf, is_centred=is_centred)
        if settings.picture_gain != 1 and leaf.picture_axis is not None:
            numbers = layers.Rescaling(settings.picture_gain)(numbers)
        if axis is not None:
            parts.append(see_picture(_channels_last(numbers, leaf, axis)))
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
    return Encoding(joined, normalisers, centrings)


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


def _scaled(numbers: Tensor, leaf: Leaf, *, is_centred: bool) -> Tensor:
    low, high = leaf.bounds
    # Elements from 0 to 1 stay as they are, so that sparse features stay sparse.
    scaled = np.isfinite(low) & np.isfinite(high) & (low < high) & ~((low == 0) & (high == 1))
    if not scaled.any():
        return numbers
    low, high = np.where(scaled, low, 0), np.where(scaled, high, 0)
    centre = low if leaf.dtype == "uint8" else (low + high) / 2
    radius = np.where(scaled, high - centre, 1)
    return _normalise(numbers, leaf, np.zeros_like(centre) if is_centred else centre, radius)


def _normalise(numbers: Tensor, leaf: Leaf, centre: Array, radius: Array) -> Tensor:
    """(numbers − centre) / radius, element by element of the leaf."""
    if np.ptp(centre) == np.ptp(radius) == 0:
        return layers.Rescaling(float(1 / radius[0]), float(-centre[0] / radius[0]))(numbers)
    return layers.Normalization(
        axis=tuple(range(len(numbers.shape) - len(leaf.shape), len(numbers.shape))),
        mean=centre.reshape(leaf.shape).tolist(),
        variance=(radius**2).reshape(leaf.shape).tolist(),
    )(numbers)
