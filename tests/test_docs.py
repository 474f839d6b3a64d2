"""The manual names all that there is, and its examples run."""

import re
from pathlib import Path

import qtool
from qtool.plugin import registry
from qtool.recipe.kinds import SLOTS
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import SHIPPED
from qtool.recipe.tables import EvalTable, TrainTable
from tests.helpers import QUICK, rows


def page(name):
    return (Path(__file__).parents[1] / "docs" / name).read_text(encoding="utf-8")


def quoted(name):
    return set(re.findall(r"`([\w.-]+)`", page(name)))


def examples(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def test_every_core_key_is_listed_and_no_other():
    tables = {name: slot.core for name, slot in SLOTS.items()}
    tables |= {"train": TrainTable, "eval": EvalTable}
    keys = {f"{name}.{key}" for name, table in tables.items() for key in table.model_fields}
    listed = {word for word in quoted("recipes.md") if word.partition(".")[0] in tables}
    assert {word for word in listed if "." in word} == keys | {f"{name}.kind" for name in SLOTS}


def test_every_shipped_recipe_is_valid_and_listed():
    names = {read_recipe(path).name for path in SHIPPED.glob("*.toml")}
    assert "frozenlake" in names
    assert names <= quoted("recipes.md") & quoted("results.md")


def test_every_method_is_described():
    entries = [e for e in registry.installed() if e.category in ("replay", "exploration", "agents")]
    assert {entry.name for entry in entries} <= quoted("methods.md")


def test_every_logged_column_is_explained():
    goals = {"window_episodes": 5, "solved_at": 0, "stop_learning_at": 0}
    run = qtool.train(QUICK, overrides={"replay.kind": "prioritized", "train": goals}, quiet=True)
    columns = {column for log in run.run_dir.glob("*.csv") for column in rows(log)[0]}
    assert {"beta", "loss", "learning_stopped_at_step"} <= columns <= quoted("runs.md")


def test_the_example_plugin_trains(install):
    network, plugin = examples("plugins.md")
    install("sticky", plugin)
    Path("my_net.py").write_text(network, "utf-8")
    changes = {"env.id": "Taxi-v4", "env.count": 2, "exploration.kind": "sticky"}
    changes["network"] = {"kind": "my_net.py:build", "width": 32}
    assert qtool.train(QUICK, overrides=changes, quiet=True).steps == 400


def test_the_example_environment_gets_a_recipe_and_is_learned(cli):
    Path("my_env.py").write_text(*examples("environments.md"), "utf-8")
    cli("init", "my_env.py:Corridor")
    assert "Nothing wrong" in cli("check", "corridor.toml").stdout
    run = qtool.train("corridor.toml", overrides={"train.steps": 4000}, quiet=True)
    assert run.best_return > 0.9


def test_the_python_examples_run():
    qtool.train("frozenlake", overrides={"train.steps": 500, "eval.every_steps": 0}, quiet=True)
    names = {}
    for example in examples("runs.md"):
        exec(example, names)
    assert (names["q_values"].shape, names["run"].steps) == ((2, 4), 2000)
