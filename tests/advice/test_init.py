import json
import shutil
import tomllib
from pathlib import Path

import pytest
from gymnasium import spaces

from qtool.advice.probe import Probe
from qtool.advice.starter import starter_recipe
from qtool.plugin import Spaces
from tests.helpers import ENVS, env, sets


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("CartPole-v1", {"network.kind": "mlp", "env.success_return": 475}),
        ("CliffWalking-v1", {"network.kind": "linear", "env.max_episode_steps": 10_000}),
        pytest.param(
            "mine.py:FarFromZero", {"network.normalize_inputs": True}, marks=pytest.mark.slow
        ),
        ("mine.py:Loud", {"network.normalize_values": True, "env.id": "../mine.py:Loud"}),
        ("mine.py:IllegalMoves", {"env.mask_no_ops": True, "network.advantage_scale": 0.2}),
        ("mine.py:picture", {"network.kind": "board", "network.reach": 2}),
        ("mine.py:layers", {"network.kind": "mlp", "network.convolve": False}),
        pytest.param(
            "Blackjack-v1", {"eval.episodes": 448, "replay.n_step": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_recipe_suits_the_environment_passes_the_check_and_trains(cli, env_id, expected):
    shutil.copy(ENVS, "mine.py")
    with Path("mine.py").open("a") as file:
        file.write("Loud = lambda: Flawed('large')\npicture = lambda: Spot([8, 8, 3])\n")
        file.write("layers = lambda: Spot([20, 20, 8])\n")
    path = Path("my recipes/néw.toml")
    assert cli("init", env_id, "-o", path).exit_code == 0
    tables = tomllib.loads(path.read_text("utf-8"))
    written = {f"{name}.{key}": value for name in tables for key, value in tables[name].items()}
    assert {key: written[key] for key in expected} == expected
    assert json.loads(cli("check", path, "--json", "--no-timing").stdout)["findings"] == []
    brief = ["--set", "train.steps=200", "--set", "eval.every_steps=0"]
    assert cli("train", path, *brief).exit_code == 0


def chosen(cli, name, *settings):
    assert cli("init", f"{ENVS}:{name}", "-o", "r.toml", *sets(*settings)).exit_code == 0
    return tomllib.loads(Path("r.toml").read_text("utf-8"))


@pytest.mark.parametrize(
    ("env_id", "scale"),
    [("CliffWalking-v1", None), ("CliffWalkingSlippery-v1", 0.3), ("FrozenLake8x8-v1", None)],
)
def test_a_table_learns_its_advantages_slowly_only_if_chance_moves_frequent_rewards(
    cli, env_id, scale
):
    assert cli("init", env_id, "-o", "r.toml").exit_code == 0
    network = tomllib.loads(Path("r.toml").read_text("utf-8"))["network"]
    assert (network["kind"], network.get("advantage_scale")) == ("linear", scale)


def test_waiting_is_not_masked_where_other_actions_can_lose(cli):
    assert "mask_no_ops" not in chosen(cli, "Offers")["env"]


def test_without_the_mask_moves_that_change_nothing_get_a_weight(cli):
    assert "no_op_weight" in chosen(cli, "IllegalMoves", "env.mask_no_ops=false")["replay"]


@pytest.mark.parametrize(("top", "added"), [(2, []), (3, [10]), (5, [5, 6, 7, 8, 40])])
def test_codes_are_added_for_values_that_random_play_did_not_reach(cli, top, added):
    network = chosen(cli, "Noise", f"env.kwargs={{shape=[10], top={top}}}")["network"]
    assert sorted(network["codes"]["observation"]) == [*range(top), *added]


def test_a_long_table_of_features_is_standardised_and_not_convolved(cli):
    network = chosen(cli, "Noise", "env.kwargs={shape=[30, 5], top=1000}")["network"]
    assert (network["convolve"], network["normalize_inputs"]) == (False, True)


@pytest.mark.parametrize(("inputs", "updates"), [(100, 32), (10_000, 8)])
def test_slow_steps_get_more_updates_only_if_those_are_cheap(inputs, updates):
    found = Spaces.from_gymnasium(spaces.Box(-1, 1, (inputs,)), spaces.Discrete(2))
    probe = Probe(found, max_episode_steps=100, solved_return=None, seconds_per_step=0.002)
    assert tomllib.loads(starter_recipe({"id": "Slow-v0"}, probe))["train"]["updates"] == updates


def test_the_constructors_arguments_go_into_the_recipe(cli):
    given = {"shape": [8, 8], "dtype": "float32"}
    cli("init", f"{ENVS}:Spot", "--set", "env.kwargs={shape=[8, 8], dtype='float32'}")
    assert tomllib.loads(Path("spot.toml").read_text("utf-8"))["env"]["kwargs"] == given


def test_it_names_the_file_itself_and_never_overwrites_one(cli):
    assert "train frozenlake.toml" in cli("init", "FrozenLake-v1").stdout
    Path("frozenlake.toml").write_text("mine")
    result = cli("init", "FrozenLake-v1")
    assert (result.exit_code, Path("frozenlake.toml").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("env_id", "words"),
    [("CartPol-v1", "`CartPole-v1`?"), (env("UnboundedActions"), "env.action_range")],
)
def test_a_wrong_environment_leaves_no_file(cli, env_id, words):
    result = cli("init", env_id)
    assert result.exit_code == 2
    assert words in result.stderr
    assert not list(Path().iterdir())
