"""Noisy layers and IQN's levels: random while learning and exploring, and nowhere else."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from scipy import stats

from qtool.learner.forward import translate
from qtool.learner.model import build_models, with_noise
from qtool.plugin import Loss, Observations
from qtool.recipe.tables import NetworkTable
from qtool_plugins.agents import C51, Dqn, Iqn, Quantile
from qtool_plugins.networks import Linear, Mlp
from tests.helpers import advance, make_loop
from tests.learner.test_update import SETUP, call, make_learner, random_batch

RNG = np.random.default_rng(0)
FRAMES = {"observation": np.float32(RNG.normal(size=(5, 4)))}


def models_of(network, agent, **options):
    network = network(network.Options(**options), SETUP)
    return build_models(SETUP, network, agent(agent.Options(), SETUP), NetworkTable())


def noisy(models, frames=FRAMES):
    return with_noise(frames, models.noise, lambda n: RNG.standard_normal(n, np.float32), np)


def test_a_noisy_layer_is_a_dense_one_with_factorised_noise_on_its_weights():
    models = models_of(Linear, Dqn, noisy=True)
    weights = {
        layer.kernel_initializer.__class__.__name__: layer
        for layer in models.acting.layers
        if layer.weights
    }
    means, sigmas = weights["Zeros"], weights["Constant"]
    assert {float(x) for w in sigmas.get_weights() for x in w.ravel()} == {0.5 / 4**0.5}
    models.q.set_weights([RNG.normal(size=weight.shape) for weight in models.q.weights])
    inputs = noisy(models)
    before, after = (np.sign(e) * np.abs(e) ** 0.5 for (e,) in list(inputs.values())[1:])
    (kernel, bias), (kernel_sigma, bias_sigma) = means.get_weights(), sigmas.get_weights()
    expected = FRAMES["observation"] @ (kernel + kernel_sigma * np.outer(before, after))
    np.testing.assert_allclose(
        call(models.acting, inputs), expected + bias + bias_sigma * after, atol=1e-5
    )
    np.testing.assert_allclose(
        call(models.q, FRAMES["observation"]), FRAMES["observation"] @ kernel + bias, atol=1e-5
    )


def test_iqns_levels_are_uniform_and_without_noise_the_middles():
    models, frames = models_of(Linear, Iqn), {"observation": np.zeros((200, 4), np.float32)}
    levels = np.array(call(models.whole, noisy(models, frames))["levels"])
    assert stats.kstest(levels.ravel(), "uniform").statistic < 0.004
    assert levels.std(axis=0) == pytest.approx(np.full(32, 12**-0.5 / 32), rel=0.2)
    silent = with_noise(frames, models.noise, lambda n: np.zeros(n, np.float32), np)
    np.testing.assert_allclose(call(models.whole, silent)["levels"][0], np.arange(0.5, 32) / 32)


@pytest.mark.parametrize("agent", [Dqn, C51, Quantile, Iqn])
def test_every_head_acts_in_numpy_as_in_keras(agent):
    models = models_of(Mlp, agent, noisy=True, dueling=True, layer_norm=True, hidden=[7])
    models.q.set_weights([RNG.normal(size=weight.shape) * 0.5 for weight in models.q.weights])
    models.q.save("q.keras")
    loaded, inputs = keras.saving.load_model("q.keras"), noisy(models)
    for model, given, expected in [
        (models.acting, inputs, call(models.acting, inputs)),
        (loaded, FRAMES, call(models.q, FRAMES["observation"])),
    ]:
        q_values = translate(model, lambda variable: variable.numpy())(given)
        assert q_values.dtype == np.float32
        np.testing.assert_allclose(q_values, expected, atol=2e-4)


def test_every_call_in_every_update_has_its_own_noise():
    class Listener(Dqn):
        def loss(self, batch, online, target):
            calls = (online, target, target, online)
            first, *others = (call(batch.observations)["q"][:, 0] for call in calls)
            errors = keras.ops.stack([first[0], *(q[0] for q in others), *[0.0] * 4])
            return Loss(losses=0 * first, errors=errors)

    network = Linear(Linear.Options(noisy=True), SETUP)
    learner = make_learner(network=network, agent=Listener(None, SETUP))
    batch = random_batch(RNG, 4)
    batch = replace(batch, observations=batch.observations.take([0] * 4))
    heard = np.array([learner.update(batch, 0.1)[:, :4] for _ in range(2)])
    assert len(set(heard.ravel().tolist())) == heard.size


@pytest.mark.parametrize("mixed_precision", [False, True], ids=["in NumPy", "compiled"])
def test_exploring_is_noisy_and_evaluation_is_not(mixed_precision):
    network = {"noisy": True, "hidden": [8], "mixed_precision": mixed_precision}
    loop = make_loop(
        {
            "network": network,
            "exploration.kind": "greedy",
            "env.count": 3,
            "train.every_steps": 10**6,
        }
    )
    seen, learner = Observations(frames=FRAMES), loop.learner
    np.testing.assert_array_equal(learner.q(seen), learner.q(seen))
    assert (learner.exploring_q(seen) != learner.exploring_q(seen)).all()
    before = learner.rng.bit_generator.state
    advance(loop, 60)
    assert learner.rng.bit_generator.state != before
