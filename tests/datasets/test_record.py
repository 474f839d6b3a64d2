import json
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import qtool
from qtool import seeds
from qtool.advice.choosing import read_or_choose
from qtool.datasets.files import Dataset, DatasetWriter, StoredEpisode
from qtool.experience.spaces import stacked
from tests.datasets.kit import LINE, balance, episode, message, policy, read, record
from tests.helpers import QUICK, env, sets, theirs


def of(name):
    return sets(f"env.id={name}")


def test_minari_reads_exactly_what_the_environment_gave(cli):
    result = record(cli, "CartPole-v1", "balance", *sets("env.max_episode_steps=30"), "--seed", 4)
    pole, episodes = gymnasium.make("CartPole-v1", max_episode_steps=30), read()
    assert result["returns"] == [own.rewards.sum() for own in episodes] == [30, 30, 30]
    for index, own in enumerate(episodes):
        seen = [pole.reset(seed=seeds.integers(4, "recording", 1, index)[0])[0]]
        seen += [pole.step(action)[0] for action in own.actions]
        assert np.array_equal(own.observations, seen)
        assert own.actions.tolist() == list(map(balance, seen[:-1]))
        assert own.truncations.tolist() == [False] * 29 + [True]
        assert not own.terminations.any()


def test_images_doubles_and_continuous_actions_are_stored_without_loss(cli):
    Path("noisy.py").write_text(
        """
import gymnasium, numpy as np
from gymnasium.spaces import Box, Dict, Text

IMAGE = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)

class Noisy(gymnasium.Env):
    image = Box(0, 255, (40, 40, 3), np.uint8)
    observation_space = Dict(image=image, x=Box(0, 1, (), float), say=Text(9))
    action_space = Box(-1, 1)

    def reset(self, *, seed=None, options=None):
        return {"image": IMAGE, "x": 1 / 3, "say": "hi"}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {"gold": 7, "note": "text"}

def choose(observation):
    return [0.123]
"""
    )
    words = "record", QUICK, "-o", "data", "--policy", "noisy.py:choose", *of("noisy.py:Noisy")
    assert cli(*words).exit_code == 0
    own, image = (
        read()[19],
        np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8),
    )
    assert np.array_equal(own.observations["image"], [image, image])
    assert (own.observations["x"].tolist(), own.observations["say"]) == ([1 / 3] * 2, ["hi"] * 2)
    assert own.actions.tolist() == [[own.rewards[0]]] == [[np.float32(0.123)]]
    assert {key: values.tolist() for key, values in own.infos.items()} == {"gold": [0, 7]}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_any_spaces_are_recorded_and_learned_from(cli, seed):
    flags = *of(env("AnySpaces")), *sets(f"env.kwargs.seed={seed}")
    record(cli, QUICK, "at_random", *flags)
    checked = cli(
        "check", QUICK, *flags, *sets("train.demonstrations=data"), "--no-timing", "--json"
    )
    data = json.loads(checked.stdout)["demonstrations"]
    assert (data["episodes"], data["steps"]) == (3, 12)
    assert data["mean_return"] == pytest.approx(np.mean([own.rewards.sum() for own in read()]))


@pytest.mark.parametrize("name", ["CardsByMethod", "CardsByKey", "masking_wrapper"])
def test_masks_are_stored_wherever_the_environment_has_them(cli, name):
    record(cli, QUICK, "first_legal", *of(theirs(name)))
    assert read()[0].actions.tolist() == [0, 1, 2]
    assert read()[0].infos["action_mask"][:3].tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]


def test_a_policy_gets_the_mask_as_the_environment_gave_it_and_as_booleans(cli):
    Path("rule.py").write_text(
        "def choose(observation, info, mask, env):\n"
        "    assert mask.dtype == bool\n"
        "    return env.action_space.sample(info['action_mask'])\n"
    )
    words = "--policy", "rule.py:choose", "--episodes", 1, *of("Taxi-v4")
    assert cli("record", QUICK, "-o", "data", *words).exit_code == 0


def test_an_offline_recipe_has_the_frame_stack_of_the_recording(cli):
    record(cli, QUICK, "balance", *sets("env.history=3"), episodes=1)
    assert read_or_choose("data", []).env.core.history == 3


def test_two_recordings_at_once_keep_all_their_episodes():
    writers = [DatasetWriter(Path("data"), LINE) for _ in range(2)]
    for steps in range(1, 5):
        own = episode([0] * steps)
        writers[steps % 2].add(StoredEpisode(*(getattr(own, k) for k in StoredEpisode._fields)))
        writers[steps % 2].flush()
    assert (list(map(len, read())), Dataset("data").step_count) == ([1, 2, 3, 4], 10)


def test_an_environment_that_reuses_its_array_is_copied(cli):
    record(cli, QUICK, "at_random", *of(env("MutatingChain")))
    assert len(np.unique(read()[0].observations[:3], axis=0)) == 3


def test_another_kind_of_environment_is_recorded_through_its_plugin(cli):
    pytest.importorskip("pettingzoo")
    result = record(cli, "tictactoe", "first_legal", *sets("env.opponent=random"), episodes=8)
    assert set(result["returns"]) <= {-1, 0, 1}
    for own in read():
        assert own.terminations.tolist() == [False] * (len(own) - 1) + [True]
        assert own.actions.tolist() == own.infos["action_mask"][:-1].argmax(axis=1).tolist()


def test_a_checkpoint_plays_with_its_frame_stack(cli):
    run = qtool.train(QUICK, overrides={"env.history": 2, "eval.every_steps": 0}, quiet=True)
    assert (
        cli("record", QUICK, "-o", "data", "--policy", run.run_dir, "--episodes", 2).exit_code == 0
    )
    agent = qtool.load(run.run_dir)
    for own in read():
        agent.reset()
        assert own.actions.tolist() == list(map(agent.act, own.observations[:-1]))
    other = cli("record", QUICK, "-o", "other", "--policy", run.run_dir, *of("Acrobot-v1"))
    assert (other.exit_code, "was trained on" in message(other)) == (2, True)


def test_a_second_recording_adds_new_episodes_to_the_same_kind_only(cli):
    record(cli, QUICK, "at_random", episodes=2)
    assert record(cli, QUICK, "at_random", episodes=1)["earlier_episodes"] == 2
    assert len(np.unique(stacked([own.observations[0] for own in read()]), axis=0)) == 3
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    for out, flags in (("data", of("Acrobot-v1")), ("notes", ()), ("notes/mine.txt", ())):
        refused = cli("record", QUICK, "-o", out, "--policy", policy("at_random"), *flags)
        assert (refused.exit_code, "Name a new folder" in message(refused)) == (2, True)
    assert len(read()) == 3


STOPPING = """
import os, signal

def choose(observation, env):
    if (env.episodes, env.t) == (3, 1):
        {}
    return 1
"""


@pytest.mark.skipif(os.name == "nt", reason="it sends a signal")
@pytest.mark.parametrize(
    ("event", "status", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGINT)", 128 + signal.SIGINT, "an unfinished episode"),
        ("1 / 0", 1, "The 2 episodes before it are in data."),
        ("return 2", 1, "Episode 2, step 1: the policy gave 2. Return an action of Discrete(2)."),
        ("return 0.5", 1, "the policy gave 0.5"),
        ("return None", 1, "the policy gave None"),
    ],
)
def test_the_finished_episodes_are_kept_however_it_ends(cli, event, status, said):
    Path("stopping.py").write_text(STOPPING.format(event))
    result = cli("record", QUICK, "-o", "data", "--policy", "stopping.py:choose", *of(env("Cue")))
    assert result.exit_code == status
    assert said in " ".join(result.output.split())
    assert list(map(len, read())) == [3, 3]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--policy", policy("record")], "a function of the observation"),
        (["--policy", policy("balanse")], "Did you mean `balance`?"),
        (["--policy", "rule.py"], "rule.py:NAME"),
        (["--policy", policy("balance"), "--fps", 5], "Omit them"),
        (["--policy", policy("at_random"), *of(theirs("CardsByMethod"))], "the illegal action"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(cli, flags, said):
    result = cli("record", QUICK, "-o", "data", *flags)
    assert result.exit_code in (1, 2)
    assert said in message(result)
    assert not Path("data").exists()
