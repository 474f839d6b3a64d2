import os
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from qtool.backend import _keep_compilations
from qtool.learner.forward import q_function_of
from tests.helpers import OWN_PARTS, advance, env, make_loop, python

PICTURES = {"env.id": env("Spot"), "env.kwargs.shape": [8, 8, 3]}
LEAN_START = """
import sys
from qtool.backend import choose_backend, allow_lean_imports, start_keras
allow_lean_imports()
start_keras(choose_backend(None))
print([name for name in ("keras", "matplotlib", "scipy.signal") if name in sys.modules])
import gc, matplotlib
print(gc.isenabled())
"""


@pytest.mark.every_backend
def test_a_command_starts_keras_without_its_optional_imports_and_leaves_them_importable():
    result = python("-c", LEAN_START)
    assert result.stdout.splitlines() == ["['keras']", "True"], result.stderr


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="a setting of JAX's")
def test_jax_computes_on_the_calling_thread():
    import jax

    assert jax.config.values["jax_cpu_enable_async_dispatch"] is False


@contextmanager
def unusual_settings():
    """Set what a keras.json can set."""
    config, policy = keras.config, keras.config.dtype_policy()
    config.set_image_data_format("channels_first")
    config.set_floatx("float16")
    config.set_dtype_policy("float16")
    config.set_epsilon(0.5)
    try:
        yield
        found = config.image_data_format(), config.floatx(), config.dtype_policy().name
        assert (*found, config.epsilon()) == ("channels_first", "float16", "float16", 0.5)
    finally:
        config.set_image_data_format("channels_last")
        config.set_floatx("float32")
        config.set_dtype_policy(policy)
        config.set_epsilon(1e-7)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    "overrides",
    [
        {**PICTURES, "network.kind": f"{OWN_PARTS}:convolutional"},
        pytest.param(PICTURES, marks=pytest.mark.slow),
        pytest.param({"env.id": "MountainCar-v0"}, marks=pytest.mark.slow),
    ],
)
def test_the_users_keras_settings_have_no_effect_and_are_kept(overrides):
    def trained():
        advance(loop := make_loop(overrides), 70)
        seen, model = loop.environment.observe(np.arange(1)).observations, loop.learner.q_model()
        return [*model.get_weights(), loop.learner.q(seen), q_function_of(model)(seen)]

    expected = trained()
    with unusual_settings():
        found = trained()
    for ours, theirs in zip(expected, found, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


WITHOUT = """
import os, sys
os.environ.pop("KERAS_BACKEND", None)
sys.modules.update(dict.fromkeys(sys.argv[1:]))
from qtool.backend import choose_backend
print(choose_backend(None))
choose_backend("tensorflow")
"""


def test_without_the_default_backend_another_is_used():
    assert python("-c", WITHOUT).stdout == "tensorflow\n"
    result = python("-c", WITHOUT, "tensorflow")
    assert result.stdout == "jax\n"
    assert "pip install tensorflow\nOr use --backend jax." in result.stderr


@pytest.mark.every_backend
@pytest.mark.parametrize(
    "shapes", [((3, 3), (3, 1)), ((3, 3, 1), (3, 1, 1)), ((2, 3, 1), (3,)), ((3, 3), (3,))]
)
def test_an_addition_broadcasts_as_in_numpy(shapes):
    first, second = (np.random.default_rng(0).random(shape, "float32") for shape in shapes)
    total = keras.ops.convert_to_numpy(keras.ops.add(first, second))
    np.testing.assert_array_equal(total, first + second, strict=True)


def test_jaxs_cache_is_the_users_own_and_forgets_old_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = SimpleNamespace(update=(settings := {}).__setitem__)
    _keep_compilations(config)
    folder = Path(settings["jax_compilation_cache_dir"])
    assert folder.is_relative_to(tmp_path)
    for name, days in (("old-cache", 8), ("new-cache", 6)):
        (folder / name).touch()
        os.utime(folder / name, (time.time() - days * 86_400,) * 2)
    _keep_compilations(config)
    assert [file.name for file in folder.iterdir()] == ["new-cache"]
    monkeypatch.setenv("XDG_CACHE_HOME", "here")
    settings.clear()
    _keep_compilations(config)
    assert (settings, Path("here").exists()) == ({}, False)
