"""Observations as people give them, and guesses that must not change a result in silence."""

import json
import tomllib
from pathlib import Path

import pytest

import qtool
from qtool.acting.environments import make_environment
from qtool.plugin import Progress, Schedule
from tests.helpers import QUICK, env, quick_recipe, rows, sets, theirs


def train(name, **overrides):
    return qtool.train(QUICK, overrides={"env.id": name, **overrides}, quiet=True)


def init(cli, env_id):
    assert cli("init", env_id, "-o", "it.toml").exit_code == 0
    return tomllib.loads(Path("it.toml").read_text("utf-8"))


def findings(cli, recipe, *settings):
    result = cli("check", recipe, "--json", "--no-timing", *sets(*settings))
    assert result.exit_code == 0
    return {found["name"]: found["message"] for found in json.loads(result.stdout)["findings"]}


@pytest.mark.parametrize("case", ["bare", "past_the_end", "none", "short", "nan"])
def test_an_observation_with_one_reading_is_learned_from(case):
    assert train(theirs("gives"), **{"env.kwargs.case": case}).best_return == 3


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"case": "long"}, r"In `reset`.*spaces.Box\(0, 9, \(3,\), np.float32\)"),
        ({"case": "none", "truncates": True}, r"At step 3 .* is None.*terminated=True"),
        ({"case": "past_the_end", "truncates": True}, r"At step 3 .*spaces.Discrete\(4\)"),
    ],
)
def test_an_ambiguous_one_gets_the_step_and_the_fix(kwargs, words):
    with pytest.raises(qtool.RunError, match=words):
        train(theirs("gives"), **{"env.kwargs": kwargs})


@pytest.mark.parametrize(
    ("case", "words"),
    [("text", "`task` is text, and is left out"), ("just_outside", "observation.1. was 1.0004")],
)
def test_check_and_train_give_the_same_warning(cli, case, words):
    with pytest.warns(qtool.QtoolWarning, match=words) as caught:
        assert train(theirs("gives"), **{"env.kwargs.case": case}).best_return == 3
    found = findings(cli, QUICK, f"env.id={theirs('gives')}", f"env.kwargs.case={case}")
    assert str(caught.pop(qtool.QtoolWarning).message) in found.values()


def test_a_guessed_time_limit_leaves_a_survivor_its_score_and_a_cut_is_counted(cli):
    assert "no limit" not in str(init(cli, theirs("Balance")))
    brief = sets("train.steps=2000", "eval.every_steps=100%", "eval.episodes=2")
    assert "mean return 700 over 2 greedy episodes, " in cli("train", "it.toml", *brief).stdout
    result = cli("eval", "runs/it", "--trust", "--json", "--episodes", 2)
    assert [json.loads(result.stdout)[key] for key in ("mean", "cut_off")] == [700, 0]
    limited = sets("env.max_episode_steps=50")
    result = cli("eval", "runs/it", "--trust", "--episodes", 3, *limited)
    assert "cut off 3 episodes, at env.max_episode_steps = 50" in " ".join(result.stdout.split())
    assert "(2 cut off by the time limit)" in cli("train", "it.toml", *brief, *limited).stdout
    assert rows("runs/it-2/evaluations.csv")[-1]["cut_off"] == "2"


@pytest.mark.parametrize(
    ("table", "threshold"),
    [
        ({"id": "CartPole-v1"}, 475),
        ({"id": theirs("flattened_pole")}, 475),
        ({"id": theirs("car_in_cents")}, None),
        ({"id": "CartPole-v1", "max_episode_steps": 2000}, None),
        ({"id": "CartPole-v1", "kwargs": {"sutton_barto_reward": True}}, None),
        (
            {
                "id": "MountainCar-v0",
                "wrappers": [{"id": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": 0}}],
            },
            None,
        ),
    ],
)
def test_the_registrys_threshold_holds_only_for_the_registered_task(table, threshold):
    assert make_environment(quick_recipe({"env": table}).env).solved_return == threshold


def test_a_goal_that_random_play_meets_is_pointed_out():
    with pytest.warns(qtool.QtoolWarning, match="already meets eval.stop_at"):
        train("CartPole-v1", **{"eval.stop_at": 5})


@pytest.mark.slow
def test_a_rescaled_reward_is_learned(cli):
    tables = init(cli, theirs("car_in_cents"))
    assert "success_return" not in tables["env"]
    assert "stop_at" not in tables["eval"]
    run = qtool.train("it.toml", overrides={"eval.stop_at": -1.25}, quiet=True)
    assert run.best_return > -1.3


@pytest.mark.slow
def test_a_faint_image_is_warned_of_and_init_strengthens_it(cli):
    assert "picture_gain = 300" in findings(cli, QUICK, f"env.id={theirs('Dim')}")["input_scale"]
    init(cli, theirs("Dim"))
    assert findings(cli, "it.toml") == {}
    brief = {"train.steps": 800, "eval.every_steps": "100%"}
    assert qtool.train("it.toml", overrides=brief, quiet=True).best_return == 1


@pytest.mark.parametrize(
    ("table", "is_defined"),
    [
        ({"id": "CartPole-v1"}, False),
        ({"id": "CartPole-v1", "success_return": 15}, True),
        ({"id": "Blackjack-v1"}, True),
        ({"id": "FrozenLake-v1", "kwargs": {"reward_schedule": [0, -1, 0]}}, False),
        ({"id": env("TenThrice")}, True),
    ],
)
def test_a_success_rate_is_shown_only_where_it_is_defined(cli, table, is_defined):
    folder = qtool.train(QUICK, overrides={"env": table, "eval.episodes": 30}, quiet=True).run_dir
    cells = [rows(folder / f"{log}.csv")[-1]["success_rate"] for log in ("progress", "evaluations")]
    assert list(map(bool, cells)) == [is_defined] * 2
    assert ("success" in cli("eval", folder, "--trust", "--episodes", 30).stdout) == is_defined


@pytest.mark.slow
def test_a_slow_environment_trains_within_its_minutes():
    settings = {"train.max_minutes": 0.2, "train.steps": 100_000, "train.warmup_steps": 1000}
    with pytest.warns(qtool.QtoolWarning) as caught:
        run = train(theirs("SlowEcho"), **settings, **{"eval.episodes": 100})
    said = " ".join(str(warning.message) for warning in caught)
    assert "train.warmup_steps is lowered" in said
    assert "exploration.decay_minutes = 0.04" in said
    assert run.updates > 0
    assert run.final_episodes < 100


def test_a_schedule_follows_the_clock():
    schedule = Schedule(start=1, end=0, decay_minutes=2, decay_steps=10)
    assert [schedule.at(Progress(steps=99, seconds=s)) for s in (0, 30, 999)] == [1, 0.75, 0]
    clock = {"train.max_minutes": 0.01, "exploration": {"decay_minutes": 1e-5, "end": 0.25}}
    run = train("CartPole-v1", **clock, **{"train.steps": 10**9, "eval.every_steps": 0})
    assert rows(run.run_dir / "progress.csv")[-1]["epsilon"] == "0.25"


def test_a_schedule_that_the_clock_cuts_short_is_named_with_its_fix(cli):
    settings = "train.max_minutes=0.01", "train.steps=1000000000", "eval.every_steps=0"
    fix = "set exploration.decay_minutes = 0.002."
    assert fix in findings(cli, QUICK, *settings)["schedule"]
    assert findings(cli, QUICK, *settings, "exploration.decay_minutes=0.002") == {}
    result = cli("train", QUICK, *sets(*settings, "train.warmup_steps=0", "train.every_steps=1"))
    assert fix in result.stderr
