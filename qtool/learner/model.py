"""Encoder, body and head, joined into Keras models."""

from dataclasses import dataclass

import keras

from qtool.errors import InputError
from qtool.learner.encoder import Normaliser, encode, flat, make_inputs
from qtool.plugin.agent import Agent
from qtool.plugin.base import Setup
from qtool.plugin.network import Network
from qtool.recipe.tables import NetworkTable


@dataclass(frozen=True)
class Models:
    """Two views of the same layers."""

    whole: keras.Model
    """Frames by name, to all that the agent's loss needs."""
    q: keras.Model
    """Raw observations to Q-values [B, A]: the checkpoint."""
    normalisers: list[Normaliser]


def build_models(setup: Setup, network: Network, agent: Agent, settings: NetworkTable) -> Models:
    leaves, actions = setup.spaces.leaves, setup.spaces.actions.count
    inputs = make_inputs(leaves, setup.history)
    encoded, normalisers = encode(inputs, leaves, network, settings)
    features = network.body(encoded)
    if not isinstance(features, keras.KerasTensor):
        raise InputError(
            f"The network gave a {type(features).__name__}. It must apply its layers to the "
            "tensor that it is given and return the result, as in `return Dense(64)(inputs)`."
        )
    features = flat(features)
    outputs = {"features": features, **agent.head(features, network.output)}
    if tuple(outputs["q"].shape[1:]) != (actions,):
        raise InputError(
            f"The network and the agent give Q-values of shape {outputs['q'].shape}, but there "
            f"are {actions} actions. Make their output [batch, {actions}]."
        )
    is_one_array = not leaves[0].path
    q = keras.Model(inputs[leaves[0].name] if is_one_array else inputs, outputs["q"], name="q")
    if any(isinstance(layer, keras.layers.Lambda) for layer in q._flatten_layers()):
        raise InputError(
            "The network has a `Lambda` layer, so Keras would refuse to open its checkpoint. "
            "Apply `keras.ops` to the tensor directly, or write a subclass of `keras.Layer`."
        )
    return Models(keras.Model(inputs, outputs), q, normalisers)
