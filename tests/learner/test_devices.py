"""Choosing between the CPU and a GPU. The CPU stands in for the GPU."""

import pytest

import qtool
from qtool.learner.backends import driver_class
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
