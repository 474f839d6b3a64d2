"""Choosing between the CPU and a GPU. The CPU stands in for the GPU."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

import qtool
from qtool.errors import Diverged
from qtool.learner.backends import driver_class
from qtool_plugins.environments.gymnasium import Gymnasium
from tests.helpers import QUICK, advance, env, make_loop

IMAGES = {"env.id": env("Spot"), "env.kwargs.shape": [8, 8, 3]}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, None),
        ({"train.device": "gpu"}, "Stand-in"),
        ({"network.hidden": [512, 512]}, "Stand-in"),
        (IMAGES, "Stand-in"),
        (IMAGES | {"train.device": "cpu"}, None),
    ],
)
def test_only_a_large_network_uses_the_gpu_unless_asked(monkeypatch, overrides, expected):
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: "Stand-in")
    assert make_loop(overrides).learner.gpu == expected


def test_the_results_are_the_same_beside_an_unused_gpu(monkeypatch):
    def totals():
        advance(loop := make_loop({}), 100)
        return loop.learner.metric_totals

    alone = totals()
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: "Stand-in")
    assert totals() == alone != {}


def test_a_gpu_that_is_asked_for_must_exist(monkeypatch):
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: None)
    with pytest.raises(qtool.InputError, match="finds no GPU"):
        qtool.train(QUICK, overrides={"train.device": "gpu"})


def test_a_gpu_is_waited_for_only_when_its_results_are_needed(monkeypatch):
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: "Stand-in")
    eager, lazy = (make_loop(IMAGES) for _ in range(2))
    eager.learner._may_leave_unread = False
    for loop in (eager, lazy):
        next(_ for _ in loop.run() if loop.progress.updates > 20)
    assert lazy.learner._unread is not None
    assert lazy.learner.metric_totals == eager.learner.metric_totals != {}
    batch = next(lazy.trainer.replay.batches([1], lazy.learner.q, lazy.progress))[1]
    lazy.learner.update_without_errors(replace(batch, rewards=batch.rewards * np.nan), 0.1)
    with pytest.raises(Diverged):
        lazy.learner.get_state()


@pytest.mark.slow
def test_large_weights_are_updated_in_place_with_the_same_results(monkeypatch):
    def state_after(is_real_time):
        monkeypatch.setattr(Gymnasium, "is_real_time", is_real_time)
        loop = make_loop(IMAGES | {"network.hidden": [400, 400]})
        advance(loop, 60)
        saved = deepcopy(loop.learner.get_state())
        advance(loop, 100)
        loop.learner.set_state(saved)
        advance(loop, 140)
        assert loop.learner._driver._large
        assert loop.learner._driver._in_place != is_real_time
        return np.concatenate([w.ravel() for w in loop.learner.q_model().get_weights()])

    np.testing.assert_allclose(state_after(False), state_after(True), atol=1e-5)
