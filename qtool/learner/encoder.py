"""The encoder, which turns raw observations into a network's input.

It uses only built-in Keras layers, so that a checkpoint can take raw observations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from qtool.errors import warn
from qtool.experience.spaces import board_of
from qtool.plugin import Array, Leaf, Ring, Tensor
from qtool.recipe.tables import NetworkTable

Inputs = Mapping[str, Tensor]
Build = Callable[[Tensor], Tensor]

_MAX_DEVIATIONS = 10.0
_MIN_FRAMES_FOR_MEAN, _MAX_FRAMES_FOR_MEAN = 1000, 2**14


@dataclass(frozen=True)
class Normaliser:
    """A layer that holds a running mean and variance, and a model that computes its input."""

    layer: Any
    leaf: Leaf
    input_model: keras.Model


@dataclass(frozen=True)
class Centering:
    """A frozen layer that subtracts the mean frame from an image, so that what moves stands out."""

    layer: Any
    leaf: Leaf

    def mean_frame(self, ring: Ring) -> Array:
        """Compute the layer's `moving_mean` from frames spread evenly over the replay buffer."""
        slots = np.flatnonzero(ring.is_step)
        if ring.oldest.max() >= ring.count and len(slots) < _MIN_FRAMES_FOR_MEAN:
            warn(
                f"network.center_pictures takes its mean frame from only {len(slots):,} frames, as "
                "the replay buffer keeps no more of the warm-up. Moving objects may show in it."
            )
        count = min(len(slots), _MAX_FRAMES_FOR_MEAN)
        slots = slots[np.linspace(0, len(slots) - 1, count, dtype=int)]
        frames = ring.frames[self.leaf.name]
        total = sum(frames[part].sum(axis=0, dtype=float) for part in np.array_split(slots, 64))
        return np.tile(np.ravel(total / count), ring.history).astype(np.float32)


def make_inputs(leaves: Sequence[Leaf], history: int) -> dict[str, Tensor]:
    frames = (history,) if history > 1 else ()
    for leaf in leaves:
        if leaf.name.isidentifier():
            # Use up the name, so that Keras does not also call a layer "mean" or "activation".
            type(leaf.name, (keras.Operation,), {})()
    return {
        leaf.name: keras.Input((*frames, *leaf.shape), dtype=leaf.dtype, name=leaf.name)
        for leaf in leaves
    }


def encode(
    inputs: Inputs, leaves: Sequence[Leaf], convolve: Build, settings: NetworkTable
) -> tuple[Tensor, list[Normaliser], list[Centering]]:
    """Make features [B, F]: one-hot categories, scaled numbers and convolved images, joined."""
    parts, normalisers, centerings = [], [], []
    for leaf in leaves:
        raw = inputs[leaf.name]
        if codes := (settings.codes or {}).get(leaf.name):
            parts.append(_coded(raw, leaf, codes, convolve if settings.convolve else None))
            continue
        if leaf.categorical:
            parts.append(as_rows(one_hot(raw, leaf)))
            continue
        axis = leaf.picture_axis if settings.convolve else None
        is_normalised = settings.normalize_inputs and axis is None
        is_centred = settings.center_pictures and leaf.picture_axis is not None
        numbers = _as_floats(raw, leaf)
        if is_centred:
            centerings.append(Centering(layer := frozen_batch_norm(epsilon=0), leaf))
            numbers = layers.Reshape(numbers.shape[1:])(layer(layers.Flatten()(numbers)))
        if settings.scale_inputs and not is_normalised:
            numbers = _scaled(numbers, leaf, is_centred=is_centred)
        if settings.picture_gain != 1 and leaf.picture_axis is not None:
            numbers = layers.Rescaling(settings.picture_gain)(numbers)
        if axis is not None:
            parts.append(convolve(_channels_last(numbers, len(leaf.shape), axis)))
        elif is_normalised:
            layer, numbers = frozen_batch_norm(settings.normalize_epsilon), as_rows(numbers)
            parts.append(ops.clip(layer(numbers), -_MAX_DEVIATIONS, _MAX_DEVIATIONS))
            normalisers.append(Normaliser(layer, leaf, keras.Model(raw, numbers)))
        else:
            parts.append(as_rows(numbers))
    joined = parts[0] if len(parts) == 1 else layers.Concatenate()(list(map(as_rows, parts)))
    return joined, normalisers, centerings


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if len(tensor.shape) == 2 else layers.Flatten()(tensor)


def frozen_batch_norm(epsilon: float) -> Any:
    """Make a layer that only applies its statistics, which the learner sets."""
    return layers.BatchNormalization(center=False, scale=False, epsilon=epsilon, trainable=False)


def _as_floats(raw: Tensor, leaf: Leaf) -> Tensor:
    return raw if leaf.dtype == "float32" else ops.cast(raw, "float32")


def _channels_last(numbers: Tensor, frame_rank: int, picture_axis: int) -> Tensor:
    """Reshape to [B, height, width, C]. All other axes, the frame stack's too, become channels."""
    rank = len(numbers.shape)
    height = rank - frame_rank + picture_axis
    order = [height, height + 1, *(axis for axis in range(1, rank) if not 0 <= axis - height <= 1)]
    if order != sorted(order):
        numbers = layers.Permute(order)(numbers)
    if rank != 4:
        numbers = layers.Reshape((*numbers.shape[1:3], math.prod(numbers.shape[3:])))(numbers)
    return numbers


def one_hot(raw: Tensor, leaf: Leaf) -> Tensor:
    low, high = leaf.bounds
    if low.any():
        from_zero = _normalise(ops.cast(raw, "float32"), leaf, low, np.ones_like(low))
        raw = ops.cast(from_zero, "int32")
    return ops.one_hot(raw, int((high - low).max()) + 1)


def _coded(raw: Tensor, leaf: Leaf, codes: Sequence[float], convolve: Build | None) -> Tensor:
    """Make features from an array of codes. A board is an image with a channel for each flag."""
    flags = _one_hot_codes(_as_floats(raw, leaf), codes)
    if not (convolve and (board := board_of(leaf))):
        return as_rows(flags)
    (shape, axis), frames = board, raw.shape[1 : -len(leaf.shape)]
    if shape != leaf.shape:
        flags = layers.Reshape((*frames, *shape, -1))(flags)
    return convolve(_channels_last(flags, len(shape) + 1, axis))


def _one_hot_codes(numbers: Tensor, codes: Sequence[float]) -> Tensor:
    """Add an axis with a flag for each code but the first. A number between two sets both in part.

    A flag is the difference of two ramps: one that rises up to its code, and one that rises after.
    """
    ordered = np.sort(codes)
    slopes = np.array([0, *1 / np.diff(ordered), 0])
    offsets = np.array([1, *-ordered[:-1] * slopes[1:-1], 0])
    places = np.searchsorted(ordered, codes[1:])
    # Keras takes the shape of a Rescaling's output from its input, so it must not broadcast.
    copies = ops.repeat(layers.Reshape((*numbers.shape[1:], 1))(numbers), len(places), axis=-1)
    up_to, after = (
        ops.clip(layers.Rescaling(slopes[ramp].tolist(), offsets[ramp].tolist())(copies), 0, 1)
        for ramp in (places, places + 1)
    )
    return ops.subtract(up_to, after)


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
    """Compute (numbers − centre) / radius for each element of the leaf."""
    if np.ptp(centre) == np.ptp(radius) == 0:
        return layers.Rescaling(float(1 / radius[0]), float(-centre[0] / radius[0]))(numbers)
    return layers.Normalization(
        axis=tuple(range(len(numbers.shape) - len(leaf.shape), len(numbers.shape))),
        mean=centre.reshape(leaf.shape).tolist(),
        variance=(radius**2).reshape(leaf.shape).tolist(),
    )(numbers)
