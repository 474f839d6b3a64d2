"""Building the Keras models: the encoder, the network's body and the agent's head."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
from keras import layers, ops

from qtool.errors import InputError
from qtool.experience.recurrence import NEXT_HIDDEN_STATE, Q_VALUES
from qtool.learner.encoder import (
    Build,
    Centering,
    Inputs,
    Normaliser,
    as_rows,
    encode,
    frozen_batch_norm,
    make_inputs,
)
from qtool.learner.packing import unflatten
from qtool.learner.recurrent import Stages, add_memory, cut_into_stages
from qtool.plugin import Agent, Network, OutputLayer, Setup, Tensor
from qtool.plugin.base import NoiseInput, noise_inputs
from qtool.recipe.tables import NetworkTable


@dataclass(frozen=True)
class Models:
    """Three models that share the same layers."""

    whole: keras.Model
    """Maps frames and noise, by name, to all the outputs that the agent's loss needs."""
    acting: keras.Model
    """Maps frames and noise to Q-values, and with memory the next hidden state beside them."""
    q: keras.Model
    """Maps raw observations to Q-values [B, A]. It is what a checkpoint holds.

    With memory it also takes the hidden state, and gives a dict with the next one.
    """
    noise: list[NoiseInput]
    normalisers: list[Normaliser]
    centerings: list[Centering]
    value_scaler: Any = None
    """With `network.normalize_values`, the layer that brings Q back to the rewards' units."""
    bin_mixer: Any = None
    """With `network.active_bins`, the frozen layer that interpolates the inactive bins."""
    stages: Stages | None = None
    """With `network.memory`, the parts of `whole` that an unroll calls."""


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
    features = as_rows(features if features.dtype == "float32" else ops.cast(features, "float32"))
    cell, body_noise = None, noise_inputs(network, agent)
    if setup.memory:
        inputs |= make_inputs(setup.memory.leaves, history=1)
        steps, rng = setup.sequence_steps, network.setup.rng
        cell = add_memory(features, inputs, setup.memory, settings, sequence_steps=steps, rng=rng)
        features = cell.output
    mixer = None
    if settings.active_bins:
        mixer = layers.Dense(
            actions, use_bias=False, trainable=False, kernel_initializer="identity"
        )
    output = partial(_with_mixed_bins, network.output, mixer) if mixer else network.output
    outputs = {"features": features, **agent.head(features, output)}
    if tuple(outputs["q"].shape[1:]) != (actions,):
        raise InputError(
            f"The network and the agent give Q-values of shape {outputs['q'].shape}, but there "
            f"are {actions} actions. Make their output [batch, {actions}]."
        )
    observation = inputs if leaves[0].path or cell else inputs[leaves[0].name]
    noise = noise_inputs(network, agent)
    all_inputs = inputs | {source.tensor.name: source.tensor for source in noise}
    q_values, scaler = outputs["q"], None
    if settings.normalize_values:  # the loss goes on using "q"
        scaler = frozen_batch_norm(epsilon=0)
        q_values = outputs["q_in_reward_units"] = scaler(q_values)
    result = layers.Concatenate()([q_values, cell.next_state]) if cell else q_values
    if noise:
        acting = keras.Model(all_inputs, result, name="noisy_q")
        result = acting(_with_zero_noise(inputs, noise))
    else:
        acting = keras.Model(observation, result, name="q")
    if cell:
        result = {Q_VALUES: result[:, :actions], NEXT_HIDDEN_STATE: result[:, actions:]}
    q = keras.Model(observation, result, name="q") if noise or cell else acting
    if any(isinstance(layer, keras.layers.Lambda) for layer in layers_in([q])):
        raise InputError(
            "The network has a `Lambda` layer, so Keras would refuse to open its checkpoint. "
            "Apply `keras.ops` to the tensor directly, or write a subclass of `keras.Layer`."
        )
    whole = keras.Model(all_inputs, outputs)
    stages = None
    if setup.memory and cell:
        head_noise = [own for own in noise if not any(own is other for other in body_noise)]
        stages = cut_into_stages(setup.memory, cell, inputs, outputs, (body_noise, head_noise))
    return Models(whole, acting, q, noise, normalisers, centerings, scaler, mixer, stages)


def _with_mixed_bins(output: OutputLayer, mixer: Any, features: Tensor, per_action: int) -> Tensor:
    outputs = output(features, per_action)
    if per_action == 1:
        return mixer(outputs)
    swapped = layers.Permute((2, 1))(layers.Reshape((-1, per_action))(outputs))
    return layers.Flatten()(layers.Permute((2, 1))(mixer(swapped)))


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


def may_convolve(model: keras.Model) -> bool:
    """Guess whether a model has convolutions, from the rank of its weights.

    Attention layers count too. A more exact rule would change such networks' results.
    """
    return any(len(weight.shape) > 2 for weight in model.weights)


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
