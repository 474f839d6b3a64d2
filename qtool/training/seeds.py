"""One seed, split into streams that do not disturb one another."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def _sequence(seed: int, purpose: str, *occasion: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *occasion))


def generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose))


def integers(seed: int, purpose: str, count: int, *occasion: int) -> list[int]:
    """Seeds for others. They fit in 31 bits, which every library takes."""
    return (_sequence(seed, purpose, *occasion).generate_state(count) >> 1).tolist()


@contextmanager
def globals_set_aside(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators for a block, and then put them back.

    Keras draws starting weights from them, and some environments use them instead of their own.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    (global_seed,) = integers(seed, "globals", 1)
    random.seed(global_seed)
    np.random.seed(global_seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
