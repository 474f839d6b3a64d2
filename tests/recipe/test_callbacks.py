"""Callbacks in a recipe, and the features that plugins require of one another."""

import math
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from qtool import InputError, QtoolWarning
from qtool.cli.flags import assignments, complete_assignment
from qtool.experiments.space import SearchSpace
from qtool.plugin import Callback, Options, references
from qtool.recipe.reader import read_for_evaluation, read_recipe, read_sources, read_tables
from qtool.recipe.recipe import changes_since
from qtool.recipe.schema import recipe_schema
from qtool.recipe.sources import Source, from_overrides, from_tables

CODE = """
import math
from qtool.plugin import Callback, FilePath, InputError, Options, hookimpl

class Plain(Callback):
    '''Takes keywords.'''
    def __init__(self, project="demo", every=3, best=-math.inf, log=print, size=(1, 2), **more):
        if project == "taken":
            raise InputError("That project exists.")
        self.given = project, every, best, log, size

class Declared(Callback):
    '''Takes options.'''
    class Options(Options):
        level: int = 1
        file: FilePath | None = None
    @classmethod
    def conflicts(cls, options, plan):
        if options.level > plan.batch_size:
            yield "Lower the level."

class Bare(Callback):
    pass

class Needy(Callback):
    required_features = {"exploration": "telepathy"}

class Confused(Callback):
    required_features = {"replays": ["extras"]}

class Other:
    pass

@hookimpl
def qtool_callbacks():
    return {"plain": Plain, "declared": Declared}
"""
BASE = """
[env]
id = "CartPole-v1"
[callbacks.z]
kind = "mine.py:Plain"
every = 5
[callbacks.a]
kind = "mine.py:Declared"
file = "notes.txt"
"""


class InAModule(Callback):
    def __init__(self, word):
        self.word = word


@pytest.fixture
def base():
    Path("project").mkdir()
    Path("project/mine.py").write_text(CODE)
    Path("project/base.toml").write_text(BASE)
    return Path("project/base.toml")


def read(recipe, *settings):
    return read_recipe(recipe, [assignments(list(settings))])


def test_they_are_made_in_the_order_written_and_again_from_the_stored_recipe(base):
    recipe = read(base, "callbacks.m.kind=project/mine.py:Bare", "callbacks.a.level=2")
    stored = read_tables("stored", tomllib.loads(recipe.to_toml()))
    assert stored.to_tables() == recipe.to_tables()
    assert list(recipe.plugins) == ["env", "network", "replay", "exploration", "agent"]
    for made in (recipe.make_callbacks(), stored.make_callbacks()):
        assert list(made) == ["z", "a", "m"]
        assert made["z"].given == ("demo", 5, -math.inf, print, (1, 2))
        assert dict(made["a"].options) == {
            "level": 2,
            "file": str(base.resolve().parent / "notes.txt"),
        }


def test_an_inherited_one_can_be_changed_replaced_or_turned_off(base, write_recipe):
    child = write_recipe({"extends": str(base), "callbacks": {"z": {"project": "p"}, "a": False}})
    (only,) = read(child).make_callbacks().values()
    assert only.given[:2] == ("p", 5)
    with pytest.warns(QtoolWarning, match=r"callbacks\.z\.every, callbacks\.z\.project"):
        assert not dict(read(child, "callbacks.z.kind=project/mine.py:Bare").callbacks["z"].options)
    for off in ("callbacks.z=false", "callbacks=false"):
        assert "callbacks" not in read(child, off).to_tables()


def test_turning_off_a_misspelt_one_warns(base):
    with pytest.warns(QtoolWarning, match="callbacks.zz = false turns off no callback"):
        assert list(read(base, "callbacks.zz=false").callbacks) == ["z", "a"]


class Stepped(Callback):
    def __init__(self, kind, step=1):
        pass


class Mixed(Callback):
    class Options(Options):
        level: int = 1

    def __init__(self):
        pass


@pytest.mark.parametrize("name", ["Stepped", "Mixed"])
def test_a_constructor_that_qtool_cannot_call_is_explained(base, name):
    with pytest.raises(InputError, match=f"callbacks.b: qtool cannot construct {name}"):
        read(base, f"callbacks.b.kind={__file__}:{name}").make_callbacks()


def test_an_option_named_like_a_key_of_a_range_can_be_tuned(base):
    changes = assignments([f"callbacks.b.kind={__file__}:Stepped", "tune.callbacks.b.step=[1, 2]"])
    assert [own.key for own in SearchSpace(str(base), [changes]).dimensions] == ["callbacks.b.step"]


def test_their_options_can_be_tuned(base):
    base.write_text(BASE + '[tune]\n"callbacks.a.level" = { low = 1, high = 9 }')
    search = SearchSpace(str(base), [])
    assert search.dimensions[0].is_whole
    assert search.with_settings({"callbacks.a.level": 7}).callbacks["a"].options.level == 7


def test_a_class_in_a_dict_must_be_importable():
    def tables(kind):
        return {"extends": "cartpole", "callbacks": {"mine": {"kind": kind, "word": "hi"}}}

    class Local(Callback):
        pass

    recipe = read_sources("recipe", from_tables(tables(InAModule)))
    assert read_tables("stored", recipe.to_tables()).make_callbacks()["mine"].word == "hi"
    for value in (Local, InAModule("hi")):
        with pytest.raises(InputError, match=r"callbacks=\[\.\.\.\]"):
            from_tables(tables(value))
    moved = from_overrides({"callbacks.mine.kind": f"{__file__}:InAModule"}, "--set")
    from_a_script = read_sources("recipe", from_tables(tables("__main__:InAModule")), [moved])
    assert from_a_script.make_callbacks()["mine"].word == "hi"
    with pytest.raises(InputError, match=r'script or notebook.*"my_file\.py:Gone"'):
        read_tables(
            "stored", {"env": {"id": "A"}, "callbacks": tables("__main__:Gone")["callbacks"]}
        )


def test_an_installed_one_is_named_listed_completed_and_in_the_schema(install, cli):
    install("stranger", CODE)
    recipe = read("cartpole", "callbacks.plain.project=p", "callbacks.b.kind=declared")
    assert recipe.to_tables()["callbacks"] == {
        "plain": {"kind": "stranger:plain", "project": "p", "every": 3},
        "b": {"kind": "stranger:declared", "level": 1},
    }
    assert 'project = "demo"' in cli("plugins").stdout.partition("[callbacks.NAME]")[2]
    assert "callbacks.declared.level=1" in complete_assignment("callbacks.declared.l")
    Draft7Validator.check_schema(schema := recipe_schema())
    for callbacks, is_valid in [
        (recipe.to_tables()["callbacks"], True),
        ({"declared": {"level": 2}, "plain": False, "x": {"kind": "f.py:X", "any": 1}}, True),
        ({"declared": {"levle": 2}}, False),
        ({"x": {"kind": "declared", "level": "high"}}, False),
        ({"x": {"kind": "declard"}}, False),
        ({"kind": "declared"}, False),
        ([{"kind": "declared"}], False),
    ]:
        assert Draft7Validator(schema).is_valid({"callbacks": callbacks}) == is_valid, callbacks


MISTAKES = {
    '[[callbacks]]\nkind = "mine.py:Plain"': "[callbacks.NAME]",
    '[callbacks]\nkind = "mine.py:Plain"': "[callbacks.NAME]",
    'callbacks = ["mine.py:Plain"]': "[callbacks.NAME]",
    'callbacks.x = "mine.py:Plain"': "callbacks.NAME.kind=",
    '[callbacks."mine.py:Plain"]': "[callbacks.NAME]",
    "[callback.x]": "Did you mean `callbacks`?",
    "[callbacks.x]": 'set kind = "file.py:Name"',
    'callbacks.x.kind = "mine.py:Other"': "callbacks.x.kind: It must name a subclass of `qtool.plu",
    'callbacks.x = { kind = "mine.py:Plain", projcet = "p" }': "Did you mean `project`?",
    'callbacks.x = { kind = "mine.py:Bare", options = 1 }': "unknown key `callbacks.x.options`",
    'callbacks.x = { kind = "mine.py:Plain", project = 1 }': "callbacks.x.project = 1 must be text",
    'callbacks.x = { kind = "mine.py:Plain", project = "taken" }': "callbacks.x: That project",
    'callbacks.x = { kind = "mine.py:Declared", level = 9999 }': "Lower the level.",
    'callbacks.x.kind = "mine.py:Needy"': "`telepathy`, which exploration.kind",
    'callbacks.x.kind = "mine.py:Confused"': "Did you mean `replay`?",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake(text, base):
    base.write_text(f'extends = "cartpole"\n{text}')
    with pytest.raises(InputError) as caught:
        read_recipe(base).make_callbacks()
    assert str(caught.value).startswith(f"{base}: ")
    assert MISTAKES[text] in str(caught.value)


def test_changes_are_reported_by_key(base):
    recipe, without = read(base), read(base, "callbacks=false")
    assert changes_since(without.to_tables(), recipe) == ["callbacks.z", "callbacks.a"]
    assert changes_since(recipe.to_tables(), without) == ["callbacks.z", "callbacks.a"]
    stored = recipe.to_tables()
    del stored["callbacks"]["a"]["level"]  # as if the callback had gained the option since
    assert changes_since(stored, read(base, "callbacks.z.every=6")) == ["callbacks.z.every"]
    assert "level" not in stored["callbacks"]["a"]


def test_evaluation_imports_none(base):
    stored = Source("best.keras", base.parent, tomllib.loads(BASE + "[eval.env]\ncount = 2"))
    env, _ = read_for_evaluation(stored, [from_overrides({"env.kind": "gymnasium"}, "--set")])
    assert env.core.count == 2
    assert base.with_name("mine.py").resolve() not in references.imported


def test_a_missing_feature_names_both_plugins_and_those_that_have_it(base, install):
    install(
        "stranger",
        """
        from qtool.plugin import EpsilonGreedy, Network, hookimpl
        class Psychic(EpsilonGreedy):
            supported_features = ["telepathy"]
        class Medium(Network):
            required_features = {"exploration": ["telepathy"]}
        @hookimpl
        def qtool_exploration():
            return {"psychic": Psychic}
        @hookimpl
        def qtool_networks():
            return {"medium": Medium}
        """,
    )
    for needy in ("callbacks.x.kind=project/mine.py:Needy", "network.kind=medium"):
        pattern = r'(Needy|medium)` needs .*`telepathy`.*`linear`.* exploration\.kind to "psychic"'
        with pytest.raises(InputError, match=pattern):
            read(base, needy)
        assert read(base, needy, "exploration.kind=psychic").exploration.kind.provider == "stranger"
