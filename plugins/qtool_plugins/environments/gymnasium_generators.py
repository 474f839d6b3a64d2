"""The random number generators of an environment: `np_random`, and any others that it keeps."""

import random
from typing import Any

import numpy as np

from qtool.plugin import State

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def get_generators(env: Any) -> State:
    return {name: _state_of(rng) for name, rng in _held_by(env).items()}


def set_generators(env: Any, states: State) -> None:
    for name, rng in _held_by(env).items():
        if name not in states:
            continue
        if isinstance(rng, np.random.Generator):
            rng.bit_generator.state = states[name]
        elif isinstance(rng, np.random.RandomState):
            rng.set_state(states[name])
        else:
            version, words, spare_normal = states[name]
            rng.setstate((version, tuple(words), spare_normal))


def globals_fingerprint() -> object:
    """Changes whenever Python's or NumPy's global generator is drawn from."""
    _, words, *rest = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(words).tobytes(), rest


def _held_by(env: Any) -> dict[str, Any]:
    owner = vars(env.unwrapped).get("foreign", env.unwrapped)
    return {name: rng for name, rng in vars(owner).items() if isinstance(rng, _GENERATORS)}


def _state_of(rng: Any) -> Any:
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.get_state(legacy=False) if isinstance(rng, np.random.RandomState) else rng.getstate()
