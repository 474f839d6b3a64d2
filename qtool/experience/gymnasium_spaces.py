"""Converting Gymnasium's observation spaces to qtool's leaves."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from qtool.errors import InputError
from qtool.experience.records import Array
from qtool.experience.spaces import LARGEST_FINITE_BOUND, Leaf

MAX_CATEGORIES = 2**20

Path = tuple[str | int, ...]


def read_observation_space(space: Any, *, without: str) -> tuple[tuple[Leaf, ...], tuple[str, ...]]:
    """Return the space's arrays and the names of its texts, except the outermost key `without`."""
    parts = {path: part for path, part in parts_of(space, ()) if path[:1] != (without,)}
    texts = [path for path, part in parts.items() if path and is_text(part)]
    leaves = tuple(_leaf(path, part, space) for path, part in parts.items() if path not in texts)
    return leaves, tuple(".".join(map(str, path)) for path in texts)


def parts_of(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yield each space that is no Dict or Tuple, after the keys and indexes that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in items:
            yield from parts_of(part, (*path, key))
    else:
        yield path, space


def is_text(space: Any) -> bool:
    """Recognise Gymnasium's Text, and any other space of strings, such as MiniGrid's mission."""
    return getattr(getattr(space, "dtype", None), "kind", None) in ("U", "S")


def _leaf(path: Path, space: Any, whole: Any) -> Leaf:
    if isinstance(space, spaces.Discrete):
        return _categories(path, np.array(space.n), np.array(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return _categories(path, space.nvec, space.start)
    if isinstance(space, spaces.MultiBinary):
        return Leaf(path=path, shape=tuple(map(int, space.shape)), dtype="uint8", low=0, high=1)
    if not isinstance(space, spaces.Box):
        raise _unreadable(path, space, whole)
    dtype = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    # JSON has no infinity, and any bound past the largest finite one stands for it.
    limit = 10 * LARGEST_FINITE_BOUND
    low = np.maximum(space.low.astype(float), -limit)
    high = np.minimum(space.high.astype(float), limit)
    return Leaf(path=path, shape=space.shape, dtype=dtype, low=_compact(low), high=_compact(high))


def _unreadable(path: Path, space: Any, whole: Any) -> InputError:
    part = f" (`{'.'.join(map(str, path))}`)" if path else ""
    message = (
        f"A {type(space).__name__} observation{part} has no fixed shape for a network to read. "
        "Describe it with Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
    )
    keys = whole.spaces if isinstance(whole, spaces.Dict) else range(len(whole) if path else 0)
    if others := [key for key in keys if key != path[0]]:
        message += (
            ' Or leave it out, with this in [env]: wrappers = [{ id = "gymnasium.wrappers:'
            f'FilterObservation", kwargs = {{ filter_keys = {json.dumps(others)} }} }}]'
        )
    return InputError(message)


def _categories(path: Path, sizes: Array, starts: Array) -> Leaf:
    low, high = starts.astype(np.int64), starts.astype(np.int64) + sizes.astype(np.int64) - 1
    if max(sizes.sum(), -low.min(), high.max()) > MAX_CATEGORIES:
        raise InputError(
            f"A discrete observation is encoded one-hot, which allows {MAX_CATEGORIES:,} values "
            f"within that distance of 0; this one has {sizes.sum():,}, up to {high.max():,}. "
            "Split it into the parts of a MultiDiscrete space, or describe it as a Box."
        )
    return Leaf(
        path=path,
        shape=sizes.shape,
        dtype="int32",
        low=_compact(low),
        high=_compact(high),
        categorical=True,
    )


def _compact(bound: Array) -> float | list[float]:
    flat = bound.ravel()
    return flat[0].item() if np.all(flat == flat[0]) else flat.tolist()
