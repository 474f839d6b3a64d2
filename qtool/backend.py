"""Choosing Keras's backend, which is fixed for a process once Keras is imported."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from typing import Any, Literal, get_args

from qtool.errors import InputError, suggest
from qtool.extras import require_packages

Backend = Literal["tensorflow", "jax"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

_OPTIONAL_TO_KERAS = ("cv2", "jax", "matplotlib", "scipy.signal", "sklearn")
_is_our_process = False


def claim_the_process() -> None:
    """No program around qtool will want Keras to plot, or to read sound, so it can start lean."""
    global _is_our_process
    _is_our_process = True


def is_installed(backend: str) -> bool:
    return find_spec(backend) is not None


def choose_backend(requested: str | None) -> Backend:
    """The requested backend, else the one in use, else KERAS_BACKEND's, else TensorFlow."""
    in_use = sys.modules["keras"].backend.backend() if "keras" in sys.modules else None
    name = requested or in_use or os.environ.get("KERAS_BACKEND") or "tensorflow"
    if name not in BACKENDS:
        origin = "" if requested else " (from KERAS_BACKEND)"
        raise InputError(f"qtool has no backend `{name}`{origin}. {suggest(name, BACKENDS)}")
    if in_use not in (None, name):
        raise InputError(
            f"Keras already runs on {in_use} in this process and cannot switch to {name}. "
            f"Start a new process, with KERAS_BACKEND={name}."
        )
    require_packages(f"The {name} backend", {name: name})
    return name


def prepare_for_keras(backend: Backend) -> None:
    """Whoever imports Keras from now on gets it, quietly, on a backend from `choose_backend`."""
    if "keras" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # On some CPUs oneDNN announces itself at any level, and the updates are XLA's work anyway.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Else either takes most of a GPU's memory, and a second run finds none.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextmanager
def if_keras_is_imported(requested: object) -> Iterator[None]:
    """Code in the block that imports Keras gets this backend. If none does, nothing is chosen."""
    before = dict(os.environ)
    with suppress(InputError):  # whoever needs the backend will say what is wrong with it
        prepare_for_keras(choose_backend(requested if isinstance(requested, str) else None))
    changed = {name for name in os.environ if os.environ[name] != before.get(name)}
    try:
        yield
    finally:
        for name in () if "keras" in sys.modules else changed:
            os.environ.pop(name, None)
            os.environ.update({name: before[name]} if name in before else {})


def start_keras(backend: Backend) -> None:
    """It takes seconds."""
    prepare_for_keras(backend)
    if backend == "jax":
        import jax

        # Each update's result is needed at once, so handing it to another thread only adds delay.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    with _lean_imports() if _is_our_process and "keras" not in sys.modules else nullcontext():
        import keras  # noqa: F401


@contextmanager
def _lean_imports() -> Iterator[None]:
    """Keras imports these if it can, which takes seconds. Anyone may import them afterwards."""
    hidden: dict[str, Any] = {name: None for name in _OPTIONAL_TO_KERAS if name not in sys.modules}
    sys.modules.update(hidden)
    gc.disable()  # what an import makes is there to stay, so searching it for garbage is in vain
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            sys.modules.pop(name, None)
