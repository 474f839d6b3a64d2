import keras
import pytest

from tests.helpers import python

LEAN_START = """
import sys
from qtool.backend import choose_backend, allow_lean_imports, start_keras
allow_lean_imports()
start_keras(choose_backend(None))
print([name for name in ("keras", "matplotlib", "scipy.signal") if name in sys.modules])
import gc, matplotlib
print(gc.isenabled())
"""


@pytest.mark.both_backends
def test_a_command_starts_keras_without_its_optional_imports_and_leaves_them_importable():
    result = python("-c", LEAN_START)
    assert result.stdout.splitlines() == ["['keras']", "True"], result.stderr


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="a setting of JAX's")
def test_jax_computes_on_the_calling_thread():
    import jax

    assert jax.config.values["jax_cpu_enable_async_dispatch"] is False
