import tomllib

import numpy as np
import pytest

from qtool import QtoolWarning
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import SHIPPED, from_overrides, parse_assignment
from qtool.recipe.tables import info_objective
from tests.helpers import quick_recipe

MINIMAL = '[env]\nid = "CartPole-v1"\n'


def test_only_the_environment_must_be_named_and_the_extras_are_off(write_recipe):
    recipe = read_recipe(write_recipe(MINIMAL))
    assert not recipe.agent.options.double
    assert not recipe.network.options.dueling
    assert recipe.replay.options.n_step == 1
    assert recipe.exploration.options.decay_steps == recipe.train.steps // 5


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_found_by_name_and_resolves_to_itself(path, write_recipe):
    recipe = read_recipe(path.stem)
    assert read_recipe(write_recipe(recipe.to_toml())) == recipe


def test_later_sources_win_key_by_key(write_recipe):
    write_recipe({"extends": "frozenlake", "seed": 4, "agent": {"gamma": 0.5}}, "deep/base.toml")
    path = write_recipe({"extends": "deep/base.toml", "seed": 5, "env": {"history": 2}})
    recipe = read_recipe(path, [from_overrides({"optimizer.learning_rate.start": 0.5}, "--set")])
    assert (recipe.seed, recipe.agent.core.gamma, recipe.env.core.history) == (5, 0.5, 2)
    assert recipe.env.options.id == "FrozenLake-v1"
    rate, shipped = (r.optimizer.core.learning_rate for r in (recipe, read_recipe("frozenlake")))
    assert (rate.start, rate.end) == (0.5, shipped.end)


def test_a_recipe_may_extend_the_shipped_one_of_its_own_name(write_recipe):
    recipe = read_recipe(write_recipe({"extends": "cartpole", "seed": 3}, "cartpole.toml"))
    assert (recipe.seed, recipe.env.options.id) == (3, "CartPole-v1")


def test_a_new_kind_drops_the_old_options_but_not_the_cores(write_recipe):
    path = write_recipe(MINIMAL + "[network]\nhidden = [5]\nbias = false\nscale_inputs = false")
    with pytest.warns(QtoolWarning, match=r"network\.hidden, network\.bias"):
        changed = read_recipe(path, [from_overrides({"network.kind": "linear"}, "--set")]).network
    assert (changed.options.bias, changed.core.scale_inputs) == (True, False)
    same = read_recipe(path, [from_overrides({"network.kind": "qtool:mlp"}, "--set")]).network
    assert same.options.hidden == [5]


def test_a_share_of_the_run_is_resolved_to_steps(write_recipe):
    recipe = quick_recipe({"train.steps": 2000, "exploration.decay_steps": "12.5%"})
    stored = write_recipe(recipe.to_toml())
    longer = read_recipe(stored, [from_overrides({"train.steps": 9000}, "--set")])
    assert longer.exploration.options.decay_steps == 250


def test_false_turns_a_setting_off_and_stays_off(write_recipe):
    keys = ["optimizer.clip_norm", "env.max_episode_steps", "eval.every_steps", "eval.stop_at"]
    recipe = quick_recipe(dict.fromkeys(keys, False))
    assert recipe.optimizer.core.clip_norm is None
    tables = tomllib.loads(recipe.to_toml())
    assert tables["optimizer"]["clip_norm"] is tables["env"]["max_episode_steps"] is False
    assert "max_episode_steps" not in tomllib.loads(quick_recipe({}).to_toml())["env"]


def test_a_goal_of_zero_is_a_goal():
    assert quick_recipe({"eval.stop_at": 0}).eval.stop_at == 0


def test_another_limit_replaces_the_default_number_of_steps(write_recipe):
    assert read_recipe(write_recipe(MINIMAL + "[train]\nepisodes = 9")).train.steps is None


def test_the_default_warm_up_fits_a_short_run(write_recipe):
    assert read_recipe(write_recipe(MINIMAL + "[train]\nsteps = 500")).train.warmup_steps == 50


def test_a_path_is_relative_to_the_recipe_that_wrote_it(write_recipe, tmp_path):
    write_recipe({"env": {"id": "game.py:Game"}}, "a b/base.toml")
    recipe = read_recipe(write_recipe({"extends": "../a b/base.toml"}, "é/child.toml"))
    assert recipe.env.options.id == f"{tmp_path.resolve() / 'a b' / 'game.py'}:Game"


def test_eval_env_is_laid_over_env():
    recipe = quick_recipe({"env.kwargs": {"a": 1}, "eval.env": {"count": 5, "kwargs": {"b": 2}}})
    assert (recipe.env.core.count, recipe.eval_env.core.count) == (1, 5)
    assert (recipe.env.options.kwargs, recipe.eval_env.options.kwargs) == (
        {"a": 1},
        {"a": 1, "b": 2},
    )


def test_a_file_as_people_save_and_type_it(tmp_path):
    path = tmp_path / "mön recipe.toml"
    text = MINIMAL + '[train]\nsteps = 1e5\n[agent]\ngamma = 1\n[optimizer]\nkind = "RMSprop"\n'
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    recipe = read_recipe(path)
    assert (recipe.train.steps, recipe.agent.core.gamma) == (100_000, 1.0)
    assert recipe.optimizer.kind.name == "rmsprop"


def test_overrides_take_numpy_values_and_tuples():
    recipe = quick_recipe({"seed": np.int64(3), "network.hidden": (np.int32(4), 5)})
    assert (recipe.seed, recipe.network.options.hidden) == (3, [4, 5])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a.b=1e-3", 0.001),
        ("a.b = CartPole-v1", "CartPole-v1"),
        ("a.b=[64, 32]", [64, 32]),
        ("a.b=false", False),
        ("a.b=False", False),
        ('a.b="1"', "1"),
        ("a.b=20%", "20%"),
        ("a.b=x=y", "x=y"),
        ("a.b={ c = 1 }", {"c": 1}),
    ],
)
def test_set_takes_a_toml_value_or_a_bare_word(text, value):
    assert parse_assignment(text) == ("a.b", value)


@pytest.mark.parametrize(
    ("text", "objective"), [("return", None), ("info.a.b", ("a.b", 1)), ("min:info.x", ("x", -1))]
)
def test_best_by(text, objective):
    recipe = read_recipe("cartpole", [from_overrides({"eval.best_by": text}, "--set")])
    assert info_objective(recipe.eval.best_by) == objective
    assert recipe.to_tables()["eval"]["best_by"] == text
    assert "best_by" not in read_recipe("cartpole").to_tables()["eval"]
