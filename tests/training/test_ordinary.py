"""Ordinary environments train as they are, without a wrapper."""

import keras
import numpy as np
import pytest

import qtool
from qtool.experience.records import Observations
from qtool.runs.folder import RunFolder
from qtool.runs.loading import load_model
from qtool.training.session import Session
from tests.envs import AnySpaces, Spot
from tests.helpers import QUICK, advance, env, make_loop, quick_recipe, rows

SLOW = pytest.mark.slow


def train(name, overrides):
    return qtool.train(QUICK, overrides={"env.id": env(name), **overrides}, quiet=True)


@pytest.mark.every_backend
@pytest.mark.parametrize("seed", [pytest.param(n, marks=SLOW if n > 5 else ()) for n in range(40)])
def test_any_spaces_train_and_the_checkpoint_gives_the_learners_values(seed, tmp_path):
    history = 1 + seed % 2
    overrides = {
        "env": {"id": env("AnySpaces"), "kwargs": {"seed": seed}, "count": 2, "history": history},
        "network": {"hidden": [8], "normalize_inputs": seed % 3 == 0, "dueling": seed % 5 == 0},
    }
    loop = make_loop(overrides)
    advance(loop, 100)
    Session(quick_recipe(overrides), loop, None, RunFolder(tmp_path), None, {}).saver.save_best()

    space, spaces = AnySpaces(seed).observation_space, loop.environment.spaces
    space.seed(seed)
    raw = [space.sample() for _ in range(history)]
    frames = spaces.stack([spaces.read(observation) for observation in raw])
    if history > 1:
        frames = {name: array[None] for name, array in frames.items()}
    expected = loop.learner.q(Observations(frames=frames))[0]
    assert loop.progress.updates
    assert expected.any()

    agent = qtool.load(tmp_path)
    for earlier in raw[:-1]:
        assert AnySpaces(seed).action_space.contains(agent.act(earlier))
    np.testing.assert_allclose(agent.q_values(raw[-1]), expected, atol=1e-4)
    model = keras.saving.load_model(tmp_path / "best.keras")
    inputs = frames if isinstance(model.input, dict) else frames["observation"]
    np.testing.assert_allclose(keras.ops.convert_to_numpy(model(inputs))[0], expected, atol=1e-4)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("kwargs", "channels"),
    [
        ({"shape": [3, 20, 14], "height_axis": 1}, 3),
        pytest.param({"shape": [20, 14, 3], "dtype": "float32"}, 3, marks=SLOW),
        pytest.param({"shape": [6, 6]}, 1, marks=SLOW),
        pytest.param({"shape": [1, 84, 84], "height_axis": 1}, 1, marks=SLOW),
        pytest.param({"shape": [3, 3, 2]}, None, marks=SLOW),
    ],
)
def test_an_image_of_any_layout_is_learned_from(kwargs, channels):
    run = train("Spot", {"env.kwargs": kwargs, "eval.episodes": 20, "train.steps": 600})
    assert run.best_return == 1
    model = keras.saving.load_model(run.run_dir / "best.keras")
    kernels = [w.shape for w in model.weights if len(w.shape) == 4]
    assert (kernels[0][2] if kernels else None) == channels
    assert model.input.shape[1:] == Spot(**kwargs).observation_space.shape


@pytest.mark.every_backend
@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("float32", 1)])
def test_bytes_and_floats_are_scaled_once(dtype, top):
    overrides = {"env.id": env("Spot"), "env.kwargs": {"shape": [6, 6], "dtype": dtype}}
    ones = {"kind": "linear", "initializer": "uniform", "initial_range": [1, 1]}
    learner = make_loop(overrides | {"network": ones}).learner
    white = Observations(frames={"observation": np.full((1, 6, 6), top, dtype)})
    np.testing.assert_allclose(learner.q(white), [[36, 36]], rtol=1e-5)


@pytest.mark.every_backend
def test_running_normalisation_finds_the_statistics_and_saves_them_in_the_checkpoint():
    run = train("FarFromZero", {"network.normalize_inputs": True, "eval.episodes": 20})
    model = load_model(run.run_dir / "last.keras")
    (layer,) = (layer for layer in model.layers if hasattr(layer, "moving_mean"))
    mean, variance = layer.get_weights()
    assert mean == pytest.approx([5000, 0], abs=0.5)
    assert np.sqrt(variance) == pytest.approx([2, 0.001], rel=0.2)
    assert run.final_return == 1


def test_the_old_gym_api_is_seeded_and_its_time_limit_is_a_truncation():
    tabular = {"network.kind": "linear", "optimizer": {"kind": "sgd", "learning_rate": 0.3}}
    settings = {"train": {"steps": 2000, "updates": 32, "target_sync_updates": 10}}
    run = train("OldGym", tabular | settings)
    assert qtool.load(run.run_dir).q_values(0).max() == pytest.approx(10, abs=0.01)
    assert {row["length"] for row in rows(run.run_dir / "episodes.csv")} == {"5"}


@pytest.mark.parametrize(
    "exploration",
    [
        pytest.param(kind, marks=() if kind == "boltzmann" else SLOW)
        for kind in ("boltzmann", "constant", "linear", "per_episode", "on_success", "ez_greedy")
    ],
)
def test_a_mask_for_each_dimension_may_be_all_false_at_the_end(exploration):
    tabular = {"network.kind": "linear", "optimizer": {"kind": "sgd", "learning_rate": 0.1}}
    assert train("MaskedByDimension", tabular | {"exploration.kind": exploration}).best_return == -2


def test_evaluation_can_have_other_settings():
    run = train("Endless", {"env.max_episode_steps": 4, "eval.env.max_episode_steps": 9})
    assert (run.mean_return, run.best_return) == (4, 9)
