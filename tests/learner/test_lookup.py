"""A dense layer on a large one-hot encoding looks up rows, and gives what the product gives."""

import random
import tracemalloc

import keras
import numpy as np
import pytest
from gymnasium import spaces

from qtool.learner import lookup
from qtool.learner.assembly import make_optimizer
from qtool.learner.forward import q_function_of
from qtool.learner.learner import Learner
from qtool.learner.model import build_models
from qtool.learner.update import UpdateRules
from qtool.plugin import Batch, Network, Observations, Setup, Spaces
from qtool.recipe.tables import NetworkTable
from qtool_plugins.agents import Dqn, DqnOptions
from qtool_plugins.networks import Linear, LinearOptions, Mlp, MlpOptions
from tests.learner.test_update import call

LARGE = spaces.Discrete(5000)
MIXED = spaces.Dict(
    a=spaces.Box(-1, 1, (2,)),
    b=spaces.MultiDiscrete([3000, 40], start=[7, -3]),
    c=spaces.Discrete(3),
)
WITH_A_PICTURE = spaces.Dict(a=LARGE, b=spaces.Box(0, 255, (6, 6, 1), np.uint8))


class Own(Network):
    """Uses the one-hot features both in a dense layer and as they are."""

    def body(self, encoded):
        return keras.layers.Concatenate()([keras.layers.Dense(2)(encoded), encoded[:, :3]])


def models_for(space, kind, options, history=1, **settings):
    described = Spaces.from_gymnasium(space, spaces.Discrete(2))
    setup = Setup(spaces=described, rng=np.random.default_rng(0), history=history)
    agent = Dqn(DqnOptions(), setup)
    return build_models(setup, kind(options, setup), agent, NetworkTable(**settings)), agent


def observations(space, shape):
    """Draw observations, of which the first is all zeros, as a frame that was never written is."""
    space.seed(0)
    described = Spaces.from_gymnasium(space, spaces.Discrete(2))
    frames = described.stack([described.read(space.sample()) for _ in range(np.prod(shape))])
    for array in frames.values():
        array[0] = 0
    return Observations(frames={n: a.reshape(*shape, *a.shape[1:]) for n, a in frames.items()})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("space", "kind", "options", "history"),
    [
        (MIXED, Linear, LinearOptions(dueling=True, initializer="glorot_uniform"), 2),
        slow(LARGE, Linear, LinearOptions(bias=False), 1),
        slow(MIXED, Mlp, MlpOptions(hidden=[4], noisy=True), 1),
        slow(WITH_A_PICTURE, Mlp, MlpOptions(hidden=[4], noisy=True), 1),
        slow(LARGE, Own, None, 1),
    ],
)
def test_lookups_learn_and_act_as_the_product_does(monkeypatch, space, kind, options, history):
    stack = (history,) * (history > 1)
    seen, rng = observations(space, (1, 4, *stack)), np.random.default_rng(0)
    numbers = rng.random((1, 4))
    actions = rng.integers(2, size=(1, 4))
    batch = Batch(
        observations=seen, actions=actions, rewards=numbers, discounts=numbers, successors=seen
    )
    asked = observations(space, (4, *stack))
    results = []
    for has_lookups in (True, False):
        if not has_lookups:
            monkeypatch.setattr(lookup, "_MIN_FEATURES", np.inf)
        random.seed(0)  # Keras draws its seeds from it
        models, agent = models_for(space, kind, options, history)
        config = models.q.to_json()
        assert (lookup.with_lookups(models.whole) is not models.whole) == has_lookups
        optimizer, rules = make_optimizer("SGD"), UpdateRules(target_sync_updates=1)
        rng = np.random.default_rng(0)
        learner = Learner(models, agent, optimizer, rules, fused_updates=2, rng=rng)
        errors, saved = [learner.update(batch, 0.5) for _ in range(2)], learner.q_model()
        assert saved.to_json() == config
        q_values = learner.q(asked), learner.exploring_q(asked), q_function_of(saved)(asked)
        results.append([errors, *q_values, *saved.get_weights()])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_a_lookup_keeps_mixed_precision():
    models, _ = models_for(LARGE, Mlp, MlpOptions(hidden=[4]), mixed_precision=True)
    states = observations(LARGE, (4,)).frames["observation"]
    found = call(lookup.with_lookups(models.q), states)
    np.testing.assert_allclose(found, call(models.q, states), atol=1e-3)


def test_a_small_space_keeps_the_product():
    models, _ = models_for(spaces.Discrete(4096), Linear, LinearOptions())
    assert lookup.with_lookups(models.whole) is models.whole


def test_acting_on_a_million_states_makes_no_one_hot_vector():
    space = spaces.Discrete(10**6)
    q = q_function_of(models_for(space, Linear, LinearOptions())[0].q)
    asked = observations(space, (4,))
    tracemalloc.start()
    try:
        assert q(asked).shape == (4, 2)
        assert tracemalloc.get_traced_memory()[1] < 10**5
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="JAX reports a program's memory")
def test_an_update_makes_no_one_hot_batch(monkeypatch):
    space, programs = spaces.Discrete(10**5), []
    models, agent = models_for(space, Linear, LinearOptions())
    rules, rng = UpdateRules(target_sync_updates=100), np.random.default_rng(0)
    learner = Learner(models, agent, make_optimizer("Adam"), rules, fused_updates=2, rng=rng)
    compile_ = learner._driver._compile

    def recording(*arguments, **keywords):
        programs.append(compile_(*arguments, **keywords))
        return programs[-1]

    monkeypatch.setattr(learner._driver, "_compile", recording)
    seen, ones = observations(space, (2, 64)), np.ones((2, 64))
    actions = np.zeros((2, 64), int)
    learner.update(
        Batch(observations=seen, actions=actions, rewards=ones, discounts=ones, successors=seen), 1
    )
    table_bytes = 10**5 * 2 * 4
    assert programs[0].memory_analysis().temp_size_in_bytes < 10 * table_bytes
