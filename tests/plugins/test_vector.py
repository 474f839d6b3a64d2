import sys
import tomllib
from collections import defaultdict
from contextlib import closing
from itertools import chain
from multiprocessing import resource_tracker
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.acting.environments import make_environment
from qtool.acting.rollout import random_rollout
from qtool.advice.choosing import recipe_text
from qtool.plugin import Callback, InputError, QtoolWarning, RunError, VectorInfos
from qtool.recipe.reader import read_sources
from qtool.recipe.sources import from_overrides, from_tables
from qtool_plugins.environments import vector
from tests.helpers import QUICK, outcome, quick_recipe, rows

pytestmark = pytest.mark.filterwarnings("ignore:A new `kind`")
MODES = ("next_step", "same_step", "disabled")
SLOW = pytest.mark.slow


def own(name):
    return f"{Path(__file__).parents[1] / 'vector_envs.py'}:{name}"


def ladders(count=3, **kwargs):
    return {"kind": "vector", "id": own("Ladders"), "count": count, "kwargs": kwargs}


def opened(table):
    return closing(make_environment(quick_recipe({"env": table}).env))


def play(table, steps=40):
    """Give each environment's transitions. Its nth action depends only on n and on its mask."""
    played = defaultdict(list)
    with opened(table) as env:
        env.reset([5, 6, 7])
        space = env.spaces.actions
        while min(len(played[copy]) for copy in range(3)) < steps:
            view = env.observe(np.arange(3))
            rngs = (np.random.default_rng([c, len(played[c])]) for c in view.copies.tolist())
            values = np.array([rng.random(space.count) for rng in rngs])
            taken = env.step(space.greedy(values, view.observations.masks))
            for row, copy in enumerate(taken.copies.tolist()):
                seen = [taken.observations.take(row), taken.next_observations.take(row)]
                masks = [own.masks for own in seen[: 2 - taken.terminal[row]]]
                arrays = [*seen[0].frames.values(), *seen[1].frames.values(), *masks]
                flags = taken.first, taken.rewards, taken.terminal, taken.episode_over
                played[copy].append(
                    [*(np.asarray(a).tolist() for a in arrays), *(own[row] for own in flags)]
                )
    return [played[copy][:steps] for copy in range(3)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("id_", ["Taxi-v4", "Blackjack-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_its_transitions_are_those_of_single_environments(id_, mode):
    table = {"id": id_, "count": 3, "max_episode_steps": 6}
    assert play(table | {"kind": "vector", "autoreset": mode}) == play(table)


@pytest.mark.parametrize(
    ("name", "mode", "factored"),
    [
        *(("Parts", mode, False) for mode in MODES),
        ("MaskByMethod", "next_step", False),
        ("Arrives", "next_step", True),
        ("MaskByMethod", "disabled", True),
    ],
)
def test_so_are_they_with_actions_in_parts_and_with_masks(name, mode, factored):
    table = {"count": 3, "factored": factored}
    looped = {"kind": "vector", "id": own("looped"), "kwargs": {"make": name, "mode": mode}}
    assert play(table | looped) == play(table | {"id": own(name), "max_episode_steps": 5})


@SLOW
def test_so_are_they_in_other_processes():
    single = {"id": "Taxi-v4", "count": 3, "max_episode_steps": 9}
    assert play({"kind": "vector", "id": own("in_processes"), "count": 3}) == play(single)
    resource_tracker._resource_tracker._stop()  # other tests check that no child process is left


@pytest.mark.parametrize("id_", ["CartPole-v1", "envpool:CartPole-v1"])
def test_a_native_cartpole_follows_its_physics_to_its_final_observation(id_):
    table = {"kind": "vector", "id": id_, "count": 3, "max_episode_steps": 20}
    played = play(table, 200)
    assert played == play(table, 200)
    endings = set()
    for before, after, *_, is_first, reward, is_terminal, is_over in chain(*played):
        assert after[0] == pytest.approx(before[0] + 0.02 * before[1], abs=1e-6)
        assert reward == 1
        assert not is_first or max(map(abs, before)) <= 0.05
        assert not is_terminal or abs(after[2]) > 0.2094
        endings.add((is_terminal, is_over))
    assert len(endings) == 3


@pytest.mark.parametrize("mode", MODES)
def test_known_values(mode):
    settings = {
        "env": ladders(8, mode=mode, fault="junk at the end"),
        "network": {"kind": "linear", "bias": False},
        "agent.loss": "mse",
        "exploration": {"kind": "constant", "epsilon": 0.5},
        "optimizer": {"kind": "sgd", "learning_rate": 0.5, "clip_norm": False},
        "replay.capacity": 400,
        "train": {"steps": 2500, "updates": 32, "warmup_steps": 50, "target_sync_updates": 10},
    }
    run = qtool.train(QUICK, overrides=settings, quiet=True)
    agent = qtool.load(run.run_dir / "last.keras")
    expected = [[27.1, 27.1], [29, 29], [30, 3], [30, 30]]  # by γ = 0.9, through the time limit
    np.testing.assert_allclose([agent.q_values(rung) for rung in range(4)], expected, atol=0.05)
    episodes = rows(run.run_dir / "episodes.csv")
    found = {(row["return"], row["length"], row["info.age"], row["success"]) for row in episodes}
    assert found == {
        ("5.0", "2", "2", "1"),
        ("6.0", "3", "3", "1"),
        ("9.0", "4", "4", "0"),
        ("11.0", "4", "4", "0"),
    }
    assert [int(row["episode"]) for row in episodes] == list(range(1, run.episodes + 1))


class CountsLines(Callback):
    """Counts the lines of Python that run in the fourth ten steps of the environments."""

    def __init__(self, count):
        super().__init__()
        self.every_steps, self.calls, self.lines = 10 * count, 0, 0

    def on_interval(self):
        self.calls += 1
        sys.settrace(self.trace if self.calls == 3 else None)

    def trace(self, frame, event, argument):
        self.lines += event == "line"
        return self.trace


@pytest.mark.parametrize(
    "changes",
    [
        {"env.kwargs.mode": "same_step"},
        pytest.param({"exploration.kind": "novelty", "replay.kind": "prioritized"}, marks=SLOW),
        pytest.param({"env.kwargs.mode": "disabled", "replay.kind": "episodes"}, marks=SLOW),
    ],
)
def test_no_python_runs_for_each_environment(changes):
    def lines(count):
        train = {"steps": 45 * count, "every_steps": count, "updates": 1, "warmup_steps": count}
        train |= {"report_every_steps": 0, "checkpoint_every_steps": 0}
        settings = {"env": ladders(count), "train": train, "eval.every_steps": 0}
        settings |= {"replay.capacity": 8 * count, **changes}
        qtool.train(
            QUICK, overrides=settings, callbacks=[counter := CountsLines(count)], quiet=True
        )
        return counter.lines

    # Its 160,000 steps and 40,000 episodes add fewer lines than there are environments.
    assert 1000 < lines(16_384) < lines(64) + 10_000


@pytest.mark.parametrize(
    "table",
    [
        ladders(5),
        pytest.param(ladders(5, mode="disabled"), marks=SLOW),
        pytest.param({"kind": "vector", "id": "CartPole-v1", "count": 5}, marks=SLOW),
        pytest.param({"kind": "vector", "id": "envpool:CartPole-v1", "count": 5}, marks=SLOW),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(table):
    settings = {"env": table, "exploration.kind": "constant", "eval.every_steps": 0}
    settings |= {"train.steps": 400, "train.report_every_steps": 100, "env.history": 2}
    qtool.train(QUICK, out="whole", overrides=settings, quiet=True)
    qtool.train(QUICK, out="parts", overrides=settings | {"train.steps": 200}, quiet=True)
    qtool.resume("parts", overrides={"train.steps": 400}, quiet=True)
    assert outcome("parts") == outcome("whole")


@pytest.mark.parametrize("reason", ["too many to replay", "did not come back"])
def test_otherwise_it_begins_new_episodes_and_says_so(monkeypatch, reason):
    monkeypatch.setattr(vector, "MOST_REPLAYED_BYTES", 100 if "many" in reason else 10**6)
    with opened(ladders(16)) as env, opened(ladders(16, max_episode_steps=3)) as other:
        env.reset(range(16))
        rollout = random_rollout(env, 0, 16)
        for _ in range(10):
            rollout.step()
        with pytest.warns(QtoolWarning, match=f"{reason}.* begins new episodes"):
            other.set_state(env.get_state())
        assert other.observe(np.arange(16)).first.tolist() == [True] * 16


@pytest.mark.parametrize(
    ("table", "error", "words"),
    [
        (ladders(declared=""), InputError, "Set env.autoreset"),
        (ladders(mode="same_step", declared="next_step"), RunError, 'autoreset = "same_step"'),
        (ladders(mode="disabled", declared="next_step"), RunError, 'set "disabled"'),
        (ladders(mode="same_step", fault="no final"), RunError, r'in info\["final_obs"\]'),
        (ladders(mode="disabled", fault="resets all"), RunError, "outside the mask"),
        (ladders() | {"id": "CartPole-v1", "autoreset": "disabled"}, InputError, "Remove env.auto"),
        (ladders(fault="beyond"), RunError, "is 7, but its space runs from 0 to 3"),
        (ladders(fault="short"), RunError, r"shape \(2,\). For 3 environments"),
        (ladders(num_envs=3), InputError, "comes from env.count"),
        (ladders(size=3), InputError, "no argument `size`"),
        (ladders(2) | {"id": own("fixed_size")}, InputError, "Asked for 2 environments"),
        (ladders() | {"id": own("without_a_size")}, InputError, "takes `num_envs`"),
        (ladders() | {"id": own("without_a_limit"), "max_episode_steps": 3}, InputError, "Add th"),
        (ladders() | {"id": own("Parts")}, InputError, 'env.kind = "gymnasium"'),
        (ladders() | {"id": own("pooled")}, InputError, "an argument `seed`"),
        (ladders() | {"id": "envpool:CartPol-v1"}, InputError, "Did you mean `CartPole-v1`"),
        (ladders() | {"kind": "gymnasium"}, InputError, 'env.kind = "vector"'),
        (
            ladders(make="MaskByMethod", mode="same_step") | {"id": own("looped")},
            RunError,
            "the action mask of its final observation",
        ),
    ],
)
def test_a_fault_is_named_with_its_fix(table, error, words):
    with pytest.raises(error, match=words):
        play(table)


def test_a_reward_in_a_reset_is_warned_of():
    with pytest.warns(QtoolWarning, match="gave a reward"):
        play(ladders(mode="same_step", declared="next_step", fault="no final"))


def test_a_mask_that_a_wrapper_hides_is_warned_of():
    flat = {"id": own("looped"), "wrappers": ["gymnasium.wrappers.vector:FlattenObservation"]}
    with pytest.warns(QtoolWarning, match="hides the observation's `action_mask`"):
        play(ladders(make="Parts") | flat)


@pytest.mark.parametrize("mode", MODES)
def test_numpys_booleans_count_as_successes(mode):
    with opened(ladders(20, make="Arrives", mode=mode) | {"id": own("looped")}) as env:
        steps, episodes = random_rollout(env, 0, 20).step()
    assert 0 < sum(episodes.successes) < 20
    assert episodes.successes == (steps.actions == 2).tolist()


def test_an_argument_named_seed_is_the_users():
    with opened(ladders(seed=7) | {"id": own("OneByDefault")}) as env:
        env.reset([1, 2, 3])
        env.observe(np.arange(3))
        assert env._env.layout == 7


@SLOW
def test_ataris_vector_form_gives_whole_scores():
    with opened({"kind": "vector", "id": "ALE/SpaceInvaders-v5", "count": 2}) as env:
        rollout = random_rollout(env, 0, 2)
        assert max(rollout.step()[0].rewards.max() for _ in range(300)) >= 5


def test_each_environments_info_is_built_on_request():
    final = {"coins": np.array([0, 0, 5]), "_coins": np.array([False, False, True])}
    info = {"lap": np.array([1, 2, 3]), "_lap": np.array([False, True, True]), "name": "x"}
    info |= {"car": {"fuel": np.array([0.1, 0.2, 0.3])}}
    info |= {"final_info": final, "_final_info": final["_coins"]}
    assert list(VectorInfos(info, np.array([2, 0, 1]), 3)) == [
        {"coins": 5},
        {"name": "x", "car": {"fuel": 0.1}},
        {"lap": 2, "name": "x", "car": {"fuel": 0.2}},
    ]


@pytest.mark.parametrize(
    ("id_", "given", "kind"),
    [
        ("CartPole-v1", {}, "vector"),
        (own("OneByDefault"), {}, "vector"),
        pytest.param(own("Ladders"), {}, "vector", marks=SLOW),
        ("CartPole-v1", {"env.count": 1}, None),
        pytest.param("envpool:Acrobot-v1", {}, "vector", marks=SLOW),
        pytest.param(
            "CartPole-v1",
            {"env.wrappers": ["gymnasium.wrappers:FlattenObservation"]},
            None,
            marks=SLOW,
        ),
        pytest.param("ALE/Pong-v5", {}, None, marks=SLOW),  # its vector form has other images
    ],
)
def test_a_recipe_takes_the_vector_form_where_it_pays(id_, given, kind):
    text = recipe_text(id_, [from_overrides(given, "given")])
    assert tomllib.loads(text)["env"].get("kind") == kind


def test_saves_are_spaced_by_the_number_of_environments():
    def spacing(count):
        tables = {"env": {"id": "CartPole-v1", "count": count}}
        return read_sources("x", from_tables(tables), []).train.checkpoint_every_steps

    assert (spacing(16), spacing(1000)) == (50_000, 2_000_000)
