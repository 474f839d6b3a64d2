"""Building the Keras models: the encoder of observations, the network's body and the agent's head.

The encoder uses only built-in Keras layers, so that a checkpoint can take raw observations.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from qtool.errors import InputError, warn
from qtool.learner.packing import unflatten
from qtool.plugin import Agent, Array, Leaf, Network, Ring, Setup, Tensor
from qtool.plugin.base import NoiseInput, noise_inputs
from qtool.recipe.tables import NetworkTable

Inputs = Mapping[str, Tensor]
Build = Callable[[Tensor], Tensor]

_MAX_DEVIATIONS = 10.0
_MIN_FRAMES_FOR_MEAN, _MAX_FRAMES_FOR_MEAN = 1000, 2**14


@dataclass(frozen=True)
class Normaliser:
    """A layer that holds a running mean and variance, and a model that computes its input."""

    layer: Any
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


@dataclass(frozen=True)
class Models:
    """Three models that share the same layers."""

    whole: keras.Model
    """Maps frames and noise, by name, to all the outputs that the agent's loss needs."""
    acting: keras.Model
    """Maps frames and noise to Q-values. Without noise inputs, this is `q` itself."""
    q: keras.Model
    """Maps raw observations to Q-values [B, A]. It is what a checkpoint holds."""
    noise: list[NoiseInput]
    normalisers: list[Normaliser]
    centerings: list[Centering]


def build_models(setup: Setup, network: Network, agent: Agent, settings: NetworkTable) -> Models:
    leaves, actions = setup.spaces.leaves, setup.spaces.actions.count
    inputs = make_inputs(leaves, setup.history)
    precision = _in_bfloat16 if settings.mixed_precision else lambda build: build
    encoded, normalisers, centerings = encode(inputs, leaves, precision(network.picture), settings)
    features = precision(network.body)(encoded)
    if not isinstance(features, keras.KerasTensor):
        raise InputError(
            f"The network gave a {type(features).__name__}. It must apply its layers to the "
            "tensor that it is given and return the result, as in `return Dense(64)(inputs)`."
        )
    features = _as_rows(features if features.dtype == "float32" else ops.cast(features, "float32"))
    outputs = {"features": features, **agent.head(features, network.output)}
    if tuple(outputs["q"].shape[1:]) != (actions,):
        raise InputError(
            f"The network and the agent give Q-values of shape {outputs['q'].shape}, but there "
            f"are {actions} actions. Make their output [batch, {actions}]."
        )
    observation = inputs if leaves[0].path else inputs[leaves[0].name]
    noise = noise_inputs(network, agent)
    all_inputs = inputs | {source.tensor.name: source.tensor for source in noise}
    if noise:
        acting = keras.Model(all_inputs, outputs["q"], name="noisy_q")
        q = keras.Model(observation, acting(_with_zero_noise(inputs, noise)), name="q")
    else:
        acting = q = keras.Model(observation, outputs["q"], name="q")
    if any(isinstance(layer, keras.layers.Lambda) for layer in layers_in([q])):
        raise InputError(
            "The network has a `Lambda` layer, so Keras would refuse to open its checkpoint. "
            "Apply `keras.ops` to the tensor directly, or write a subclass of `keras.Layer`."
        )
    whole = keras.Model(all_inputs, outputs)
    return Models(whole, acting, q, noise, normalisers, centerings)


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
        if leaf.categorical:
            parts.append(_as_rows(_one_hot(raw, leaf)))
            continue
        axis = leaf.picture_axis if settings.convolve else None
        is_normalised = settings.normalize_inputs and axis is None
        is_centred = settings.center_pictures and leaf.picture_axis is not None
        numbers = raw if leaf.dtype == "float32" else ops.cast(raw, "float32")
        if is_centred:
            centerings.append(Centering(layer := _frozen_batch_norm(epsilon=0), leaf))
            numbers = layers.Reshape(numbers.shape[1:])(layer(layers.Flatten()(numbers)))
        if settings.scale_inputs and not is_normalised:
            numbers = _scaled(numbers, leaf, is_centred=is_centred)
        if settings.picture_gain != 1 and leaf.picture_axis is not None:
            numbers = layers.Rescaling(settings.picture_gain)(numbers)
        if axis is not None:
            parts.append(convolve(_channels_last(numbers, leaf, axis)))
        elif is_normalised:
            layer, numbers = _frozen_batch_norm(epsilon=1e-8), _as_rows(numbers)
            normalisers.append(Normaliser(layer, keras.Model(inputs, numbers)))
            parts.append(ops.clip(layer(numbers), -_MAX_DEVIATIONS, _MAX_DEVIATIONS))
        else:
            parts.append(_as_rows(numbers))
    joined = parts[0] if len(parts) == 1 else layers.Concatenate()(list(map(_as_rows, parts)))
    return joined, normalisers, centerings


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if len(tensor.shape) == 2 else layers.Flatten()(tensor)


def _frozen_batch_norm(epsilon: float) -> Any:
    """Make a layer that only applies its statistics, which the learner sets."""
    return layers.BatchNormalization(center=False, scale=False, epsilon=epsilon, trainable=False)


def _channels_last(numbers: Tensor, leaf: Leaf, picture_axis: int) -> Tensor:
    """Reshape to [B, height, width, C]. All other axes, the frame stack's too, become channels."""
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
    """Compute (numbers − centre) / radius for each element of the leaf."""
    if np.ptp(centre) == np.ptp(radius) == 0:
        return layers.Rescaling(float(1 / radius[0]), float(-centre[0] / radius[0]))(numbers)
    return layers.Normalization(
        axis=tuple(range(len(numbers.shape) - len(leaf.shape), len(numbers.shape))),
        mean=centre.reshape(leaf.shape).tolist(),
        variance=(radius**2).reshape(leaf.shape).tolist(),
    )(numbers)


def layers_in(values: Iterable[Any], found: dict[int, Any] | None = None) -> list[Any]:
    """List the layers among the values, each followed by the layers that are nested in it."""
    found = {} if found is None else found
    for value in values:
        if isinstance(value, keras.Layer) and id(value) not in found:
            found[id(value)] = value
            layers_in([getattr(value, "layers", ()), vars(value)], found)
        elif isinstance(value, dict | list | tuple | set):
            layers_in(value.values() if isinstance(value, dict) else value, found)
    return list(found.values())


def _in_bfloat16(build: Build) -> Build:
    """Build layers in mixed precision, with bfloat16 since float16 would need loss scaling."""

    def build_mixed(inputs: Tensor) -> Tensor:
        usual = keras.config.dtype_policy()
        keras.config.set_dtype_policy("mixed_bfloat16")
        try:
            return build(inputs)
        finally:
            keras.config.set_dtype_policy(usual)

    return build_mixed


def with_noise(
    frames: Inputs, inputs: Sequence[NoiseInput], draw: Callable[[int], Tensor], library: Any
) -> Inputs:
    """Add the noise inputs to the frames. One call of `draw` gives the numbers for all of them."""
    if not inputs:
        return frames
    rows = next(iter(frames.values())).shape[0]
    shapes = [(rows if noise.per_sample else 1, noise.tensor.shape[1]) for noise in inputs]
    parts = unflatten(draw(sum(map(math.prod, shapes))), shapes, library)
    return {**frames, **{noise.tensor.name: parts[i] for i, noise in enumerate(inputs)}}


def _with_zero_noise(frames: Inputs, inputs: Sequence[NoiseInput]) -> Inputs:
    """Add zeros for the noise inputs to symbolic frames, using only built-in operations."""
    blank = layers.Reshape((-1,))(ops.zeros_like(next(iter(frames.values())), "float32"))
    zeros = ops.sum(blank, axis=1, keepdims=True)
    columns = {True: zeros, False: ops.sum(zeros, axis=0, keepdims=True)}
    return dict(frames) | {
        noise.tensor.name: ops.repeat(columns[noise.per_sample], noise.tensor.shape[1], axis=1)
        for noise in inputs
    }
