"""Environments whose instances are not independent, or of which there can be only one."""

import json
import tomllib
import warnings
from pathlib import Path

import pytest

import qtool
from qtool.plugin import Callback, import_reference
from qtool.training.preflight import preflight
from tests.helpers import QUICK, outcome, quick_recipe, rows, sets, theirs

TABLE = {"network.kind": "linear", "optimizer": {"kind": "sgd", "learning_rate": 0.3}}


@pytest.fixture(autouse=True)
def _no_connections():
    import_reference(theirs("CONNECTIONS")).clear()


def settled(name, **env):
    """Return whether a run would use a single instance, and its count."""
    with (
        warnings.catch_warnings(action="ignore"),
        preflight(quick_recipe({"env": {"id": theirs(name), **env}})) as checked,
    ):
        is_single = checked.evaluator.environment is checked.environment
        return is_single, checked.recipe.env.core.count


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("EchoOnOneBoard", {}),
        ("the_echo", {}),
        ("EchoByConnection", {}),
        ("EchoByConnection", {"lazily": True}),
        ("EchoByConnection", {"releases": False}),
    ],
)
def test_one_instance_is_used(name, kwargs, count):
    assert settled(name, kwargs=kwargs, count=count) == (True, 1)


@pytest.mark.parametrize("name", ["Echo", "EchoByGlobalGenerator", "EchoUnseeded"])
def test_independent_instances_are_left_as_they_are(name):
    assert settled(name, count=4) == (False, 4)


@pytest.mark.parametrize("levels", [2, 3, 4, 5, 6])
def test_an_environment_that_cycles_through_levels_is_left_as_it_is(levels):
    assert settled("Levels", kwargs={"levels": levels}, count=4) == (False, 4)


def test_the_recipe_has_the_last_word():
    assert settled("EchoOnOneBoard", count=4, single_instance=False) == (False, 4)
    assert settled("Echo", count=4, single_instance=True) == (True, 1)


def test_the_test_takes_no_instance_away_and_too_many_are_explained():
    assert settled("EchoByConnection", kwargs={"most": 2}) == (False, 1)
    with pytest.raises(ConnectionError, match=r"opening 4 instances.*env.single_instance"):
        settled("EchoByConnection", kwargs={"most": 2}, count=4)


@pytest.mark.slow
def test_one_for_each_process_can_still_run_in_workers():
    assert settled("EchoByConnection", count=2, workers=2) == (False, 2)


def test_a_shared_game_is_learned_from_whole_episodes_and_resumes_exactly():
    settings = TABLE | {"env.id": theirs("EchoOnOneBoard"), "env.count": 8, "eval.every_steps": 100}
    with pytest.warns(qtool.QtoolWarning, match="not independent"):
        run = qtool.train(QUICK, overrides=settings, out="whole", quiet=True)
    assert run.best_return == 6
    assert [row["length"] for row in rows("whole/episodes.csv")] == ["6"] * (400 // 6)
    assert [row["step"] for row in rows("whole/evaluations.csv")] == ["102", "204", "306", "400"]
    assert tomllib.loads(Path("whole/recipe.toml").read_text())["env"]["single_instance"]

    class Crash(Callback):
        every_steps = 203  # while an evaluation is waiting for the episode's end

        def on_interval(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        qtool.train("whole/recipe.toml", out="parts", quiet=True, callbacks=[Crash()])
    with warnings.catch_warnings(action="ignore"):
        qtool.resume("parts", quiet=True)
    assert outcome("parts") == outcome("whole")


@pytest.mark.parametrize(
    ("name", "is_single"),
    [
        ("EchoOnOneBoard", True),
        ("EchoByConnection", True),
        ("EchoUnseededOnOneBoard", True),
        ("EchoUnseeded", False),
    ],
)
def test_init_and_check_notice(cli, name, is_single):
    assert cli("init", theirs(name), "-o", "echo.toml").exit_code == 0
    env = tomllib.loads(Path("echo.toml").read_text("utf-8"))["env"]
    assert (env.get("single_instance", False), env["count"]) == (is_single, 1 if is_single else 16)
    for recipe, is_warned in (("echo.toml", False), (QUICK, is_single)):
        result = cli("check", recipe, "--json", *sets(f"env.id={theirs(name)}"))
        names = [finding["name"] for finding in json.loads(result.stdout)["findings"]]
        assert (result.exit_code, "instances" in names) == (0, is_warned)
