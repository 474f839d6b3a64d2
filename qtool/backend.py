"""Choosing Keras's backend, which is fixed once Keras is imported, and Keras's other settings."""

import atexit
import gc
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

from qtool.errors import InputError, MissingPackage, suggest
from qtool.extras import release_of, require_packages
from qtool.private_apis import correct_an_old_keras_addition

Backend = Literal["tensorflow", "jax", "torch"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

_OPTIONAL_TO_KERAS = ("cv2", "jax", "matplotlib", "scipy.signal", "sklearn")
_is_alone = False
_CACHE_SECONDS = 7 * 24 * 3600
_KERAS_SETTINGS = {"image_data_format": "channels_last", "floatx": "float32", "epsilon": 1e-7}
_keras_settings_lock = threading.RLock()  # a real-time run compiles on another thread


def allow_lean_imports() -> None:
    """Let Keras start without its optional imports, and JAX keep its compiled programs on disk.

    Only for processes that run qtool alone.
    """
    global _is_alone
    _is_alone = True


def is_installed(backend: str) -> bool:
    return find_spec(backend) is not None


def choose_backend(requested: str | None) -> Backend:
    """Return the requested backend, else the one in use, KERAS_BACKEND or the first installed."""
    in_use = sys.modules["keras"].backend.backend() if "keras" in sys.modules else None
    named = requested or in_use or os.environ.get("KERAS_BACKEND")
    name = named or next(filter(is_installed, BACKENDS), BACKENDS[0])
    if name not in BACKENDS:
        origin = "" if requested else " (from KERAS_BACKEND)"
        raise InputError(f"qtool has no backend `{name}`{origin}. {suggest(name, BACKENDS)}")
    if in_use not in (None, name):
        raise InputError(
            f"Keras already runs on {in_use} in this process and cannot switch to {name}. "
            f"Start a new process, with KERAS_BACKEND={name}."
        )
    try:
        require_packages(f"The {name} backend", {name: name})
    except MissingPackage as error:
        other = next(filter(is_installed, BACKENDS), None)
        raise MissingPackage(f"{error}" + f"\nOr use --backend {other}." * bool(other)) from None
    return name


def prepare_for_keras(backend: Backend) -> None:
    """Set the environment variables so that importing Keras is quiet and uses this backend."""
    if "keras" in sys.modules:
        return
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # On some CPUs oneDNN prints a notice at any log level, and XLA computes the updates anyway.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Otherwise TensorFlow or JAX takes most of a GPU's memory, and a second run finds none.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):  # every model is built there
        os.environ["JAX_PLATFORMS"] += ",cpu"


@contextmanager
def if_keras_is_imported(requested: object) -> Iterator[None]:
    """Prepare for this backend during the block, and undo that unless the block imports Keras."""
    before = dict(os.environ)
    with suppress(InputError):  # a wrong backend is reported later, where it is needed
        prepare_for_keras(choose_backend(requested if isinstance(requested, str) else None))
    changed = {name for name in os.environ if os.environ[name] != before.get(name)}
    try:
        yield
    finally:
        for name in () if "keras" in sys.modules else changed:
            os.environ.pop(name, None)
            os.environ.update({name: before[name]} if name in before else {})


def start_keras(backend: Backend) -> None:
    """Import Keras with the chosen backend, which takes seconds."""
    prepare_for_keras(backend)
    if backend == "jax":
        import jax

        # Each update's result is needed at once, so handing it to another thread only adds delay.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        if _is_alone and jax.config.jax_compilation_cache_dir is None:
            _keep_compilations(jax.config)
    with _lean_imports() if _is_alone and "keras" not in sys.modules else nullcontext():
        import keras
    if backend == "tensorflow" and release_of(keras.__version__) < [3, 16]:
        correct_an_old_keras_addition()
    if backend == "torch":
        import torch

        with without_denormals():  # PyTorch's threads start here, and keep the setting
            torch.ones(2**18)


def _keep_compilations(config: Any) -> None:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # A folder for each machine, as several may share a home, and the code suits only one CPU.
    folder = Path(caches, "qtool", "jax", platform.node())
    with suppress(OSError):
        if not folder.is_absolute():  # it could then lead into a stranger's folder
            return
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # Not JAX's own limit on the size, which fails for good once a write is interrupted.
        for file in folder.glob("*-cache"):
            if time.time() - file.stat().st_mtime > _CACHE_SECONDS:
                file.unlink()
        if os.access(folder, os.W_OK):
            config.update("jax_compilation_cache_dir", str(folder))
            config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextmanager
def without_denormals() -> Iterator[None]:
    """On PyTorch, count the tiniest floats as 0 during the block, as XLA does.

    An optimizer's moments decay into them, and a CPU then takes many times as long.
    """
    import torch

    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def default_keras_settings() -> Iterator[None]:
    """Use Keras's default settings during the block, whatever keras.json or the program has set.

    Layers read them when they are made and when they are traced. The user's other models, such as
    an opponent inside an environment, may need the user's settings, so those are put back.
    """
    from keras import config

    with _keras_settings_lock:
        theirs = {name: getattr(config, name)() for name in _KERAS_SETTINGS}
        policy = config.dtype_policy()
        try:
            for name, value in _KERAS_SETTINGS.items():
                getattr(config, f"set_{name}")(value)
            if not policy.name.startswith("mixed_"):  # any other follows from `floatx`
                config.set_dtype_policy("float32")
            yield
        finally:
            config.set_dtype_policy(policy)
            for name, value in theirs.items():
                getattr(config, f"set_{name}")(value)


@contextmanager
def _lean_imports() -> Iterator[None]:
    """Hide Keras's optional dependencies during the block, as importing them takes seconds."""
    hidden: dict[str, Any] = {name: None for name in _OPTIONAL_TO_KERAS if name not in sys.modules}
    sys.modules.update(hidden)
    gc.disable()  # imported objects are never garbage, so collecting only costs time
    try:
        yield
    finally:
        gc.freeze()
        if "triton" in sys.modules:  # part of PyTorch, which lists frozen objects as leaks at exit
            atexit.register(gc.unfreeze)
        gc.enable()
        for name in hidden:
            sys.modules.pop(name, None)
