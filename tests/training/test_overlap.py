"""Updates that are made while the environment steps."""

import threading
import time

import numpy as np
import pytest

import qtool
from tests.helpers import QUICK, advance, env, make_loop, rows

OVERLAP = {"train": {"overlap": True, "every_steps": 2, "updates": 1}, "env.count": 2}


def before(part, method, action):
    original = getattr(part, method)
    setattr(part, method, lambda *arguments: (action(), original(*arguments))[1])


def test_a_step_and_the_updates_of_the_one_before_are_under_way_together():
    advance(loop := make_loop(OVERLAP), 52)
    assert loop.progress.updates == 0
    both = threading.Barrier(2, timeout=20)
    before(loop.environment, "step", both.wait)
    before(loop.learner, "update_without_errors", both.wait)
    advance(loop, 62)
    assert loop.progress.updates == 5


def test_the_result_does_not_depend_on_which_is_slower():
    results = []
    for name, method in (("environment", "step"), ("learner", "update")):
        loop = make_loop(OVERLAP | {"replay.kind": "prioritized"})
        before(getattr(loop, name), method, lambda: time.sleep(0.003))
        advance(loop, 200)
        results.append(np.concatenate(loop.learner.q_model().get_weights(), axis=None))
    np.testing.assert_array_equal(*results)


def test_a_loss_that_diverges_on_the_other_thread_ends_the_run():
    wild = {"optimizer": {"kind": "sgd", "learning_rate": 1e12, "clip_norm": False}}
    with pytest.raises(qtool.RunError, match="diverged"):
        qtool.train(QUICK, overrides=OVERLAP | wild | {"agent.loss": "mse"}, quiet=True)


def test_evaluation_may_explore_without_changing_what_is_learned():
    world = {"env.id": env("PaysTheAction"), "eval.episodes": 200, "optimizer.learning_rate": 0.01}
    greedy, exploring = (
        qtool.train(QUICK, overrides=world | {"eval.epsilon": epsilon}, quiet=True)
        for epsilon in (0, 0.5)
    )
    assert exploring.final_return == pytest.approx(0.75 * greedy.final_return, rel=0.15)
    assert rows(greedy.run_dir / "episodes.csv") == rows(exploring.run_dir / "episodes.csv")
