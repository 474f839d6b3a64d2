"""An environment in the place of a recipe."""

import json
import threading
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import qtool
from qtool.advice.choosing import needs_a_recipe
from tests.envs import PaysTheAction
from tests.helpers import QUICK, env, rows, sets, theirs

BRIEF = {"train.steps": 1500, "eval.episodes": 2}


def test_the_runs_recipe_shows_what_was_chosen_and_what_was_set(cli):
    settings = sets("train.steps=1500", "env.kwargs.map_name=8x8", "env.num_envs=3")
    assert cli("train", "FrozenLake-v1", *settings).exit_code == 0
    tables = tomllib.loads(Path("runs/FrozenLake-v1/recipe.toml").read_text("utf-8"))
    assert (tables["network"]["kind"], tables["exploration"]["kind"]) == ("linear", "novelty")
    assert (tables["env"]["count"], tables["env"]["kwargs"]) == (3, {"map_name": "8x8"})
    assert cli("eval", "runs/FrozenLake-v1", "--episodes", 2).exit_code == 0


@pytest.mark.parametrize("name", ["CartPole", "Taxi-v4", "MinAtar/Breakout-v1", "a.py:B", "a.py"])
def test_the_names_of_environments(name):
    assert needs_a_recipe(name)


@pytest.mark.parametrize(
    "name", ["cartpole", "cartpol", "My-v1.toml", "C:\\Mine", "Mine", "Kept-v1"]
)
def test_the_names_of_recipes(name):
    Path("Mine.toml").touch()
    Path("Kept-v1").touch()
    assert not needs_a_recipe(name)


@pytest.mark.parametrize(
    ("name", "words"),
    [("cartpol", "`cartpole`?"), ("CartPol-v1", "`CartPole-v1`?"), ("mine.py", "mine.py:MyClass")],
)
def test_a_misspelt_name_leaves_nothing_behind(cli, name, words):
    result = cli("train", name)
    assert (result.exit_code, list(Path().iterdir())) == (2, [])
    assert words in result.stderr


@pytest.mark.parametrize(
    "given",
    [PaysTheAction, PaysTheAction(), lambda: PaysTheAction(), env("PaysTheAction")],
)
def test_python_takes_a_class_an_instance_a_function_or_a_name(given):
    run = qtool.train(given, overrides=BRIEF, quiet=True)
    assert run.best_return == 1
    assert qtool.load(run.run_dir).act(0) == 1


def test_an_instance_keeps_what_was_changed_in_it(cli):
    pole = gymnasium.make("CartPole-v1")
    pole.unwrapped.theta_threshold_radians = 0
    run = qtool.train(pole, overrides=BRIEF, quiet=True)
    assert {row["return"] for row in rows(run.run_dir / "episodes.csv")} == {"1.0"}
    result = cli("eval", run.run_dir, "--trust", *sets("env.id=__given__.x0:CartPoleEnv"))
    assert "which only that process had" in result.stderr


def test_what_is_no_environment_or_cannot_be_copied_is_refused():
    locked = PaysTheAction()
    locked.lock = threading.Lock()
    for given, words in ((locked, "Pass a function"), (7, "and not 7")):
        with pytest.raises(qtool.InputError, match=words):
            qtool.train(given)


def test_an_environment_that_exists_only_once():
    with pytest.warns(qtool.QtoolWarning, match="single instance"):
        run = qtool.train(theirs("EchoOnOneBoard"), overrides=BRIEF, quiet=True)
    assert run.best_return > run.random_return


def test_an_experiment_keeps_the_recipe_that_it_began_with(cli, monkeypatch):
    words = "experiment", env("PaysTheAction"), "--out", "many", *sets("train.steps=1500")
    assert cli(*words, "--seeds", 1).exit_code == 0
    monkeypatch.setattr("qtool.advice.checkup.SLOW_STEP_SECONDS", 0)
    result = cli(*words, "--seeds", 1, "--json")
    assert json.loads(result.stdout)["recipes"][0]["scores"] == [1]
    stored = json.loads((path := Path("many/experiment.json")).read_bytes())
    Path("theirs.py").write_text("open('ran', 'w')")
    stored["arms"][0]["recipe"]["callbacks"] = {"x": {"kind": "theirs.py:X"}}
    path.write_text(json.dumps(stored))
    assert cli(*words, "--seeds", 1).exit_code == 2
    assert not Path("ran").exists()


def test_check_estimates_the_duration(cli):
    result = cli("check", QUICK, "--json", *sets("train.steps=1e9"))
    report = json.loads(result.stdout)
    assert report["seconds"] == pytest.approx(1e9 / report["steps_per_second"])
    assert report["steps_per_second"] < report["env_steps_per_second"]
    assert " to 9 min 00 s, at about" in cli("check", "FrozenLake-v1").stdout


class Rescaled(gymnasium.Wrapper):
    def __init__(self, rewards=1.0, observations=1.0, shift=0.0):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
        self.units = rewards, observations, shift

    def reset(self, *, seed=None, options=None):
        return self.scaled(self.env.reset(seed=seed)[0]), {}

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.scaled(observation), reward * self.units[0], *rest

    def scaled(self, observation):
        return np.float32((observation + self.units[2]) * self.units[1])


@pytest.mark.every_backend
@pytest.mark.parametrize("units", [(1e-3, 1e3, 0), (1e3, 1e-3, 50)])
def test_units_do_not_matter(units):
    settings = {"train.steps": 12_000, "eval.every_steps": "100%", "eval.episodes": 16}
    run = qtool.train(lambda: Rescaled(*units), overrides=settings, quiet=True)
    assert run.best_return / units[0] > 120
    value = qtool.load(run.run_dir).q_values(Rescaled(*units).reset(seed=0)[0]).max()
    assert 30 < value / units[0] < 250
