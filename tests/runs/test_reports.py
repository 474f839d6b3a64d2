"""What a run reports, on an environment where all of it can be counted by hand."""

import numpy as np
import pytest

import qtool
from qtool.runs import checkpoint
from tests.helpers import QUICK, env, rows, weights


def train(overrides):
    base = {"env.id": env("WinLoseDraw"), "network.kind": "linear", "train.window_episodes": 4}
    return qtool.train(QUICK, overrides=base | overrides, quiet=True)


def figures(run):
    return [
        {name: float(value) for name, value in row.items() if value}
        for row in rows(run.run_dir / "progress.csv")
    ]


def test_reports_and_saves_by_episodes():
    every = {"report_every_episodes": 30, "checkpoint_every_episodes": 60, "keep_checkpoints": 9}
    run = train({"train": {"episodes": 150, "window_episodes": 4, **every}})
    assert [row["episodes"] for row in figures(run)] == [30, 60, 90, 120, 150]
    saved = sorted((run.run_dir / "checkpoints").iterdir())
    assert [checkpoint.read_description(path).steps for path in saved] == [120, 240]
    expected = {
        "mean_return": -1 / 4 + 1 / 4 + 0,  # the window holds a draw, a win, a loss and a draw
        "std_return": np.std([0, 1, -1, 0]),
        "best_mean_return": 1 / 4,
        "mean_length": (3 + 1 + 2 + 3) / 4,
        "success_rate": 1 / 4,
        "successes": 50,
        "failures": 50,
        "replay_size": 300,
    }
    assert {name: figures(run)[-1][name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["uniform", "sweep", "lambda_cache", "prioritized", "episodes"])
def test_successes_and_failures_are_counted_among_the_samples(kind):
    options = {"prioritized": {"alpha": 0}, "episodes": {"window_steps": 3}}.get(kind, {})
    run = train({"replay": {"kind": kind, **options}, "env.count": 2, "train.updates": 32})
    last = figures(run)[-1]
    if kind != "episodes":
        assert last["sampled_steps"] == run.updates * 16
    for name in ("sampled_successes", "sampled_failures"):  # each is one step in six
        assert last[name] / last["sampled_steps"] == pytest.approx(1 / 6, abs=0.03)


def test_learning_stops_at_a_mean_and_play_goes_on():
    goal = {"window_episodes": 40, "solved_at": 0, "stop_learning_at": 0}
    run, brief = (
        train({"train": {**goal, "steps": steps}, "exploration.kind": "constant"})
        for steps in (400, 100)
    )
    assert (run.solved_at_episode, run.solved_at_step, run.learning_stopped_at_step) == (40, 79, 79)
    assert (run.steps, run.updates) == (400, 8)
    assert figures(run)[-1]["solved_at_episode"] == 40
    assert np.array_equal(*(weights(r.run_dir / "last.keras") for r in (run, brief)))


def test_a_random_baseline_comes_first_and_greedy_play_last():
    evaluation = {"episodes": 200, "final_episodes": 7}
    run = train({"env.id": env("PaysTheAction"), "eval": evaluation, "agent.gamma": 0})
    assert run.random_return == figures(run)[0]["random_return"] == pytest.approx(0.5, abs=0.1)
    final = rows(run.run_dir / "evaluations.csv")[-1]
    assert (final["step"], final["episodes"], run.final_return) == ("400", "7", 1)


def test_without_evaluation_there_is_neither():
    run = train({"eval": {"every_steps": 0, "final_episodes": 7}})
    assert (run.random_return, run.final_return) == (None, None)
    assert "evaluation" not in run.timings
