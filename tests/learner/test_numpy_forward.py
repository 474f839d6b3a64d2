"""Acting in NumPy gives what Keras gives."""

from typing import get_args

import keras
import numpy as np
import pytest
from gymnasium import spaces

from qtool.learner.encoder import encode, make_inputs
from qtool.learner.forward import Untranslatable, translate
from qtool.learner.model import build_models
from qtool.plugin import Setup, Spaces
from qtool.recipe.tables import NetworkTable
from qtool_plugins.agents import Dqn
from qtool_plugins.networks import Board, BoardOptions, Mlp, MlpOptions
from tests.envs import Composed
from tests.learner.test_update import call

ACTIVATIONS = get_args(MlpOptions.model_fields["activation"].annotation)


def in_numpy(model):
    return translate(model, lambda variable: variable.numpy())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_dense_network_on_every_kind_of_leaf(activation):
    index = ACTIVATIONS.index(activation)
    rng, history = np.random.default_rng(index), 1 + index % 2
    options = MlpOptions(
        hidden=[7, 5],
        activation=activation,
        layer_norm=index % 3 > 0,
        dueling=index < 5,
        bias=index != 4,
    )
    found = Spaces.from_gymnasium(Composed.observation_space, Composed.action_space)
    setup = Setup(spaces=found, rng=rng, history=history)
    model = build_models(setup, Mlp(options, setup), Dqn(None, setup), NetworkTable()).q
    model.set_weights([rng.normal(size=weight.shape) * 0.5 for weight in model.weights])
    Composed.observation_space.seed(index)
    frames = found.stack([found.read(Composed.observation_space.sample()) for _ in range(6)])
    if history > 1:
        frames = {name: array.reshape(3, 2, *array.shape[1:]) for name, array in frames.items()}
    q_values = in_numpy(model)(frames)
    assert q_values.dtype == np.float32
    np.testing.assert_allclose(q_values, call(model, frames), rtol=1e-4, atol=1e-4)


def test_the_board_network():
    rng = np.random.default_rng(0)
    found = Spaces.from_gymnasium(spaces.Box(0, 3, (4, 7), np.int64), spaces.Discrete(3))
    setup, core = Setup(spaces=found, rng=rng), NetworkTable(codes={"observation": [0, 1, 2, 3]})
    model = build_models(setup, Board(BoardOptions(), setup), Dqn(None, setup), core).q
    frames = found.stack([found.read(b) for b in rng.choice(4, (9, 4, 7), p=[0.85, *[0.05] * 3])])
    q_values = in_numpy(model)(frames)
    assert q_values.dtype == np.float32
    np.testing.assert_allclose(q_values, call(model, frames["observation"]), rtol=1e-4, atol=1e-4)


class Dense(keras.layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


@pytest.mark.parametrize(
    "unknown",
    [
        lambda x: Dense(3)(x),
        lambda x: keras.layers.Dense(3, "mish")(x),
        lambda x: 1.0 - x,
        lambda x: x * keras.Variable(2.0),
        lambda x: keras.layers.LayerNormalization(scale=False)(x),
        lambda x: (shared := keras.layers.Dense(3))(shared(x)),
    ],
)
def test_what_is_not_understood_is_left_to_keras(unknown):
    inputs = keras.Input((3,))
    with pytest.raises(Untranslatable):
        in_numpy(keras.Model(inputs, unknown(inputs)))


@pytest.mark.parametrize(
    ("space", "observation", "features"),
    [
        (spaces.Discrete(3, start=5), 6, [0, 1, 0]),
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), [2, 1], [0, 1, 0, 0, 0, 1]),
        (spaces.Box(0, 255, (1, 2), np.uint8), [[51, 255]], [0.2, 1]),
        (spaces.Box(0, 1, (2,)), [0, 0.5], [0, 0.5]),
        (spaces.Box(0, 8, ()), 2, [-0.5]),
        (
            spaces.Box(np.float32([0, -2, 0, -3e38]), np.float32([4, 2, np.inf, 3e38])),
            [4, -1, 7, 9],
            [1, -0.5, 7, 9],
        ),
    ],
)
def test_the_encoder_by_worked_examples(space, observation, features):
    found = Spaces.from_gymnasium(space, spaces.Discrete(2))
    inputs = make_inputs(found.leaves, history=1)
    encoded = encode(inputs, found.leaves, None, NetworkTable())[0]
    model = keras.Model(inputs, keras.layers.Activation(None)(encoded))
    frames = found.stack([found.read(observation)])
    np.testing.assert_allclose(call(model, frames)[0], features, atol=1e-6)
    np.testing.assert_allclose(in_numpy(model)(frames)[0], features, atol=1e-6)
