"""The compiled update, against Q-learning written out in NumPy."""

import random
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest
from gymnasium import spaces

from qtool.learner.assembly import make_optimizer
from qtool.learner.learner import Learner
from qtool.learner.model import build_models
from qtool.learner.update import UpdateRules
from qtool.plugin import Batch, Loss, Network, Observations, RunError, Setup, Spaces
from qtool.recipe.kinds import OPTIMIZERS
from qtool.recipe.tables import NetworkTable
from qtool_plugins.agents import Dqn, DqnOptions
from qtool_plugins.networks import Linear, LinearOptions, Mlp, MlpOptions
from tests.helpers import advance, make_loop

FEATURES, ACTIONS, SIZE = 4, 3, 8
SPACES = Spaces.from_gymnasium(spaces.Box(-np.inf, np.inf, (FEATURES,)), spaces.Discrete(ACTIONS))
SETUP = Setup(spaces=SPACES, rng=np.random.default_rng(0))


def call(model, inputs):
    """Call a model as it is at present. JAX compiles that once, instead of once for every op."""
    if keras.backend.backend() != "jax":
        return keras.tree.map_structure(keras.ops.convert_to_numpy, model(inputs))
    import jax

    return jax.jit(lambda inputs: model(inputs))(inputs)


def seeded(seed=0):
    return replace(SETUP, rng=np.random.default_rng(seed))


def make_learner(
    *,
    network=None,
    agent=None,
    sync=3,
    fused=4,
    clip_norm=None,
    rules=None,
    kind="SGD",
    optimizer=None,
    **options,
):
    network = network or Linear(LinearOptions(bias=False, initializer="glorot_uniform"), seeded())
    agent = agent or Dqn(DqnOptions(**options), SETUP)
    models = build_models(SETUP, network, agent, NetworkTable())
    optimizer = optimizer or make_optimizer(kind, learning_rate=1.0, global_clipnorm=clip_norm)
    return Learner(
        models,
        agent,
        optimizer,
        UpdateRules(target_sync_updates=sync, **rules or {}),
        fused_updates=fused,
        rng=np.random.default_rng(0),
    )


def random_batch(rng, updates):
    shape = (updates, SIZE)

    def observations():
        masks = rng.random((*shape, ACTIONS)) < 0.6
        masks[..., 2] |= ~masks.any(axis=-1)
        frames = {"observation": np.float32(rng.normal(size=(*shape, FEATURES)))}
        return Observations(frames=frames, masks=masks)

    return Batch(
        observations=observations(),
        actions=rng.integers(ACTIONS, size=shape),
        weights=rng.choice([0, 0.5, 1], shape),
        rewards=rng.normal(size=shape),
        discounts=rng.choice([0, 0.81, 0.9], shape),
        successors=observations(),
    )


def slow_update(kernel, target, batch, k, *, double, loss):
    """The errors and the gradient of one batch, a sample at a time."""
    errors, gradient = [], np.zeros_like(kernel)
    for i in range(SIZE):
        x, after = (o.frames["observation"][k, i] for o in (batch.observations, batch.successors))
        legal = np.flatnonzero(batch.successors.masks[k, i])
        best = max(legal, key=lambda a: after @ (kernel if double else target)[:, a])
        wanted = batch.rewards[k, i] + batch.discounts[k, i] * (after @ target[:, best])
        errors.append(wanted - x @ kernel[:, batch.actions[k, i]])
        slope = 2 * errors[-1] if loss == "mse" else np.clip(errors[-1], -1, 1)
        gradient[:, batch.actions[k, i]] -= batch.weights[k, i] * slope * x / SIZE
    return errors, gradient


@pytest.mark.parametrize(
    ("double", "loss", "sync", "fused", "clip_norm", "rules"),
    [
        (False, "mse", 3, 4, None, {}),
        (True, "huber", 1, 4, None, {"target_tau": 0.1, "clip_value": 0.1}),
        (True, "mse", 5, 1, 0.5, {}),
        (False, "mse", 3, 4, 0.5, {"target_tau": 0.6, "clip_value": 0.4}),
        (False, "huber", 0, 4, None, {}),
    ],
)
def test_fused_updates_match_the_definition(double, loss, sync, fused, clip_norm, rules):
    learner = make_learner(
        double=double, loss=loss, sync=sync, fused=fused, clip_norm=clip_norm, rules=rules
    )
    rng, done = np.random.default_rng(1), 0
    kernel = target = learner.q_model().get_weights()[0]
    for updates in np.minimum([4, 1, 3, 4, 2, 4], fused):
        batch, rate = random_batch(rng, updates), rng.uniform(0.05, 0.2)
        errors = learner.update(batch, rate)
        assert errors.shape == (updates, SIZE)
        for k in range(updates):
            expected, gradient = slow_update(kernel, target, batch, k, double=double, loss=loss)
            np.testing.assert_allclose(errors[k], expected, atol=1e-4)
            if limit := rules.get("clip_value"):
                gradient = gradient.clip(-limit, limit)
            if clip_norm:
                gradient *= min(1, clip_norm / np.linalg.norm(gradient))
            kernel, done = kernel - rate * gradient, done + 1
            if not sync or done % sync == 0:
                target = target + rules.get("target_tau", 1) * (kernel - target)
        identity = Observations(frames={"observation": np.eye(FEATURES, dtype=np.float32)})
        np.testing.assert_allclose(learner.q(identity), kernel, atol=1e-4)
    np.testing.assert_allclose(learner.q_model().get_weights()[0], kernel, atol=1e-4)


def single_updates(batch):
    for k in range(len(batch.actions)):
        arrays = {n: getattr(batch, n)[[k]] for n in ("actions", "weights", "rewards", "discounts")}
        observations, successors = batch.observations.take([k]), batch.successors.take([k])
        yield Batch(observations=observations, successors=successors, **arrays)


@pytest.mark.parametrize("sync", [pytest.param(4, marks=pytest.mark.slow), 7])
def test_precomputed_targets_are_those_of_single_updates(sync):
    def errors(fused):
        wide = Mlp(MlpOptions(hidden=[200, 200]), seeded())
        learner = make_learner(network=wide, sync=sync, fused=fused, double=True)
        assert learner._may_precompute_targets == (fused > 1)
        rng, found = np.random.default_rng(0), []
        for updates in (4, 3, 4, 4, 2):
            whole = random_batch(rng, updates)
            batches = [whole] if fused > 1 else single_updates(whole)
            found += [learner.update(batch, 0.05) for batch in batches]
        return np.concatenate(found)

    np.testing.assert_allclose(errors(4), errors(1), atol=1e-3)


def test_advantage_learning_and_a_cap_on_values_match_their_definitions():
    learner = make_learner(advantage=0.25, max_value=0.3, sync=100, fused=1)
    batch, kernel = random_batch(np.random.default_rng(2), 1), learner.q_model().get_weights()[0]
    now, then = (
        np.where(o.masks[0], o.frames["observation"][0] @ kernel, -np.inf).max(axis=1)
        for o in (batch.observations, batch.successors)
    )
    chosen = (batch.observations.frames["observation"][0] @ kernel)[range(SIZE), batch.actions[0]]
    assert then.min() < 0.3 < then.max()
    wanted = batch.rewards[0] + batch.discounts[0] * np.minimum(then, 0.3) - 0.25 * (now - chosen)
    np.testing.assert_allclose(learner.update(batch, 0.1)[0], wanted - chosen, atol=1e-5)


@pytest.mark.parametrize("activation", ["linear", "hard_silu"])  # in NumPy, and compiled
def test_the_average_of_the_weights_acts_and_is_saved_but_is_not_learned_from(activation):
    class Wrapped(Network):
        def body(self, inputs):
            return keras.layers.Activation(activation)(inputs)

    def learner_with(rules):
        random.seed(0)  # Keras's initializers take their seeds from it
        return make_learner(network=Wrapped(None, SETUP), fused=1, rules=rules)

    plain, averaging = learner_with({}), learner_with({"average_tau": 0.2})
    rng, average = np.random.default_rng(0), plain.q_model().get_weights()
    for _ in range(4):
        batch = random_batch(rng, 1)
        np.testing.assert_allclose(averaging.update(batch, 0.3), plain.update(batch, 0.3), 1e-5)
        pairs = zip(average, plain.q_model().get_weights(), strict=True)
        average = [mean + 0.2 * (weights - mean) for mean, weights in pairs]
        inputs = np.float32(rng.normal(size=(2, FEATURES)))
        expected = np.asarray(keras.activations.get(activation)(inputs)) @ average[0] + average[1]
        acted = averaging.q(Observations(frames={"observation": inputs}))
        np.testing.assert_allclose(acted, expected, atol=1e-5)
        np.testing.assert_allclose(call(averaging.q_model(), inputs), expected, atol=1e-5)


def test_finished_targets_and_the_metrics_of_the_used_rows():
    learner = make_learner(network=Linear(LinearOptions(), SETUP), fused=1, loss="huber")
    batch = random_batch(np.random.default_rng(0), 1)
    targets = np.float32([[0.5, -3, 9, 9, 9, 9, 9, 9]])
    weights = np.float32([[1, 1, 0, 0, 0, 0, 0, 0]])
    finished = Batch(
        observations=batch.observations, actions=batch.actions, targets=targets, weights=weights
    )
    np.testing.assert_array_equal(learner.update(finished, 0.1), targets)
    assert learner.metric_totals == {"loss": (0.125 + 2.5) / SIZE, "mean_q": 0}


def test_the_target_is_synced_at_501_and_1002_in_groups_of_10():
    learner = make_learner(
        network=Linear(LinearOptions(bias=False), SETUP), sync=501, fused=10, loss="mse"
    )
    ones = Observations(frames={"observation": np.ones((10, 1, FEATURES), np.float32)})
    column = np.ones((10, 1))
    batch = Batch(
        observations=ones,
        actions=np.zeros((10, 1), int),
        rewards=column,
        discounts=column,
        successors=ones,
    )
    # At this rate one update takes Q all the way to 1 + Q_target, so only a sync brings an error.
    errors = np.concatenate([learner.update(batch, 1 / (2 * FEATURES)) for _ in range(110)])
    assert np.flatnonzero(errors > 0.5).tolist() == [0, 501, 1002]


class Stateful(Network):
    def body(self, encoded):
        normalised = keras.layers.BatchNormalization(momentum=0.5)(encoded)
        return keras.layers.Dropout(0.5)(normalised)


class Comparing(Dqn):
    def loss(self, batch, online, target):
        plain = online(batch.observations)["q"]
        gap = keras.ops.max(keras.ops.abs(plain - target(batch.observations)["q"]), axis=1)
        dropped = online(batch.observations, training=True)["features"][:, 0]
        return Loss(losses=keras.ops.sum(plain, 1), errors=keras.ops.where(dropped == 0, -1, gap))


def test_the_target_gets_moving_statistics_and_dropout_is_fresh_but_never_acts():
    learner = make_learner(network=Stateful(None, SETUP), agent=Comparing(None, SETUP), sync=2)
    batch = random_batch(np.random.default_rng(0), 4)
    errors = learner.update(batch, 0.0)
    gaps = errors.max(axis=1)
    assert gaps[0] == gaps[2] == 0, "just synced"
    assert min(gaps[1], gaps[3]) > 0.01, "the statistics have moved since"
    assert len({tuple(row) for row in errors == -1}) > 2, "another dropout mask in each update"
    seen = batch.observations.take(np.array(0))
    np.testing.assert_array_equal(learner.q(seen), learner.q(seen))
    expected = call(learner.q_model(), seen.frames["observation"][:5])
    np.testing.assert_allclose(learner.q(seen.take(np.arange(5))), expected, atol=1e-5)


class Auxiliary(Dqn):
    def head(self, features, output):
        self.predictor = keras.layers.Dense(1, kernel_initializer="zeros")
        self.predictor.build(features.shape)
        return super().head(features, output)

    def extra_layers(self):
        return [self.predictor]

    def loss(self, batch, online, target):
        errors = 3 - self.predictor(online(batch.observations)["features"])[:, 0]
        return Loss(losses=errors**2, errors=errors)


def test_an_agents_own_layers_learn_but_stay_out_of_the_q_model():
    learner, rng = make_learner(agent=Auxiliary(None, SETUP)), np.random.default_rng(0)
    errors = [learner.update(random_batch(rng, 4), 0.2) for _ in range(20)]
    assert np.abs(errors[-1]).max() < 0.01
    assert len(learner.q_model().weights) == 1


class Uneven(Network):
    """Small weights, a matrix too large to be packed, a constrained one, and one that is set."""

    def body(self, encoded):
        dense = partial(keras.layers.Dense, kernel_initializer=self.draw)
        first = keras.layers.SpectralNormalization(dense(140, "tanh"))
        wide = dense(140, "tanh")(first(encoded))
        return dense(5, kernel_constraint=keras.constraints.MaxNorm(0.5))(wide)

    def draw(self, shape, dtype):
        """Draw in NumPy, as JAX would compile its generator for every shape."""
        return self.setup.rng.normal(0, 0.1, shape).astype(dtype)


class Convolutional(Network):
    def body(self, encoded):
        signal = keras.layers.Reshape((FEATURES, 1))(encoded)
        return keras.layers.Flatten()(keras.layers.Conv1D(2, 2, kernel_initializer="ones")(signal))


def test_convolutions_are_never_put_in_a_compiled_loop():
    assert make_learner(network=Convolutional(None, SETUP), fused=8).fused_updates == 1


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved():
    learner, batch = make_learner(loss="mse"), random_batch(np.random.default_rng(0), 4)
    with pytest.raises(RunError, match="diverged"):
        learner.update(batch, 1e30)
    with pytest.raises(RunError, match="no longer finite"):
        learner.q_model()


@pytest.mark.parametrize(
    "name",
    [
        name if name == "RMSprop" else pytest.param(name, marks=pytest.mark.slow)
        for name in OPTIMIZERS
    ],
)
def test_any_optimizer_moves_q_towards_its_target(name):
    loop = make_loop({"optimizer": {"kind": name, "learning_rate": 0.01}, "network.hidden": [8]})
    seen = loop.environment.observe(np.arange(1)).observations
    before = loop.learner.q(seen).mean()
    advance(loop, 400)
    assert loop.learner.q(seen).mean() > before
