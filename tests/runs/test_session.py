import json
import random
import tomllib

import numpy as np
import pytest

import qtool
from qtool.runs import checkpoint
from tests.helpers import QUICK, contents, env, rows, weights

pytestmark = pytest.mark.filterwarnings("ignore:The run ends before its first", "ignore:overflow")


def train(overrides=None, **arguments):
    overrides = {"network.hidden": [8], **(overrides or {})}
    return qtool.train(QUICK, overrides=overrides, quiet=True, **arguments)


def outcome(run):
    return (run.run_dir / "episodes.csv").read_bytes(), weights(run.run_dir / "last.keras").tolist()


@pytest.mark.every_backend
def test_a_seed_decides_the_run_and_evaluating_changes_nothing():
    first = train({"env.count": 2}, seed=3)
    assert outcome(qtool.train(first.run_dir / "recipe.toml", quiet=True)) == outcome(first)
    assert outcome(train({"env.count": 2, "eval.every_steps": 0}, seed=3)) == outcome(first)
    other = outcome(train({"env.count": 2}, seed=4))
    assert other[0] != outcome(first)[0]
    assert other[1] != outcome(first)[1]


@pytest.mark.every_backend
def test_the_global_random_number_generators_are_seeded_and_then_restored():
    random.seed(5)
    expected = random.Random(5).random()
    first = train({"env.id": env("GloballyRandom")})
    assert random.random() == expected
    assert outcome(train({"env.id": env("GloballyRandom"), "eval.every_steps": 0})) == outcome(
        first
    )


def test_the_run_folder():
    overrides = {"train.checkpoint_every_steps": 100, "train.keep_checkpoints": 2}
    run = train({"env.id": env("Truncated"), "train.report_every_steps": 40, **overrides})
    folder = run.run_dir
    assert sorted(path.relative_to(folder).as_posix() for path in folder.rglob("?*.*")) == [
        "best.keras",
        "checkpoints/step-000000000300.keras",
        "checkpoints/step-000000000400.keras",
        "episodes.csv",
        "evaluations.csv",
        "last.keras",
        "progress.csv",
        "recipe.toml",
        "run.json",
        "state/index.json",
        "values.csv",
    ]
    episodes = [
        [row[key] for key in ("step", "episode", "return", "length")]
        for row in rows(folder / "episodes.csv")
    ]
    assert episodes == [[str(5 * n), str(n), "5.0", "5"] for n in range(1, 81)]
    assert [row["step"] for row in rows(folder / "evaluations.csv")] == ["200", "400"]
    progress = rows(folder / "progress.csv")
    assert [int(row["step"]) for row in progress] == list(range(40, 401, 40))
    assert progress[0]["loss"] == ""
    assert float(progress[-1]["loss"]) > 0
    assert float(progress[0]["epsilon"]) == pytest.approx(1 - 0.95 * 40 / 80)
    assert tomllib.loads((folder / "recipe.toml").read_text("utf-8"))["backend"] == run.backend
    manifest = json.loads((folder / "run.json").read_text("utf-8"))
    assert (manifest["format"], manifest["result"]["updates"]) == (1, 350 // 16 * 8)
    assert 0 < run.seconds <= sum(run.timings.values())


def test_without_evaluation_the_best_is_the_last():
    run = train({"eval.every_steps": 0, "train.checkpoint_every_steps": 100})
    assert rows(run.run_dir / "evaluations.csv") == []
    assert (run.run_dir / "best.keras").read_bytes() == (run.run_dir / "last.keras").read_bytes()
    assert checkpoint.read_description(run.run_dir / "best.keras").steps == 400


@pytest.mark.parametrize(
    ("overrides", "reason", "steps", "solved"),
    [
        ({"train.episodes": 7}, "episodes", 35, None),
        ({"train.max_minutes": 1e-9}, "max_minutes", 1, None),
        ({"eval.stop_at": 5}, "stop_at", 200, 200),
        ({"eval.stop_at": 5.1}, "steps", 400, None),
        ({"train.solved_at": 5, "train.window_episodes": 30}, "steps", 400, 150),
    ],
)
def test_limits_and_goals(overrides, reason, steps, solved):
    run = train({"env.id": env("Truncated"), **overrides})
    assert (run.stop_reason, run.steps, run.solved_at_step) == (reason, steps, solved)


def test_a_goal_must_be_met_twice_in_a_row():
    overrides = {
        "env.id": env("ShortOrLong"),
        "eval": {"every_steps": 10, "episodes": 1, "stop_at": 21},
    }
    run = train(overrides, seed=3)
    by_step = {}
    for row in rows(run.run_dir / "evaluations.csv"):
        by_step.setdefault(int(row["step"]), []).append(float(row["mean"]))
    *earlier, last = by_step.values()
    assert (run.stop_reason, last, run.best_step) == ("stop_at", [21, 21], run.steps)
    assert [21, 1] in earlier
    assert [21, 21] not in earlier


def test_the_best_checkpoint_is_the_one_that_the_log_chose():
    run = train({"eval.every_steps": 40, "optimizer.learning_rate": 0.05})
    chosen = [row for row in rows(run.run_dir / "evaluations.csv") if row["best"] == "1"][-1]
    assert checkpoint.read_description(run.run_dir / "best.keras").steps == int(chosen["step"])
    assert (run.best_step, run.best_return) == (int(chosen["step"]), float(chosen["mean"]))


def test_a_run_is_never_overwritten_and_default_folders_are_numbered():
    brief = {"train.steps": 50}
    assert [train(brief).run_dir.name for _ in range(2)] == ["quick", "quick-2"]
    before = contents("runs/quick")
    with pytest.raises(qtool.InputError, match="never overwritten"):
        train(brief, out="runs/quick")
    assert before == contents("runs/quick")
    with pytest.raises(qtool.InputError, match="is a file"):
        train(brief, out="runs/quick/run.json/inside")


@pytest.mark.every_backend
@pytest.mark.parametrize("too_high", [1e30, 1e3])  # the second overflows the loss, but no weight
def test_divergence_keeps_the_last_good_checkpoint(too_high):
    rate = {"start": 1e-3, "end": too_high, "delay_steps": 250, "decay_steps": 0}
    optimizer = {"kind": "sgd", "learning_rate": rate, "clip_norm": False}
    saves = {"train.checkpoint_every_steps": 100, "train.updates": 1, "train.every_steps": 1}
    with pytest.raises(qtool.RunError, match="diverged"):
        train({"optimizer": optimizer, "agent.loss": "mse", **saves}, out="run")
    assert checkpoint.read_description(checkpoint.locate("run/last.keras")).steps == 200
    assert np.isfinite(weights("run/last.keras")).all()


def test_evaluation_must_keep_the_spaces():
    with pytest.raises(qtool.InputError, match=r"eval\.env has .* 3 actions"):
        train({"eval.env.id": "MountainCar-v0"})
