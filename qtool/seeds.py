"""Deriving independent random number generators from a run's one seed.

A `purpose` is hashed into the seed, so renaming one changes the results of every run.
"""

import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from qtool.experience.records import State


def _sequence(seed: int, purpose: str, *occasion: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *occasion))


def generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, purpose))


def integers(seed: int, purpose: str, count: int, *occasion: int) -> list[int]:
    """Derive seeds for other libraries. They fit in 31 bits, which every library takes."""
    return (_sequence(seed, purpose, *occasion).generate_state(count) >> 1).tolist()


def get_generators(generators: Mapping[str, np.random.Generator]) -> State:
    return {name: rng.bit_generator.state for name, rng in generators.items()}


def set_generators(generators: Mapping[str, np.random.Generator], state: State) -> None:
    for name, rng in generators.items():
        rng.bit_generator.state = state[name]


@contextmanager
def globals_set_aside(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators for a block, and then restore them.

    Keras draws initial weights from them, and some environments use them instead of their own.
    """
    before = get_globals()
    seed_globals(seed)
    try:
        yield
    finally:
        set_globals(before)


def seed_globals(seed: int) -> None:
    (global_seed,) = integers(seed, "globals", 1)
    random.seed(global_seed)
    np.random.seed(global_seed)  # noqa: NPY002


def get_globals() -> State:
    version, words, spare_normal = random.getstate()
    return {
        "python": [version, np.array(words), spare_normal],
        "numpy": np.random.get_state(legacy=False),  # noqa: NPY002
    }


def set_globals(state: State) -> None:
    version, words, spare_normal = state["python"]
    random.setstate((version, tuple(words.tolist()), spare_normal))
    np.random.set_state(state["numpy"])  # noqa: NPY002
