"""Agents with memory, through the whole loop. γ is 0.9."""

import json
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qtool
from qtool.plugin import InputError, Observations, RunError
from tests.envs import Scripted
from tests.helpers import OWN_PARTS, QUICK, advance, make_loop, outcome, python, sets

SLOW = pytest.mark.slow
PRIZES = (1.0, 0.4)
SMALL = {
    "network.memory": "gru",
    "network.memory_units": 16,
    "replay.sequence_steps": 8,
    "train.batch_size": 8,
}
BOTH = {"network.memory_inputs": ["action", "reward"]}


class Corridor(Scripted):
    """A cue, then steps that look alike, then a choice. A time limit cuts off half the episodes.

    The right choice pays the cue's prize. The mask forbids a third action, which would pay more.
    """

    observation_space = spaces.Discrete(4)

    def __init__(self, length=2, has_a_limit=True, parts=()):
        self.length, self.has_a_limit = length, has_a_limit
        self.action_space = spaces.MultiDiscrete([3, *parts]) if parts else spaces.Discrete(3)

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return self.cue if self.t == 0 else 2 if self.t <= self.length else 3

    def info(self):
        mask = [1, 1, self.t != self.length + 1]
        return {"action_mask": (mask, [1, 1]) if self.action_space.shape else mask}

    def outcome(self, action):
        choice = np.ravel(action)[0]
        if self.t == self.length + 2:
            return 5 if choice == 2 else PRIZES[self.cue] * (choice == self.cue), True, False
        return 0, False, self.has_a_limit and self.t == 2 and self.np_random.random() < 0.5


def train(changes, out=None):
    base = {"env.id": f"{__file__}:Corridor", "env.count": 4, "eval.every_steps": 0}
    return qtool.train(QUICK, out=out, overrides=base | SMALL | changes, quiet=True)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(
            {"replay": {"kind": "prioritized", "burn_in_steps": 2}, "agent.double": True},
            marks=pytest.mark.every_backend,
        ),
        {"replay": {"kind": "rollout", "trace_lambda": 0}, "train.every_steps": 32},
        *(
            pytest.param(changes, marks=SLOW)
            for changes in [
                {},
                {"network.memory": "lstm", "network.dueling": True},
                {"network": {"normalize_values": True, "noisy": True, "initial_noise": 0.1}},
                {"env": {"kwargs": {"parts": [2]}, "factored": True}},
                {"env.workers": 2, "train.overlap": True} | BOTH,
                {"agent": {"kind": "c51", "v_min": 0, "v_max": 1, "atoms": 21}},
                {"agent": {"kind": "quantile", "quantiles": 4}},
                {"agent": {"kind": "iqn", "quantiles": 4, "cosines": 4}},
            ]
        ),
    ],
    ids=str,
)
def test_the_values_of_a_corridor_with_a_cue(changes):
    learning = {"exploration": {"kind": "constant", "epsilon": 1}, "replay.capacity": 1000}
    learning |= {"optimizer.learning_rate": {"start": 5e-3, "end": 0}}
    learning |= {"train.steps": 4000, "train.target_sync_updates": 20}
    if changes.get("replay", {}).get("kind") == "rollout":
        learning |= {"train.steps": 8000, "train.target_sync_updates": 0}
    agent = qtool.load(train(learning | changes).run_dir / "last.keras")
    is_factored = "env" in changes
    for cue, prize in enumerate(PRIZES):
        agent.reset()
        for time, seen in enumerate([cue, 2, 2, 3]):
            values = agent.q_values(seen, reward=0)
            values = (values[:3] + values[3:].max()) / 2 if is_factored else values
            expected = prize * (
                np.arange(2) == cue if seen == 3 else 0.9 ** (3 - time) * np.ones(2)
            )
            assert values[:2] == pytest.approx(expected, abs=0.04)
            agent.act(seen, ([1, 1, 0], [1, 1]) if is_factored else [1, 1, 0], reward=0)


def test_stored_states_are_those_of_each_episode_alone():
    """In the warm-up, with environments that skip steps as they do in real time."""
    base = {"env": {"id": "CartPole-v1", "count": 3, "max_episode_steps": 14}}
    loop = make_loop(base | SMALL | BOTH)
    ring, rng, model = loop.trainer.replay.ring, np.random.default_rng(0), loop.learner.q_model()
    for _ in range(50):
        ring.add(loop.rollout.step(np.sort(rng.permutation(3)[:2]))[0])
    firsts = np.flatnonzero(ring.is_step & (ring.depth == 0))
    assert len(firsts) > 6
    inputs = {"hidden_state": np.zeros((len(firsts), 16), "float32")}
    inputs |= {"previous_action": np.full(len(firsts), -1), "previous_reward": 0.0 * firsts}
    slots, goes_on = firsts, np.ones(len(firsts), bool)
    while goes_on.any():
        stored = ring.observations(slots)
        for name, values in inputs.items():
            assert stored.memory[name][goes_on] == pytest.approx(values[goes_on], abs=1e-5)
        state = np.array(model.predict_on_batch(stored.frames | inputs)["next_hidden_state"])
        inputs = {"hidden_state": state, "previous_action": ring.actions[slots]}
        inputs["previous_reward"] = ring.rewards[slots]
        goes_on &= ring.is_step[slots] & ~ring.terminal[slots]
        slots = ring.shift(slots, 1)


def test_a_step_that_explores_advances_the_hidden_state():
    loop = make_loop(SMALL | {"exploration": {"kind": "constant", "epsilon": 1}})
    advance(loop, 52)  # past the warm-up, and before the first update
    ring = loop.trainer.replay.ring
    slots = np.flatnonzero(ring.is_step & ~ring.terminal)
    expected = loop.learner.q.step(ring.observations(slots))[1]
    following = ring.observations(ring.shift(slots, 1)).memory["hidden_state"]
    assert (slots.max(), following) == (51, pytest.approx(expected, abs=1e-6))
    with pytest.raises(RunError, match="without one"):
        loop.learner.q(Observations(frames=ring.observations(slots).frames))


def test_one_epoch_learns_each_step_of_a_rollout_once_despite_time_limits():
    changes = {"env": {"id": "CartPole-v1", "count": 4, "max_episode_steps": 3}}
    changes |= {"replay.kind": "rollout", "train": {"warmup_steps": 0, "every_steps": 64}}
    loop = make_loop(SMALL | changes | {"train.updates": 1})
    replay = loop.trainer.replay
    for _ in range(16):
        replay.add(loop.rollout.step()[0])
    ((slots, batch),) = replay.batches([1], loop.learner.q, loop.progress)
    assert sorted(slots.ravel()) == np.flatnonzero(replay.ring.is_step).tolist()
    values = loop.learner.q(replay.ring.observations(slots.ravel()))
    chosen = loop.setup.spaces.actions.value(values, batch.actions.ravel())
    errors = loop.learner.update(batch, learning_rate=0)
    assert errors.ravel() == pytest.approx(batch.targets.ravel() - chosen, abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"replay": {"kind": "prioritized", "beta": 0.5}, "network.noisy": True},
        *(
            pytest.param(changes, marks=SLOW)
            for changes in [
                {"replay.burn_in_steps": 3, "network.memory": "lstm", "env.history": 2},
                {"replay.kind": "rollout", "train.every_steps": 48},
                {"env.workers": 2, "train.average_tau": 0.1},
                {"exploration.kind": "novelty", "agent": {"kind": "iqn", "quantiles": 4}},
                {"network.kind": f"{OWN_PARTS}:with_dropout_and_batch_norm"},
                {"env.id": "MinAtar/Breakout-v1", "train.random_shift": 1},
            ]
        ),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(changes):
    base = {"env.id": "CartPole-v1", "exploration.decay_steps": 100, "eval.every_steps": 100}
    base |= {"train.report_every_steps": 100, "replay.capacity": 150} | BOTH | changes
    train(base, "whole")
    train(base | {"train.steps": 200}, "broken")
    qtool.resume("broken", overrides={"train.steps": 400}, quiet=True)
    assert outcome("broken") == outcome("whole")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An agent for CartPole that takes the previous action and reward, with noise in training."""
    changes = {"env.id": "CartPole-v1", "network.noisy": True, "network.memory": "lstm"}
    return train(changes | BOTH, tmp_path_factory.mktemp("memory") / "run").run_dir / "last.keras"


def play(agent, seed):
    """Return the observations, actions and Q-values of an episode."""
    env, rows = gymnasium.make("CartPole-v1"), []
    (seen, _), reward, is_over = env.reset(seed=seed), None, False
    agent.reset()
    while not is_over:
        values, action = agent.q_values(seen, reward=reward), agent.act(seen, reward=reward)
        rows.append((seen, action, values))
        seen, reward, is_over, *_ = env.step(action)
    return list(map(np.array, zip(*rows, strict=True)))


def test_the_checkpoint_takes_and_returns_the_state_without_qtool(trained):
    seen, actions, values = play(qtool.load(trained), 0)
    np.savez("episode.npz", seen=seen, actions=actions)
    result = python(
        "-c",
        "import sys; sys.modules['qtool'] = sys.modules['qtool_plugins'] = None\n"
        "import json, keras, numpy as np\n"
        "model, episode = keras.saving.load_model(sys.argv[1]), np.load('episode.npz')\n"
        "state, action, reward, values = np.zeros((1, 32)), [-1], [0.0], []\n"
        "for seen, taken in zip(episode['seen'], episode['actions']):\n"
        "    inputs = dict(observation=seen[None], hidden_state=state)\n"
        "    inputs |= dict(previous_action=np.array(action), previous_reward=np.array(reward))\n"
        "    outputs = model.predict_on_batch(inputs)\n"
        "    state, action, reward = outputs['next_hidden_state'], [taken], [1.0]\n"
        "    values += outputs['q_values'].tolist()\n"
        "print(json.dumps(values))",
        trained,
    )
    assert np.array(json.loads(result.stdout)) == pytest.approx(values, abs=1e-4), result.stderr


def test_a_checkpoint_is_evaluated_in_a_new_process():
    """There, Keras numbers new layers from 0 again, as it did those of the checkpoint."""
    settings = sets("network.memory=gru", "train.steps=8", "train.warmup_steps=8")
    for words in (["train", QUICK, "--out", "run", *settings], ["eval", "run", "--episodes", 1]):
        assert (result := python("-m", "qtool", *words)).returncode == 0, result.stderr


def test_a_loaded_agent_keeps_each_row_apart_until_it_is_reset(trained):
    agent = qtool.load(trained)
    (one, _, of_one), (other, _, of_other) = play(agent, 0), play(agent, 1)
    assert agent.q_values(one[0], reward=1) != pytest.approx(of_one[0], abs=1e-3)
    with pytest.raises(InputError, match="The memory holds 1 episodes"):
        agent.act(one[:2], reward=[1, 1])
    agent.reset()
    for time in range(6):  # the second row begins its episode anew at time 3
        seen = np.array([one[time], other[time % 3]])
        if time == 3:
            agent.reset([False, True])
        expected = np.array([of_one[time], of_other[time % 3]])
        assert agent.q_values(seen, reward=[1, 1]) == pytest.approx(expected, abs=1e-5)
        agent.act(seen, reward=np.ones(2))
    for reward in (None, 1, [1, np.nan], ["1", "1"], [1, [2, 3]]):
        with pytest.raises(InputError, match="Pass `reward=`, a finite number for each of the 2"):
            agent.act(seen, reward=reward)


def test_an_evaluation_remembers_in_parallel_environments(cli):
    changes = {"env.kwargs": {"length": 4, "has_a_limit": False}, "train.steps": 2000}
    run = train(changes | {"optimizer.learning_rate": 5e-3, "eval.every_steps": 2000})
    scored = json.loads(cli("eval", run.run_dir, "--trust", "--json", "--episodes", 30).stdout)
    assert set(scored["returns"]) == set(PRIZES)
    assert run.final_return >= min(PRIZES)


def test_in_real_time_the_hidden_state_advances_while_learning_is_in_the_background(install):
    install(
        "stranger",
        """
        from qtool.plugin import hookimpl
        from qtool_plugins.environments.gymnasium import Gymnasium

        class ByTheClock(Gymnasium):
            is_real_time = True

        @hookimpl
        def qtool_environments():
            return {"clock": ByTheClock}
        """,
    )
    loop = make_loop(SMALL | BOTH | {"env": {"kind": "clock", "id": "CartPole-v1", "count": 3}})
    with loop.running():
        advance(loop, 300)
    ring = loop.trainer.replay.ring
    slots = np.flatnonzero(ring.is_step & ~ring.terminal)
    now, following = (ring.observations(own).memory for own in (slots, ring.shift(slots, 1)))
    assert loop.progress.updates
    assert (now["hidden_state"].any(axis=1) == (ring.depth[slots] > 0)).all()
    assert (following["hidden_state"] != now["hidden_state"]).any(axis=1).all()
    assert (following["previous_action"] == ring.actions[slots]).all()


def test_acting_stays_in_numpy_and_updates_stay_fused(monkeypatch):
    loop = make_loop(SMALL | BOTH | {"network.layer_norm": True})
    monkeypatch.setattr(loop.learner._driver, "_compile", None)
    advance(loop, 10)
    assert loop.learner.fused_updates == 8


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["replay.kind=lambda_cache"], '"prioritized" or "rollout" or "uniform", or set network'),
        (["agent.kind=old.py:Old"], "`memory`, which agent.kind"),
        (["replay.kind=rollout", "replay.burn_in_steps=1"], "Set replay.burn_in_steps = 0"),
        (["replay.kind=rollout", "train.every_steps=9000"], "A rollout has 282 sequences"),
        (["replay.no_op_weight=0.5"], "Set it to 0"),
        (["replay.capacity=100", "env.count=4"], "at least 128"),
        (["network.memory=rnn"], "lstm"),
        (["network.memory=true"], "network.memory"),
        (["network.memory_inputs=['state']"], "reward"),
        (["network.memory_units=4096", "replay.capacity=2_000_000_000"], "Lower it to"),
    ],
)
def test_what_has_no_meaning_is_refused(cli, settings, words):
    Path("old.py").write_text(
        "from qtool.plugin import Agent\nclass Old(Agent):\n    def loss(self, *given): ..."
    )
    result = cli("train", QUICK, *sets("network.memory=gru", *settings))
    assert (result.exit_code, words in " ".join(result.stderr.split())) == (2, True), result.stderr


def test_an_output_layer_that_goes_around_the_memory_is_refused(cli):
    Path("skip.py").write_text(
        "from keras import ops\n"
        "from qtool_plugins.networks import Linear\n"
        "class Skip(Linear):\n"
        "    def body(self, encoded):\n"
        "        self.seen = encoded\n"
        "        return encoded\n"
        "    def output(self, features, count):\n"
        "        return super().output(ops.concatenate([features, self.seen], 1), count)"
    )
    result = cli("train", QUICK, *sets("network.memory=gru", "network.kind=skip.py:Skip"))
    assert (result.exit_code, "only the features" in " ".join(result.stderr.split())) == (2, True)


class Late(Scripted):
    """A walk from a fixed place, with a penalty at its time limit."""

    observation_space = spaces.Discrete(21)

    def observe(self):
        self.place = self.place if self.t else 10
        return self.place

    def outcome(self, action):
        self.place = min(max(self.place + 2 * action - 1, 0), 20)
        return -float(self.t == 20), self.place == 20, self.t == 20


LONG = [f"env.id={__file__}:Corridor", "env.kwargs={ length = 20, has_a_limit = false }"]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["env.id=qtool/CartPoleNoVelocity-v1"], "Try env.history = 2."),
        (["env.id=qtool/CartPoleNoVelocity-v1", "env.history=2"], None),
        (["env.id=popgym-RepeatPreviousEasy-v0"], "Try env.history = 4."),
        (["env.id=popgym-RepeatPreviousMedium-v0"], "Try env.history = 32."),
        ([f"env.id={__file__}:Late"], None),
        (LONG, "sequence_steps = 32, train.batch_size = 16, train.every_steps = 64, train.up"),
        ([*LONG, "network.memory=gru"], None),
        ([*LONG, "network.memory=gru", "replay.sequence_steps=8"], "replay.sequence_steps = 32."),
        ([*LONG, "replay.kind=sweep"], 'replay.kind = "uniform"'),
    ],
)
def test_what_check_recommends(cli, settings, advice):
    report = json.loads(cli("check", QUICK, "--no-timing", "--json", *sets(*settings)).stdout)
    messages = [found["message"] for found in report["findings"] if found["name"] == "aliasing"]
    assert [advice in message for message in messages] == [True] * bool(advice), messages


def test_a_batch_size_that_was_meant_for_single_steps_gets_a_warning(cli):
    result = cli("check", "cartpole", "--no-timing", "--json", *sets("network.memory=gru"))
    assert "about 1,024 times" in json.loads(result.stdout)["findings"][0]["message"]


@pytest.mark.parametrize(
    ("words", "memory", "history"),
    [
        ([f"{__file__}:Corridor", *sets(LONG[1])], "gru", None),
        ([f"{__file__}:Corridor", *sets(LONG[1], "network.memory=false")], None, None),
        (["CartPole-v1", *sets("network.memory=lstm")], "lstm", None),
        (["popgym-PositionOnlyCartPoleEasy-v0"], None, 2),
    ],
)
def test_init_adds_memory_or_a_frame_stack_where_that_is_plain(cli, words, memory, history):
    result = cli("init", *words, "-o", "mine.toml")
    recipe = tomllib.loads(Path("mine.toml").read_text("utf-8"))
    assert (recipe["network"].get("memory"), recipe["env"].get("history")) == (memory, history)
    assert ("tell states apart" in result.stderr) == (memory == "gru" or history == 2)
    findings = json.loads(cli("check", "mine.toml", "--no-timing", "--json").stdout)["findings"]
    assert [found["name"] for found in findings] == ["aliasing"] * (not (memory or history))


AROUND = """
from keras import layers
from qtool.plugin import Network

class Around(Network):
    supported_features = ("memory",)

    def body(self, inputs):
        self.early = layers.Dense(4)(inputs)
        return self.early

    def output(self, features, per_action):
        return layers.Dense(2 * per_action)(layers.Concatenate()([features, self.early]))
"""


def test_a_connection_around_the_recurrent_layer_is_refused():
    Path("around.py").write_text(AROUND)
    with pytest.raises(qtool.InputError, match="no tensor from before the recurrent layer"):
        make_loop({"network": {"kind": "around.py:Around", "memory": "gru"}})
