"""The recurrent layer against Keras's, and the update's unroll against stepping one by one."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

from qtool.experience.recurrence import MemoryInputs
from qtool.learner.forward import translate
from qtool.learner.recurrent import add_memory
from qtool.plugin import Spaces
from qtool.recipe.tables import NetworkTable
from tests.envs import Scripted
from tests.helpers import OWN_PARTS, advance, make_loop

SLOW = pytest.mark.slow


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_the_cell_computes_what_keras_does(kind):
    rng, size = np.random.default_rng(0), 4 if kind == "gru" else 8
    memory = MemoryInputs.of(Spaces.from_gymnasium(*[spaces.Discrete(2)] * 2), size, ())
    inputs = {"x": keras.Input((3,), name="x"), "hidden_state": keras.Input((size,), name="h")}
    settings = NetworkTable(memory=kind, memory_units=4)
    cell = add_memory(inputs["x"], inputs, memory, settings, sequence_steps=8, rng=rng)
    ours = keras.Model(list(inputs.values()), cell.next_state)
    kernel, recurrent = (
        w for rows in (3, 4) for w in ours.get_weights() if w.shape[:-1] == (rows,)
    )
    (bias,) = (w for w in ours.get_weights() if w.ndim == 1)
    theirs = (keras.layers.GRUCell if kind == "gru" else keras.layers.LSTMCell)(4)
    theirs.build((None, 3))
    theirs.set_weights([kernel, recurrent, np.stack([bias, 0 * bias]) if kind == "gru" else bias])
    x, state = (rng.normal(size=(5, width)).astype("float32") for width in (3, size))
    states = list(map(keras.ops.convert_to_tensor, np.split(state, size // 4, axis=1)))
    expected = np.hstack(
        [*map(keras.ops.convert_to_numpy, theirs(keras.ops.convert_to_tensor(x), states)[1])]
    )
    in_numpy = translate(ours, lambda weight: weight.numpy())
    assert in_numpy({"x": x, "h": state}) == pytest.approx(expected, abs=1e-5)


class Ragged(Scripted):
    """Random observations, rewards and masks, in episodes that end in either way at any step."""

    observation_space = spaces.Box(-1, 1, (5, 5))
    action_space = spaces.MultiDiscrete([2, 3])

    def observe(self):
        return self.np_random.uniform(-1, 1, (5, 5)).astype("float32")

    def info(self):
        return {"action_mask": ([1, 1], np.eye(3, dtype=int)[self.np_random.integers(3)] ^ 1)}

    def outcome(self, action):
        return self.np_random.normal(), *(self.np_random.random(2) < 0.12)


@pytest.mark.parametrize(
    "changes",
    [
        {"replay": {"burn_in_steps": 3, "n_step": 3}, "agent.double": True, "env.factored": True},
        pytest.param({"network.memory": "lstm", "env.history": 2}, marks=SLOW),
        pytest.param({"network.convolve": True, "replay.burn_in_steps": 2}, marks=SLOW),
        pytest.param({"network.kind": f"{OWN_PARTS}:with_its_own_layer"}, marks=SLOW),
        pytest.param({"network.kind": "linear", "train.target_sync_updates": 0}, marks=SLOW),
    ],
    ids=str,
)
def test_an_unroll_equals_stepping_one_by_one(changes):
    """The stored hidden states are those of stepping, as the weights have not changed since."""
    base = {"env": {"id": f"{__file__}:Ragged", "count": 3}, "replay.capacity": 90}
    base |= {"network": {"memory": "gru", "memory_units": 8, "convolve": False}}
    base |= {"network.memory_inputs": ["action", "reward"], "replay.sequence_steps": 7}
    loop = make_loop(base | {"train": {"warmup_steps": 300, "batch_size": 24}} | changes)
    advance(loop, 200)
    replay, q, actions = loop.trainer.replay, loop.learner.q, loop.setup.spaces.actions
    ring, n_step = replay.ring, replay.options.n_step
    slots, batch = next(replay.batches([1], q, loop.progress))
    errors = loop.learner.update(batch, learning_rate=0)[0]
    assert batch.first[0, :, -6:].any()
    assert (batch.weights == 0).any()
    for time, column in enumerate(slots[0].T):
        steps = ring.transitions(column, gamma=0.9, n_step=min(n_step, 7 - time))
        following = actions.best_value(q(steps.successors), steps.successors.masks)
        expected = steps.rewards + steps.discounts * following
        expected -= actions.value(q(steps.observations), steps.actions)
        assert errors[:, time] == pytest.approx(
            np.where(ring.is_step[column], expected, 0), abs=1e-4
        )


class Flash(Scripted):
    """Observation t at step t, in episodes of 4 steps of which only the last pays."""

    observation_space = spaces.Discrete(5)

    def observe(self):
        return self.t

    def outcome(self, action):
        return float(self.t == 4), self.t == 4, False


@pytest.mark.parametrize(
    ("frames", "burn_in", "reached"),
    [
        ([0, 1, 2, 3], 2, [2, 3]),
        pytest.param([0, 1, 2, 3], 0, [0, 1, 2, 3], marks=SLOW),
        pytest.param([2, 3, 0, 1], 0, [0, 1], marks=SLOW),
    ],
)
def test_the_last_steps_gradient_stops_at_the_burn_in_and_at_a_reset(frames, burn_in, reached):
    network = {"memory": "gru", "memory_units": 8, "hidden": [4], "activation": "tanh"}
    loop = make_loop({"env.id": f"{__file__}:Flash", "network": network, "optimizer.kind": "sgd"})
    advance(loop, 20)
    ring, learner = loop.trainer.replay.ring, loop.learner
    start = np.array([[4 + frames[burn_in]]])
    _, batch = ring.sequences(start, length=4 - burn_in, burn_in=burn_in, gamma=0.9)
    assert batch.observations.frames["observation"][0, 0, :-1].tolist() == frames
    batch.weights[..., :-1] = 0
    before = learner.q_model().get_weights()[0]  # it has a row for each observation
    learner.update(batch, learning_rate=0.1)
    has_changed = (learner.q_model().get_weights()[0] != before).any(axis=1)
    assert np.flatnonzero(has_changed).tolist() == reached
