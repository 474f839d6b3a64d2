"""A run that finds its own length."""

import json

import numpy as np
import pytest

import qtool
from qtool.training.curve import Curve, Point
from tests.helpers import QUICK, env, rows, sets

PATIENT = {"env.id": env("PaysTheAction"), "train.steps": False, "train.max_minutes": 5}
PATIENT |= {"eval.every_steps": 100, "eval.patience_steps": 500, "eval.episodes": 40}


def step_of_the_plateau(level, noise, seed, steps=2000):
    rng, curve = np.random.default_rng(seed), Curve(random=Point(0, 0, noise))
    for step in range(1, steps):
        curve.points.append(Point(step, level(step) + noise * rng.standard_normal(), noise))
        if step % 5 == 0 and curve.has_plateaued(20):
            return step
    return None


@pytest.mark.parametrize("noise", [0, 0.02, 0.05])
@pytest.mark.parametrize("seed", range(5))
def test_a_rise_is_followed_to_its_end_and_not_much_further(noise, seed):
    assert 100 < step_of_the_plateau(lambda step: min(step / 100, 1), noise, seed) <= 350


def test_it_waits_longer_while_nothing_beats_random_play():
    assert step_of_the_plateau(lambda step: 0, 0, 0) == 165
    assert step_of_the_plateau(lambda step: 1, 0, 0) == 25


def test_a_run_says_that_it_stopped_improving_and_resume_goes_on(cli):
    run = qtool.train(QUICK, overrides=PATIENT, out="run", quiet=True)
    assert (run.stop_reason, run.diagnosis) == ("plateau", [])
    result = cli("resume", "run", "--json")
    assert "Stopped improving after" in result.stderr
    assert "qtool resume run" in result.stderr
    assert json.loads(result.stdout)["steps"] == 2 * run.steps


@pytest.mark.parametrize(("terminates", "patience"), [(False, 500), (True, 2000)])
def test_a_run_waits_longer_while_longer_episodes_would_earn_more(terminates, patience):
    settings = PATIENT | {"env.id": env("Obstacle"), "env.kwargs.terminates": terminates}
    run = qtool.train(QUICK, overrides=settings, quiet=True)
    assert run.stop_reason == "plateau"
    assert patience < run.steps < patience + 1200


def test_resume_gives_a_run_that_ran_out_of_time_as_long_again(cli):
    settings = PATIENT | {"eval.patience_steps": 10**9, "train.max_minutes": 0.02}
    first = qtool.train(QUICK, overrides=settings, out="run", quiet=True)
    second = qtool.resume("run", quiet=True)
    assert first.stop_reason == second.stop_reason == "max_minutes"
    assert second.steps > first.steps
    assert second.seconds > 1.7 * first.seconds


def test_evaluations_keep_to_their_share_of_the_time(cli):
    costly = "eval.every_steps=10", "eval.episodes=2", "train.steps=6000", "eval.time_share=0.1"
    result = json.loads(cli("train", QUICK, "--json", *sets(*costly)).stdout)
    assert 1 < len(rows("runs/quick/evaluations.csv")) < 100
    assert result["timings"]["evaluation"] < 0.3 * sum(result["timings"].values())
