"""Encoder, body and head, joined into Keras models."""

from dataclasses import dataclass

import keras

from qtool.errors import RunError
from qtool.learner.encoder import encode, make_inputs
from qtool.plugin.agent import Agent
from qtool.plugin.base import Setup
from qtool.plugin.network import Network


@dataclass(frozen=True)
class Models:
    """Two views of the same layers."""

    whole: keras.Model
    """Frames by name, to all that the agent's loss needs."""
    q: keras.Model
    """Raw observations to Q-values [B, A]: the checkpoint."""


def build_models(setup: Setup, network: Network, agent: Agent, *, scale_inputs: bool) -> Models:
    leaves, actions = setup.spaces.leaves, setup.spaces.actions.count
    inputs = make_inputs(leaves, setup.history)
    features = network.body(encode(inputs, leaves, scale=scale_inputs))
    outputs = {"features": features, **agent.head(features, network.output)}
    if tuple(outputs["q"].shape[1:]) != (actions,):
        raise RunError(
            f"The network and the agent give Q-values of shape {outputs['q'].shape}, but there "
            f"are {actions} actions. The network's body must give flat features [batch, F]."
        )
    is_one_array = not leaves[0].path
    return Models(
        whole=keras.Model(inputs, outputs),
        q=keras.Model(inputs[leaves[0].name] if is_one_array else inputs, outputs["q"], name="q"),
    )
