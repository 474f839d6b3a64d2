import json
import tomllib
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from qtool.recipe.reader import read_recipe
from qtool.recipe.schema import recipe_schema
from qtool.recipe.sources import from_overrides, shipped_recipes
from tests.helpers import quick_recipe


@cache
def validator():
    Draft7Validator.check_schema(schema := recipe_schema())
    return Draft7Validator(schema)


@pytest.mark.parametrize("path", shipped_recipes().values(), ids=shipped_recipes())
def test_a_shipped_recipe_fits_as_written_and_as_resolved(path):
    validator().validate(tomllib.loads(path.read_text("utf-8")))
    validator().validate(read_recipe(path).to_tables())


@pytest.mark.parametrize(
    "changes",
    [
        {"train.steps": 1e5, "agent.gamma": 1, "optimizer.clip_norm": False},
        {"train.warmup_steps": "20%", "train.random_shift": 2, "env.reward_clip": True},
        {"optimizer.learning_rate": [[0, 1e-3], ["80%", 1e-4]], "optimizer.kind": "RMS_prop"},
        {"env.wrappers": ["gymnasium.wrappers:FlattenObservation"], "env.action_cost": [0, 1]},
        {"replay.kind": "qtool:prioritized", "replay.beta": 0.5},
    ],
)
def test_what_qtool_takes_fits(changes):
    quick_recipe(changes)
    validator().validate(from_overrides(changes, "").tables)


@pytest.mark.parametrize(
    "changes",
    [
        {"agent.gammas": 0.9},
        {"agent.gamma": 2},
        {"agent.loss": "hubber"},
        {"agent.atoms": 51},
        {"agent.atom": 51, "extends": "cartpole"},
        {"replay.kind": "uniform", "replay.alpha": 0.5},
        {"replay.kind": "prioritised"},
        {"train.steps": "many"},
        {"train.warmup_steps": "20"},
        {"optimizer.learning_rate": {"strat": 1}},
        {"network.hidden": 64},
        {"netwrok.kind": "mlp"},
    ],
)
def test_a_mistake_does_not(changes):
    assert not validator().is_valid(from_overrides(changes, "").tables)


def test_the_kind_may_be_inherited_or_the_users_own():
    validator().validate({"extends": "cartpole-rainbow", "agent": {"atoms": 11}})
    validator().validate({"network": {"kind": "net.py:build", "anything": 1}})


def test_the_command_prints_or_writes_it_with_the_help(cli):
    printed = json.loads(cli("schema").stdout)
    assert "#:schema ./r.json" in cli("schema", "-o", "r.json").stdout
    assert printed == json.loads(Path("r.json").read_text("utf-8"))
    assert "discount" in printed["properties"]["agent"]["properties"]["gamma"]["description"]
    assert cli("schema", "-o", "recipe.toml").exit_code == 2
