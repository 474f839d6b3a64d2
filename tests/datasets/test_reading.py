"""Datasets that Minari made, sound or faulty, read into a run."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces

from qtool.advice.choosing import read_or_choose
from qtool.errors import InputError, QtoolWarning
from qtool.training.preflight import preflight
from tests.datasets.kit import LINE, episode, message, write
from tests.helpers import QUICK, quick_recipe, sets

ALONE = {"env.id": "", "train.offline": True, "agent.kind": "cql"}


def load(overrides=ALONE, folder="data"):
    with preflight(quick_recipe({"train.demonstrations": folder, **overrides})) as checked:
        return checked.demonstrations


def test_transitions_end_where_episodes_do_and_bootstrap_through_a_time_limit():
    write([episode((0, 1, 1)), episode((1, 1)), episode((1, 0), "truncations"), episode((1,))])
    data = load(ALONE | {"env.history": 2, "env.reward_scale": 2})
    slots = np.flatnonzero(data.ring.is_step)
    batch = data.ring.transitions(slots, gamma=0.5, n_step=2)
    assert batch.actions.tolist() == [0, 1, 1, 1, 1, 1, 0]
    assert batch.rewards.tolist() == [1, 3, 2, 3, 2, 2, 0]
    assert batch.discounts.tolist() == [0.25, 0, 0, 0, 0, 0.25, 0.5]
    stacks = batch.observations.frames["observation"][..., 0].tolist()
    assert stacks == [[0, 0], [0, 1], [1, 2], [0, 0], [0, 1], [0, 0], [0, 1]]
    assert batch.successors.frames["observation"][5:, :, 0].tolist() == [[1, 2], [1, 2]]
    assert (len(data.held_out), data.summary.steps, data.summary.mean_return) == (1, 8, 1.5)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_a_dataset_of_minaris_own_collector_is_found_by_its_id(monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").resolve()))
    taxi = minari.DataCollector(
        gymnasium.make("Taxi-v4"), record_infos=True, data_format=data_format
    )
    info, taken = taxi.reset(seed=0)[1], []
    for _ in range(20):
        taken.append(np.flatnonzero(info["action_mask"])[-1])
        info = taxi.step(taken[-1])[-1]
    with pytest.warns(UserWarning, match="is set to None"):
        taxi.create_dataset("taxi/mine-v0")
    ring = load({"env.id": "Taxi-v4"}, "taxi/mine-v0").ring
    assert ring.actions[ring.is_step].tolist() == taken
    assert ring.masks[20].tolist() == info["action_mask"].tolist()
    assert read_or_choose("taxi/mine-v0", []).train.offline


def test_masks_can_be_ignored():
    write([episode(infos={"action_mask": np.array([[1, 0]] * 4)})])
    assert load(ALONE | {"env.action_mask": False}).ring.masks is None


def test_continuous_actions_get_their_nearest_bins():
    actions = np.float32([[-0.9, 0.3], [0.2, 5], [0.6, -0.4]])
    write([replace(episode(), actions=actions)], (LINE[0], spaces.Box(-1, 1, (2,))))
    with pytest.warns(QtoolWarning, match="nearest bin"):
        ring = load(ALONE | {"env.bins": 3, "env.factored": True}).ring
    assert ring.actions[:3].tolist() == [[0, 1], [1, 2], [2, 1]]
    with pytest.warns(QtoolWarning, match="nearest bin"):
        assert load(ALONE | {"env.bins": 3}).ring.actions[:3].tolist() == [1, 5, 7]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"observations": np.float32([[0], [1], [np.nan], [3]])},
            "step 2: the observation has nan",
        ),
        (
            {"observations": np.array([[0], [1e300], [2], [3]])},
            "step 1: the observation has 1e.300",
        ),
        ({"rewards": np.array([0, np.inf, 0])}, "step 1: the reward has inf"),
        ({"observations": np.zeros((3, 1))}, "step 3: .* 3 rows instead of 4, so .* cut short"),
        ({"observations": np.zeros((4, 2))}, r"step 0: .* shape \(2,\), and its space has \(1,\)"),
        ({"truncations": np.array([0, 1, 0], bool)}, "step 1: it is truncated, and yet goes on"),
        ({"actions": np.array([0, 1, 2])}, "step 2: the action has 2, .* from 0 to 1"),
        ({"actions": np.array([0, 0.5, 1])}, "step 1: the action has 0.5"),
        ({"infos": {"action_mask": np.array([[1, 0]] * 4)}}, "step 1: the action 1 is illegal"),
        ({"infos": {"action_mask": np.ones((2, 2))}}, "step 2: `action_mask` is cut short"),
        ({"infos": {"action_mask": np.ones((4, 3))}}, "step 0: The action mask has 3 entries"),
    ],
)
def test_a_fault_is_reported_with_its_episode_and_step(changes, said):
    write([episode(infos={"action_mask": np.ones((4, 2))}), replace(episode(), **changes)])
    with pytest.raises(InputError, match=f"data, episode 1, {said}"):
        load()


@pytest.mark.parametrize(
    ("faulty", "said"),
    [
        (episode(ends=None), "episode 1, step 2: the episode stops there"),
        (episode(observations=np.float32([[0], [99], [2], [3]])), "episode 1, step 1: .* was 99"),
    ],
)
def test_usable_data_with_a_doubt_gives_a_warning(faulty, said):
    write([episode(), faulty])
    with pytest.warns(QtoolWarning, match=said):
        assert load().summary.steps == 6


def cut_the_file():
    path = Path("data/data/main_data.hdf5")
    path.write_bytes(path.read_bytes()[:-3000])


def change_the_metadata(*without, **changes):
    stored = json.loads((path := Path("data/data/metadata.json")).read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k not in without} | changes))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (cut_the_file, "episode 0 of 2 cannot be read"),
        (lambda: change_the_metadata(total_episodes=3), "episode 2 of 3 cannot be read"),
        (lambda: change_the_metadata(total_episodes=0), "has no steps"),
        (lambda: change_the_metadata(total_steps=4), "runs past the 4 steps"),
        (lambda: change_the_metadata(total_steps=10**14), "Use fewer episodes"),
        (lambda: change_the_metadata(qtool={"format": 99}), "Install a newer qtool"),
        (lambda: Path("data/data/metadata.json").write_text("{"), "metadata.json cannot be read"),
        (lambda: Path("data/data/metadata.json").unlink(), "is no Minari dataset"),
        (lambda: Path("data").rename("moved"), "There is no dataset"),
        (
            lambda: change_the_metadata("action_space", env_spec='{"entry_point": "mine:Env"}'),
            "finding them would run mine:Env",
        ),
    ],
)
def test_a_damaged_dataset_is_refused_before_a_run_folder_is_made(cli, damage, said):
    write([episode(), episode()])
    damage()
    settings = 'env.id=""', "train.offline=true", "agent.kind=cql", "train.demonstrations=data"
    result = cli("train", QUICK, *sets(*settings))
    assert (result.exit_code, said in message(result), Path("runs").exists()) == (2, True, False)


def test_data_of_another_environment_is_refused():
    write([episode()])
    with pytest.raises(InputError, match=r"shape \(1,\), and its space has \(4,\)"):
        load({})
    with pytest.raises(InputError, match="the observation's `0` is not in the data"):
        load({"env.id": "Blackjack-v1"})


def test_the_data_is_in_memory_once():
    frames = np.zeros((101, 50, 50), np.uint8)
    own_spaces = spaces.Box(0, 255, (50, 50), np.uint8), LINE[1]
    write([episode([0] * 100, observations=frames)] * 40, own_spaces, jpeg_encoding=False)
    load()
    tracemalloc.start()
    try:
        load(ALONE | {"env.history": 4})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / (40 * frames.nbytes) < 1.2
