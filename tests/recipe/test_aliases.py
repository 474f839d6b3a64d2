"""`env.num_envs` and `env.frame_stack` are other spellings of `env.count` and `env.history`."""

import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from qtool import InputError, QtoolWarning
from qtool.cli.flags import assignments, complete_assignment
from qtool.experiments.experiment import read_variants
from qtool.experiments.space import SearchSpace
from qtool.recipe.reader import read_for_evaluation, read_recipe, read_tables
from qtool.recipe.schema import recipe_schema
from qtool.recipe.sources import Source

OWN = """
from qtool.plugin import Environment, Options, hookimpl

class Own(Environment):
    class Options(Options):
        num_envs: int = 1
    reset = observe = step = None

@hookimpl
def qtool_environments():
    return {"own": Own}
"""


def read(recipe, *settings):
    return read_recipe(recipe, [assignments(list(settings))])


@pytest.mark.parametrize("table", ["env", "eval.env"])
@pytest.mark.parametrize(("first", "second"), [("count", "num_envs"), ("num_envs", "count")])
def test_the_later_spelling_wins_and_the_canonical_one_is_stored(
    table, first, second, write_recipe
):
    write_recipe(f'env.id = "A"\n{table}.{first} = 2', "base.toml")
    child = write_recipe(f'extends = "base.toml"\n{table}.{second} = 3')
    for settings, count in [([], 3), ([f"{table}.{first}=4"], 4)]:
        assert (
            read(child, *settings).to_toml()
            == read("base.toml", f"{table}.count={count}").to_toml()
        )
        assert read(child, *settings).eval_env.core.count == count
        assert "num_envs" not in read(child, *settings).to_toml()


@pytest.mark.parametrize("table", ["env", "eval.env", "tune.env"])
def test_both_in_one_table_are_refused(table):
    with pytest.raises(InputError, match=rf"^--set: {table}\.frame_stack and .*history.*Keep one"):
        read("cartpole", f"{table}.history=1", f"{table}.frame_stack=1")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("env.num_envs=0", "--set: env.num_envs = 0 must be at least 1"),
        ("eval.env.num_envs=0", "--set, [eval.env]: env.num_envs = 0"),
        ("env.num_env=2", "Did you mean `num_envs`?"),
        ("train.frame_stack=2", "It belongs in [env]"),
    ],
)
def test_a_message_uses_the_users_spelling(setting, words):
    with pytest.raises(InputError) as caught:
        read("cartpole", setting)
    assert words in str(caught.value)


def test_tune_vary_and_eval(write_recipe):
    write_recipe('env.id = "A"\ntune."env.count" = [1, 2]', "base.toml")
    tune = '[tune]\n"env.num_envs" = [3, 4]\nenv.frame_stack = [1, 2]'
    search = SearchSpace(str(write_recipe(f'extends = "base.toml"\n{tune}')), [])
    assert {d.key: d.values for d in search.dimensions} == {
        "env.count": [3, 4],
        "env.history": [1, 2],
    }
    variants = read_variants(["cartpole"], [], ["env.frame_stack=2,3"], Path("out"))
    assert [variant.env.core.history for variant in variants] == [2, 3]
    stored = Source("best.keras", Path(), read("cartpole", "eval.env.count=2").to_tables())
    assert read_for_evaluation(stored, [assignments(["env.num_envs=5"])])[0].core.count == 5


def test_init_the_schema_and_completion(cli):
    assert cli("init", "CartPole-v1", "--set", "env.num_envs=3", "-o", "r.toml").exit_code == 0
    assert tomllib.loads(Path("r.toml").read_text("utf-8"))["env"]["count"] == 3
    validator = Draft7Validator(recipe_schema())
    assert validator.is_valid({"env": {"num_envs": 2, "frame_stack": 4}})
    assert not validator.is_valid({"env": {"num_envs": "many"}})
    assert "env.num_envs=1" in complete_assignment("env.num_")


def test_kwargs_are_untouched():
    env = read("cartpole", "env.count=2", "env.kwargs.num_envs=7").env
    assert (env.core.count, env.options.kwargs) == (2, {"num_envs": 7})


@pytest.mark.parametrize("kind", ["own", "own.py:Own"])
def test_a_plugin_keeps_its_own_option_of_that_name(kind, install, write_recipe):
    install("stranger", OWN)
    Path("own.py").write_text(OWN)
    path = write_recipe({"env": {"kind": kind, "num_envs": 7, "count": 2, "frame_stack": 3}})
    recipe = read_tables("stored", read(path, "eval.env.num_envs=8").to_tables())
    assert (recipe.env.options.num_envs, recipe.env.core.count, recipe.plan.history) == (7, 2, 3)
    assert (recipe.eval_env.options.num_envs, recipe.eval_env.core.count) == (8, 2)
    # The old kind's file is not imported, so `frame_stack` may have been an option of its own too.
    dropped, history = (
        ("env.num_envs", 3) if kind == "own" else ("env.num_envs, env.frame_stack", 1)
    )
    with pytest.warns(QtoolWarning, match=f"options: {dropped}. "):
        other = read(path, "env.kind=gymnasium", "env.id=A")
    assert (other.plan.count, other.plan.history) == (2, history)
    path = write_recipe({"env": {"kind": kind, "num_envs": 7, "frame_stack": 3}})
    scored_on = read(path, "eval.env.kind=gymnasium", "eval.env.id=A").eval_env.core
    assert (scored_on.count, scored_on.history) == (1, 3)
