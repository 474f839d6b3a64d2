import math
import re
from dataclasses import replace
from itertools import pairwise

import keras
import numpy as np
import pytest
from gymnasium import spaces

import qtool
from qtool.learner.backends import driver_class
from qtool.learner.model import build_models
from qtool.plugin import Setup, Spaces
from qtool.recipe.tables import NetworkTable
from qtool_plugins.agents import Dqn
from qtool_plugins.networks import Cnn, ImpalaCnn, NatureCnn, _max_pool_to
from tests.helpers import QUICK, advance, env, make_loop

SPOT = {"env.id": env("Spot"), "env.kwargs": {"shape": [8, 6]}, "optimizer.learning_rate": 3e-3}
SMALL = {"kind": "cnn", "convolutions": [[4, 2, 2]], "hidden": [16]}


def setup_for(*shape):
    found = Spaces.from_gymnasium(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(6))
    return Setup(spaces=found, rng=np.random.default_rng(0), history=4)


def model_of(network, setup, core=None, **options):
    made = network(network.Options(**options), setup)
    return build_models(setup, made, Dqn(None, setup), NetworkTable(**core or {})).q


@pytest.mark.slow
def test_the_published_networks_have_their_published_sizes():
    def convolution(side, before, after):
        return side * side * before * after + after

    nature = convolution(8, 4, 32) + convolution(4, 32, 64) + convolution(3, 64, 64)
    nature += (7 * 7 * 64 + 1) * 512 + 513 * 6
    assert model_of(NatureCnn, setup_for(84, 84)).count_params() == nature == 1_687_206
    stages = [(4, 16), (16, 32), (32, 32)]
    impala = sum(convolution(3, a, b) + 4 * convolution(3, b, b) for a, b in stages)
    impala += (11 * 11 * 32 + 1) * 256 + 257 * 6
    assert model_of(ImpalaCnn, setup_for(84, 84)).count_params() == impala


def test_just_the_pictures_that_keras_cannot_convolve_are_refused(monkeypatch):
    options = NatureCnn.Options()
    assert not list(NatureCnn.misfits(options, setup_for(36, 36).spaces))
    assert model_of(NatureCnn, setup_for(36, 36)).output.shape == (None, 6)
    assert list(NatureCnn.misfits(options, setup_for(3, 36, 35).spaces))
    padded = NatureCnn.Options(padding=True)
    assert not list(NatureCnn.misfits(padded, setup_for(5, 5).spaces))
    monkeypatch.setattr(NatureCnn, "_too_small", lambda *_: ())
    try:
        shapes = [layer.output.shape for layer in model_of(NatureCnn, setup_for(36, 35)).layers]
    except ValueError as error:
        shapes = [(0,)] * bool(re.search("negative|zero", str(error)))
    assert any(0 in shape for shape in shapes)  # an older Keras makes an empty image


@pytest.mark.parametrize(("convolutions", "norms"), [(True, 3), (False, 1)])
def test_layer_norm_covers_the_convolutions_unless_told(convolutions, norms):
    model = model_of(Cnn, setup_for(12, 12), layer_norm=True, normalize_convolutions=convolutions)
    assert sum(isinstance(x, keras.layers.LayerNormalization) for x in model.layers) == norms


def test_mixed_precision_is_for_the_hidden_layers_alone():
    setup = replace(setup_for(12, 12), history=1)
    model = model_of(Cnn, setup, {"mixed_precision": True})
    computing = [layer.compute_dtype for layer in model.layers if layer.weights]
    assert computing == ["bfloat16"] * 3 + ["float32"]
    assert {weight.dtype for weight in model.weights} == {model.output.dtype} == {"float32"}
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.parametrize(
    "network",
    [
        SMALL | {"mixed_precision": True, "center_pictures": True, "noisy": True, "dueling": True},
        pytest.param(
            {"kind": "impala_cnn", "filters": [4], "hidden": [16]}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"kind": "nature_cnn", "padding": True, "layer_norm": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_they_learn_from_a_picture(network):
    overrides = SPOT | {"network": network, "train.steps": 800, "eval.episodes": 16}
    overrides["optimizer.learning_rate"] = {"start": 3e-3, "end": 0}
    run = qtool.train(
        QUICK, overrides=overrides | {"env.count": 4, "eval.env.count": 1}, quiet=True
    )
    picture = np.zeros((8, 6), np.uint8)
    picture[0, -1] = 255
    assert run.final_return == 1
    assert qtool.load(run.run_dir / "last.keras").q_values(picture) == pytest.approx(
        [1, 0], abs=0.2
    )


def test_convolutions_learn_the_same_inside_the_compiled_loop_that_a_gpu_gets(monkeypatch):
    def learned():
        advance(loop := make_loop(SPOT | {"network": SMALL, "replay.kind": "rollout"}), 100)
        return loop.learner.fused_updates, np.concatenate(
            loop.learner.q_model().get_weights(), None
        )

    one_by_one = learned()
    monkeypatch.setattr(driver_class(), "gpu_name", lambda *_: "Stand-in")
    fused = learned()
    assert (one_by_one[0], fused[0]) == (1, 8)
    np.testing.assert_allclose(one_by_one[1], fused[1], atol=1e-4)


def test_centring_subtracts_the_warm_ups_mean_frame_for_good():
    network = {"kind": "linear", "center_pictures": True, "picture_gain": 8}
    loop = make_loop(SPOT | {"network": network, "env.history": 2})
    advance(loop, 66)
    ring = loop.trainer.replay.ring
    mean = ring.frames["observation"][ring.is_step].mean(axis=0)
    advance(loop, 200)
    model = loop.learner.q_model()
    frames = np.random.default_rng(0).integers(256, size=(3, 2, 8, 6), dtype=np.uint8)
    seen = np.moveaxis((frames - mean) * 8 / 255, 1, -1).reshape(3, -1)
    kernel, bias = model.layers[-1].get_weights()
    assert mean.max() > 100
    np.testing.assert_allclose(model.predict_on_batch(frames), seen @ kernel + bias, atol=1e-4)


def test_a_warm_start_keeps_the_mean_frame_that_the_weights_were_learned_with():
    overrides = SPOT | {"network": {"kind": "linear", "center_pictures": True}, "train.steps": 100}
    first = qtool.train(QUICK, overrides=overrides, quiet=True).run_dir
    second = qtool.train(QUICK, overrides=overrides, init_from=first, seed=1, quiet=True).run_dir
    means = [
        keras.saving.load_model(run / "last.keras").get_weights()[0] for run in (first, second)
    ]
    assert means[0].any()
    np.testing.assert_array_equal(*means)


@pytest.mark.parametrize("setting", ["network.kind=impala_cnn", "network.center_pictures=true"])
def test_without_a_picture_they_are_refused(cli, setting):
    result = cli("train", QUICK, "--set", setting)
    assert (result.exit_code, "there is none in observation (4,)" in result.stderr) == (2, True)


@pytest.mark.parametrize(("side", "size"), [(11, 6), (7, 3), (2, 3), (5, 1)])
def test_adaptive_pooling_takes_the_maximum_of_each_window(side, size):
    images = np.float32(np.random.default_rng(0).normal(size=(2, side, side, 3)))
    given = keras.Input(images.shape[1:])
    model = keras.Model(given, _max_pool_to(size, _max_pool_to(size, given, 1), 2))
    edges = np.linspace(0, side, size + 1).round(9)
    windows = [slice(math.floor(a), math.ceil(b)) for a, b in pairwise(edges)]
    expected = [[images[:, y, x].max(axis=(1, 2)) for x in windows] for y in windows]
    found = keras.ops.convert_to_numpy(model(images))
    np.testing.assert_array_equal(found, np.moveaxis(expected, 2, 0))


@pytest.mark.filterwarnings("error:PyTorch cannot trace")
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.slow
def test_spectral_norm_holds_in_the_checkpoint_and_keeps_small_updates(is_mixed):
    network = {"kind": "impala_cnn", "filters": [4], "hidden": [], "pool_to": 2}
    network |= {"spectral_norm": True, "mixed_precision": is_mixed}
    settings = SPOT | {"network": network, "train.steps": 400, "optimizer.learning_rate": 1e-4}
    run = qtool.train(QUICK, overrides=settings | {"eval.every_steps": 0}, quiet=True)
    model = keras.saving.load_model(run.run_dir / "last.keras")
    wrappers = [x for x in model.layers if isinstance(x, keras.layers.SpectralNormalization)]
    kernels = [wrapper.layer.kernel.numpy().reshape(-1, 4) for wrapper in wrappers]
    assert [np.linalg.norm(kernel, 2) for kernel in kernels] == pytest.approx([1] * 4, abs=0.05)
    # Had it been written back in bfloat16, each weight would be within a step of such a number.
    rounded = keras.ops.convert_to_numpy(
        keras.ops.cast(keras.ops.cast(np.array(kernels), "bfloat16"), "float32")
    )
    assert np.abs(rounded - kernels).max() > 3e-4
