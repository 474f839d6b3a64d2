"""Tracing on PyTorch, which must give what the plain code gives."""

from pathlib import Path

import keras
import numpy as np
import pytest

import qtool
from tests.helpers import QUICK, advance, make_loop, outcome

pytestmark = pytest.mark.skipif(keras.backend.backend() != "torch", reason="only it is traced")

NETWORKS = """
from keras import layers

def dropout(inputs):
    return layers.Dropout(0.3)(layers.Dense(8)(inputs))

def seeded(inputs):
    return layers.GaussianNoise(0.3)(layers.Dense(8)(inputs))
"""


def weights_after(overrides):
    advance(loop := make_loop(overrides), 100)
    return np.concatenate([weight.ravel() for weight in loop.learner.q_model().get_weights()])


@pytest.mark.parametrize(
    "overrides",
    [
        {"agent.kind": "quantile", "network.noisy": True, "optimizer.weight_decay": 0.1},
        {"agent.kind": "c51", "network.memory": "gru", "replay.sequence_steps": 3},
    ],
)
def test_a_trace_gives_the_weights_that_the_plain_code_does(monkeypatch, recwarn, overrides):
    traced = weights_after(overrides)
    assert not any("cannot trace" in str(warning.message) for warning in recwarn)
    monkeypatch.setattr("qtool.learner.backends.torch_graphs.trace", None)
    with pytest.warns(qtool.QtoolWarning, match="cannot trace"):
        np.testing.assert_allclose(weights_after(overrides), traced, rtol=1e-4, atol=1e-6)


def test_repeats_constants_and_changes_in_place_keep_their_meaning():
    import torch

    from qtool.learner.backends.torch_graphs import trace

    def function(x, y):
        first, second = x * 2, x * 2
        first[0] += torch.arange(3.0)
        return [first, second, (y * 2).t().t().view(-1), y.t().clone().reshape(-1), y * 2.5]

    traced, is_random = trace(function, [torch.zeros(2, 3)] * 2)
    for _ in range(2):
        given = torch.rand(2, 3), torch.rand(2, 3)
        torch.testing.assert_close(list(traced(*given)), function(*given), rtol=0, atol=0)
    assert not is_random


def test_memory_is_reused_only_where_nothing_else_reads_it():
    import torch

    from qtool.learner.backends.torch_graphs import trace

    def function(x, y):
        doubled, tripled = x * 2, y * 3
        return [
            doubled.t(),
            doubled + 1,
            tripled[0] * 5,
            tripled,
            y - (x + 1).sqrt(),
            y[0] ** 2 + x,
        ]

    given = torch.rand(2, 3), torch.rand(2, 3)
    found = trace(function, given)[0](*(copies := [tensor.clone() for tensor in given]))
    torch.testing.assert_close([*found, *copies], [*function(*given), *given], rtol=0, atol=0)


@pytest.mark.parametrize(("network", "is_traced"), [("dropout", True), ("seeded", False)])
def test_a_random_layer_resumes_exactly_and_leaves_the_global_generator(
    network, is_traced, recwarn
):
    import torch

    Path("own.py").write_text(NETWORKS)
    overrides, before = {"network": {"kind": f"own.py:{network}"}}, torch.get_rng_state()
    start = qtool.train(QUICK, overrides=overrides | {"train.steps": 60}, quiet=True).run_dir
    overrides |= {
        "train.init_from": str(start),
        "train.warmup_steps": 20,
        "exploration.decay_steps": 100,
    }
    qtool.train(QUICK, out="whole", overrides=overrides, quiet=True)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    qtool.train(QUICK, out="parts", overrides=overrides | {"train.steps": 200}, quiet=True)
    qtool.resume("parts", overrides={"train.steps": 400}, quiet=True)
    assert outcome("parts")["last"] == outcome("whole")["last"]
    assert any("cannot trace" in str(warning.message) for warning in recwarn) != is_traced
