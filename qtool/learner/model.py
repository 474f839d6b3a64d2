"""Encoder, body and head, joined into Keras models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import keras
from keras import layers, ops

from qtool.errors import InputError
from qtool.learner.centring import Centring
from qtool.learner.encoder import Normaliser, encode, flat, make_inputs
from qtool.plugin.agent import Agent
from qtool.plugin.base import Setup, Tensor
from qtool.plugin.layered import NoiseInput, noise_inputs
from qtool.plugin.network import Network
from qtool.recipe.tables import NetworkTable


@dataclass(frozen=True)
class Models:
    """Three views of the same layers."""

    whole: keras.Model
    """Frames and noise by name, to all that the agent's loss needs."""
    acting: keras.Model
    """The same to Q-values. Without noise it is the next one."""
    q: keras.Model
    """Raw observations to Q-values [B, A]: the checkpoint."""
    noise: list[NoiseInput]
    normalisers: list[Normaliser]
    centrings: list[Centring]


def build_models(setup: Setup, network: Network, agent: Agent, settings: NetworkTable) -> Models:
    leaves, actions = setup.spaces.leaves, setup.spaces.actions.count
    inputs = make_inputs(leaves, setup.history)
    precision = _in_bfloat16 if settings.mixed_precision else lambda build: build
    encoding = encode(inputs, leaves, precision(network.picture), settings)
    features = precision(network.body)(encoding.features)
    if not isinstance(features, keras.KerasTensor):
        raise InputError(
            f"The network gave a {type(features).__name__}. It must apply its layers to the "
            "tensor that it is given and return the result, as in `return Dense(64)(inputs)`."
        )
    features = flat(features if features.dtype == "float32" else ops.cast(features, "float32"))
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
        q = keras.Model(observation, acting(with_silence(inputs, noise)), name="q")
    else:
        acting = q = keras.Model(observation, outputs["q"], name="q")
    if any(isinstance(layer, keras.layers.Lambda) for layer in q._flatten_layers()):
        raise InputError(
            "The network has a `Lambda` layer, so Keras would refuse to open its checkpoint. "
            "Apply `keras.ops` to the tensor directly, or write a subclass of `keras.Layer`."
        )
    whole = keras.Model(all_inputs, outputs)
    return Models(whole, acting, q, noise, encoding.normalisers, encoding.centrings)


def _in_bfloat16(build: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Not float16, whose narrow range would need the loss to be scaled."""

    def build_mixed(inputs: Tensor) -> Tensor:
        usual = keras.config.dtype_policy()
        keras.config.set_dtype_policy("mixed_bfloat16")
        try:
            return build(inputs)
        finally:
            keras.config.set_dtype_policy(usual)

    return build_mixed


def with_noise(
    frames: Mapping[str, Tensor],
    inputs: Sequence[NoiseInput],
    draw: Callable[[int], Tensor],
    library: ModuleType,
) -> Mapping[str, Tensor]:
    """All that the model takes. One call of `draw` gives the numbers for every random input."""
    if not inputs:
        return frames
    rows = next(iter(frames.values())).shape[0]
    shapes = [(rows if noise.per_sample else 1, noise.tensor.shape[1]) for noise in inputs]
    numbers = draw(sum(height * width for height, width in shapes))
    values, start = dict(frames), 0
    for noise, (height, width) in zip(inputs, shapes, strict=True):
        end = start + height * width
        values[noise.tensor.name], start = library.reshape(numbers[start:end], (height, width)), end
    return values


def with_silence(frames: Mapping[str, Tensor], inputs: Sequence[NoiseInput]) -> dict[str, Tensor]:
    """The same for symbolic frames, with zeros that stock operations make of them."""
    blank = layers.Reshape((-1,))(ops.zeros_like(next(iter(frames.values())), "float32"))
    zeros = ops.sum(blank, axis=1, keepdims=True)
    columns = {True: zeros, False: ops.sum(zeros, axis=0, keepdims=True)}
    return dict(frames) | {
        noise.tensor.name: ops.repeat(columns[noise.per_sample], noise.tensor.shape[1], axis=1)
        for noise in inputs
    }
