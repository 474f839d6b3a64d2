"""Converting Gymnasium's spaces to qtool's leaves and actions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from qtool.errors import InputError
from qtool.experience.records import Array
from qtool.experience.spaces import LARGEST_FINITE_BOUND, Actions, Leaf

MAX_ACTIONS = 4096
MAX_CATEGORIES = 2**20


def leaves_of(
    space: Any, path: tuple[str | int, ...] = (), *, without: str | None = None
) -> Iterator[Leaf]:
    """Yield each array of an observation space, except the outermost Dict's key `without`."""
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            if key != without:
                yield from leaves_of(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from leaves_of(part, (*path, index))
    elif isinstance(space, spaces.Discrete):
        yield _categories(path, np.array(space.n), np.array(space.start))
    elif isinstance(space, spaces.MultiDiscrete):
        yield _categories(path, space.nvec, space.start)
    elif isinstance(space, spaces.MultiBinary):
        yield Leaf(path=path, shape=tuple(map(int, space.shape)), dtype="uint8", low=0, high=1)
    elif isinstance(space, spaces.Box):
        dtype = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
        # JSON has no infinity, and any bound past the largest finite one stands for it.
        limit = 10 * LARGEST_FINITE_BOUND
        low = np.maximum(space.low.astype(float), -limit)
        high = np.minimum(space.high.astype(float), limit)
        yield Leaf(
            path=path, shape=space.shape, dtype=dtype, low=_compact(low), high=_compact(high)
        )
    else:
        raise InputError(
            f"A {type(space).__name__} observation has no fixed shape for a network to read. "
            "Describe it with Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict."
        )


def _categories(path: tuple[str | int, ...], sizes: Array, starts: Array) -> Leaf:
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


def actions_of(space: Any) -> Actions:
    if isinstance(space, spaces.Discrete):
        sizes, starts = np.array(space.n), np.array(space.start)
    elif isinstance(space, spaces.MultiDiscrete):
        sizes, starts = space.nvec, space.start
    elif isinstance(space, spaces.MultiBinary):
        sizes, starts = np.full(space.shape, 2), np.full(space.shape, 0)
    elif isinstance(space, spaces.Box):
        raise InputError(
            f"The actions are continuous ({space}), and Q-learning picks from a finite set. "
            "Use a discrete version of the environment, or wrap it in "
            "`gymnasium.wrappers.DiscretizeAction`."
        )
    else:
        raise InputError(
            f"The actions are a {type(space).__name__} space. "
            "Describe them with Discrete, MultiDiscrete or MultiBinary."
        )
    actions = Actions(
        sizes=tuple(sizes.ravel().tolist()),
        starts=tuple(starts.ravel().tolist()),
        shape=sizes.shape,
        dtype=str(space.dtype),
    )
    if actions.count > MAX_ACTIONS:
        raise InputError(
            f"There are {actions.count:,} possible actions, and the limit is {MAX_ACTIONS:,}. "
            "Offer fewer, for example by choosing one dimension per step."
        )
    return actions
