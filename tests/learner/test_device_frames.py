"""JAX's CPU stands in for a GPU: the arrays and the calls are the same."""

import keras
import numpy as np
import pytest

import qtool
from qtool.learner.backends import driver_class
from qtool_plugins.replay.transitions import Uniform
from tests.helpers import QUICK, REPOSITORY, advance, env, make_loop, outcome
from tests.play import Played

pytestmark = pytest.mark.skipif(keras.backend.backend() != "jax", reason="only JAX keeps frames")
IMAGES = {
    "env": {"id": env("Spot"), "kwargs": {"shape": [8, 6]}, "count": 3, "history": 2},
    "network": {"kind": "cnn", "convolutions": [[2, 2, 2]], "hidden": []},
    "replay.capacity": 90,
    "train": {"steps": 201, "every_steps": 2, "updates": 1, "report_every_steps": 50},
    "eval.every_steps": 0,
    "exploration.kind": "constant",
}


@pytest.fixture
def room(monkeypatch):
    from qtool.learner.backends import jax_driver

    return lambda size: monkeypatch.setattr(jax_driver, "room_for_frames", lambda _: size)


@pytest.mark.parametrize("seed", range(4))
def test_the_copy_follows_the_ring_however_seldom_it_is_asked(seed):
    from qtool.learner.backends.jax_driver import DeviceFrames

    played = Played(seed, Uniform, {})
    ring = played.replay.ring
    copy = DeviceFrames(ring)
    for rounds in [1, 1, 0, 2, 1, 5, 100, 1, 1, 3, 1, 40]:
        played.play(rounds)
        taken = copy.take(np.arange(ring.size))
        np.testing.assert_array_equal(taken["observation"], ring.frames["observation"])


@pytest.mark.parametrize(
    "changes",
    [
        {"train.random_shift": 1},
        pytest.param({"replay.kind": "lambda_cache"}, marks=pytest.mark.slow),
        pytest.param(
            {
                "replay.kind": "prioritized",
                "network.memory": "gru",
                "replay.sequence_steps": 4,
                "replay.beta": 0.5,
            },
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"replay.kind": f"{REPOSITORY}/qtool/scaffold/templates/replay.py:MyReplay"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_on_it_resumes_to_the_same_result_as_one_without(room, monkeypatch, changes):
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: "Stand-in")  # so K is above 1
    overrides = IMAGES | changes
    assert qtool.train(QUICK, out="host", overrides=overrides, quiet=True).device == "Stand-in"
    room(10**6)
    qtool.train(QUICK, out="device", overrides=overrides | {"train.steps": 150}, quiet=True)
    qtool.resume("device", overrides={"train.steps": 201}, quiet=True)
    assert outcome("device") == outcome("host")


@pytest.mark.parametrize(
    ("size", "changes", "is_used"),
    [(96 * 48, {}, True), (96 * 48 - 1, {}, False), (10**6, {"replay.on_device": False}, False)],
)
def test_it_is_used_if_it_fits(room, recwarn, size, changes, is_used):
    room(size)
    assert make_loop(IMAGES | changes).trainer.replay.ring.is_on_device == is_used
    assert any("no room" in str(warning.message) for warning in recwarn) == (size < 96 * 48)


def test_any_number_of_rows_is_padded_to_one_shape(room, monkeypatch):
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: "Stand-in")
    room(10**6)
    advance(loop := make_loop(IMAGES | {"network.noisy": True, "agent.kind": "iqn"}), 9)
    ring, q = loop.trainer.replay.ring, loop.learner.q
    together = q(ring.observations(np.arange(5)))
    np.testing.assert_allclose(q(ring.observations(np.arange(1))), together[:1], atol=1e-6)
    assert len(loop.learner._driver._forwards) == 1
