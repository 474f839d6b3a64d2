"""Action masks by the conventions of sb3-contrib, Tianshou and PettingZoo."""

import json
import tomllib
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.acting.environments import make_environment
from qtool.acting.rollout import random_rollout
from tests.helpers import QUICK, quick_recipe, rows, sets, theirs

PETTINGZOO = {"seen": "observation", "mask": "action_mask"}
FLATTEN = ["gymnasium.wrappers:FlattenObservation"]


def make(name, **env):
    return closing(make_environment(quick_recipe({"env": {"id": theirs(name), **env}}).env))


def returns(name, **env):
    """Only legal play always returns 1 + 2 + 3."""
    with make(name, count=2, **env) as environment:
        environment.reset([0, 1])
        rollout = random_rollout(environment, 0, 2)
        return {episode.total_reward for _ in range(60) for episode in rollout.step()[1]}


@pytest.mark.parametrize(
    ("name", "env"),
    [
        ("CardsByMethod", {}),
        ("CardsByMethod", {"wrappers": FLATTEN, "max_episode_steps": 9}),
        ("CardsByMethodTruncated", {}),
        ("masking_wrapper", {}),
        ("CardsByInfo", {}),
        ("CardsByKey", {}),
        ("CardsByKey", {"kwargs": {"is_declared": False}}),
        ("CardsByKey", {"kwargs": PETTINGZOO | {"is_declared": False}}),
        ("CardsByKey", {"wrappers": FLATTEN}),
        ("flattened", {}),
        ("flattened", {"kwargs": PETTINGZOO, "workers": 1}),
        ("stacked", {}),
        ("CardsByKey", {"kwargs": {"mask": "legal"}, "action_mask": "legal"}),
        ("CardsByOddMethod", {"action_mask": "valid_action_mask"}),
    ],
)
def test_the_mask_is_used(name, env):
    with warnings.catch_warnings(action="error", category=qtool.QtoolWarning):
        assert returns(name, **env) == {6}


@pytest.mark.parametrize(
    ("name", "env", "words"),
    [
        ("CardsByOddMethod", {}, 'env.action_mask = "valid_action_mask"'),
        ("CardsByKey", {"kwargs": {"seen": "sensors"}}, 'env.action_mask = "mask"'),
        ("reversed_actions", {}, "`CardsByMethod.action_masks` is not used"),
    ],
)
def test_a_doubtful_mask_is_not_used_and_that_is_said(name, env, words):
    with pytest.warns(qtool.QtoolWarning, match=words):
        assert returns(name, **env) > {6}


def test_it_can_be_turned_off_and_a_wrong_name_is_refused():
    assert 9 in returns("CardsByMethod", action_mask=False)
    with pytest.raises(qtool.InputError, match="Did you mean `action_masks`"):
        returns("CardsByMethod", action_mask="action_msks")


def test_a_method_gives_a_mask_for_each_dimension():
    with make("Switches") as environment:
        masks = environment.observe(np.arange(1)).observations.masks
        assert environment.spaces.actions.decode(int(*np.flatnonzero(masks))).tolist() == [0, 1]


def test_init_names_a_likely_mask_and_check_warns_of_an_unused_one(cli):
    result = cli("init", theirs("CardsByOddMethod"), "-o", "cards.toml")
    assert "a guess" in result.stderr
    assert "not used" not in result.stderr
    env = tomllib.loads(Path("cards.toml").read_text("utf-8"))["env"]
    assert env["action_mask"] == "valid_action_mask"
    report = json.loads(cli("check", "cards.toml", "--json").stdout)
    assert (report["masked"], report["random_return"], report["findings"]) == (True, 6, [])
    unnamed = cli("check", "cards.toml", "--json", *sets("env.action_mask=true"))
    (finding,) = json.loads(unnamed.stdout)["findings"]
    assert "not used" in finding["message"]


def test_a_mask_key_stays_an_input_so_a_run_that_began_without_the_mask_goes_on():
    env = {"id": theirs("CardsByKey"), "action_mask": False}
    run = qtool.train(QUICK, overrides={"env": env, "train.steps": 399}, out="run", quiet=True)
    assert run.best_return == 9
    # Make it look like a run from before there was such a key.
    from qtool.runs.state_store import StateStore

    store = StateStore(Path("run/state"))
    state = store.fill(store.outline(), {})
    del state["recipe"]["env"]["action_mask"]
    store.save(state)
    recipe = Path("run/recipe.toml")
    recipe.write_text(recipe.read_text("utf-8").replace("action_mask = false", ""), "utf-8")
    with pytest.warns(qtool.QtoolWarning, match="has so far ignored the environment's action mask"):
        run = qtool.resume("run", overrides={"train.steps": 600}, quiet=True)
    assert run.best_return == 6, "illegal moves must not stay the score to beat"
    assert {row["return"] for row in rows("run/episodes.csv")[-60:]} == {"6.0"}
    assert run.final_return == 6


@pytest.mark.parametrize("name", ["action_mask", "action_masks"])
def test_an_empty_mask_in_mid_episode_allows_every_action(name):
    with pytest.warns(qtool.QtoolWarning, match="allowed no action"):
        assert returns("CardsThatGoOn", kwargs={"name": name}) == {6}
