"""An environment's spaces as qtool sees them: named arrays in, a numbered action out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from qtool.errors import InputError, RunError
from qtool.experience.records import Array

MASK_KEY = "action_mask"
MAX_ACTIONS = 4096
MAX_CATEGORIES = 2**20
LARGEST_FINITE_BOUND = 1e6
SMALLEST_PICTURE_SIDE = 5


@dataclass(frozen=True, kw_only=True)
class Leaf:
    """One array of an observation."""

    path: tuple[str | int, ...]
    """The keys and indexes that lead to it; empty if it is the whole observation."""
    shape: tuple[int, ...]
    dtype: str
    """As stored and as given to the network: float32, uint8, or int32 for categories."""
    low: float | list[float]
    """One bound for all elements, or one for each in row-major order."""
    high: float | list[float]
    categorical: bool = False

    @cached_property
    def name(self) -> str:
        # Keras refuses a slash in the name of an input.
        return ".".join(map(str, self.path)).replace("/", "_") or "observation"

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Low and high, flat. An element that is unbounded on a side has infinity there."""
        size = math.prod(self.shape)
        low, high = (np.broadcast_to(bound, size).astype(float) for bound in (self.low, self.high))
        if self.categorical:
            return low, high
        low[low < -LARGEST_FINITE_BOUND] = -np.inf
        high[high > LARGEST_FINITE_BOUND] = np.inf
        return low, high

    @cached_property
    def picture_axis(self) -> int | None:
        """If this is a picture, the axis of its height. Its width is the next.

        Those are the two neighbouring axes that are both longest, so channels may be anywhere.
        A plain matrix is a picture only if all of it has one finite range.
        """
        sides = list(pairwise(self.shape))
        if self.categorical or not 1 <= len(sides) <= 3:
            return None
        if len(sides) == 1 and not all(
            np.isfinite(b[0]) and (b == b[0]).all() for b in self.bounds
        ):
            return None
        longest = max(sides, key=lambda pair: (min(pair), pair[0] == pair[1]))
        return sides.index(longest) if min(longest) >= SMALLEST_PICTURE_SIDE else None

    def read(self, observation: Any) -> Array:
        """A copy of this leaf, so that an environment may reuse its own array."""
        try:
            for key in self.path:
                observation = observation[key]
            if type(observation) is np.ndarray and self._floats == (
                observation.shape,
                observation.dtype,
            ):
                return observation.copy()
            if (
                isinstance(observation, int | np.integer)
                and int(observation) in self._whole_numbers
            ):
                return np.array(observation, np.int32)  # a Discrete, at a tenth of the cost
            given = np.asarray(observation)
            array = given.astype(self.dtype)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise self._misfit(f"cannot be read as {self.dtype} ({error!r})") from error
        if array.shape != self.shape:
            raise self._misfit(f"has shape {array.shape}, but its space has shape {self.shape}")
        if self.dtype not in ("float32", given.dtype) and np.count_nonzero(array != given):
            raise self._misfit(f"has a value that is no whole number in the range of {self.dtype}")
        if self.categorical and not self._holds(array):
            raise self._misfit(f"is {array}, but its space runs from {self.low} to {self.high}")
        return array

    @cached_property
    def _floats(self) -> tuple[tuple[int, ...], np.dtype] | None:
        """The shape and the dtype of an array that needs no further look."""
        return (self.shape, np.dtype(self.dtype)) if self.dtype == "float32" else None

    @cached_property
    def _whole_numbers(self) -> range:
        low, high = self.bounds
        return (
            range(int(low[0]), int(high[0]) + 1)
            if self.categorical and not self.shape
            else range(0)
        )

    def _holds(self, array: Array) -> bool:
        low, high = self.bounds
        return bool(np.all((low <= array.ravel()) & (array.ravel() <= high)))

    def _misfit(self, fault: str) -> RunError:
        part = f"'s `{self.name}`" if self.path else ""
        return RunError(
            f"The observation{part} {fault}. "
            "Make the environment's observations and its `observation_space` agree."
        )


@dataclass(frozen=True, kw_only=True)
class Actions:
    """The actions, numbered from 0; combinations in row-major order."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    """Of one action, as the environment takes it. Empty for a plain `int`."""
    dtype: str = "int64"

    @cached_property
    def count(self) -> int:
        return math.prod(self.sizes)

    def decode(self, number: int) -> Any:
        """The action that `env.step` takes."""
        if not self.shape:
            return self.starts[0] + number
        choices = np.add(np.unravel_index(number, self.sizes), self.starts)
        return choices.astype(self.dtype).reshape(self.shape)

    def read_mask(self, mask: Any) -> Array:
        """[A] bool, from a mask over the actions, or from one mask per dimension."""
        if isinstance(mask, tuple | list) and all(np.ndim(part) == 1 for part in mask):
            mask = np.concatenate(mask)
        else:
            mask = np.ravel(mask)
            if mask.size == self.count:
                return mask.astype(bool)
        if mask.size != sum(self.sizes):
            raise RunError(
                f"The action mask has {mask.size} entries, but there are {self.count} actions. "
                "Give one entry per action, or one mask per dimension."
            )
        parts = np.split(mask.astype(bool), np.cumsum(self.sizes)[:-1])
        return np.all(np.meshgrid(*parts, indexing="ij"), axis=0).ravel()


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """The leaves of an observation, and the actions."""

    leaves: tuple[Leaf, ...]
    actions: Actions
    mask_in_observation: bool = False
    """The observation is a Dict whose `action_mask` is a mask, and so not a leaf."""

    @classmethod
    def from_gymnasium(cls, observation_space: Any, action_space: Any) -> Self:
        has_mask = isinstance(observation_space, Mapping) and MASK_KEY in list(observation_space)
        leaves = tuple(_leaves(observation_space, ()))
        if not leaves or len({leaf.name for leaf in leaves}) < len(leaves):
            raise InputError(
                f"The observation space {observation_space} must have at least one part, "
                "and no two parts with the same dotted name."
            )
        return cls(leaves=leaves, actions=_actions(action_space), mask_in_observation=has_mask)

    @property
    def frame_bytes(self) -> int:
        """Of one observation, as it is stored."""
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.leaves)

    def read(self, observation: Any) -> list[Array]:
        """The leaves of one raw observation."""
        return [leaf.read(observation) for leaf in self.leaves]

    def read_mask(self, observation: Any, info: Mapping[str, Any]) -> Array | None:
        """[A] bool: the legal actions, if the observation or the `info` says."""
        mask = observation[MASK_KEY] if self.mask_in_observation else info.get(MASK_KEY)
        return None if mask is None else self.actions.read_mask(mask)

    def stack(self, observations: Sequence[Sequence[Array]]) -> dict[str, Array]:
        """Frames with a leading axis [n], from n results of `read`."""
        if len(observations) == 1:  # a view, where a copy would take as long as a step does
            return {leaf.name: a[None] for leaf, a in zip(self.leaves, *observations, strict=True)}
        return {
            leaf.name: np.array([leaves[index] for leaves in observations])
            for index, leaf in enumerate(self.leaves)
        }

    def describe(self) -> str:
        """All that a network depends on, and so equal for spaces that one network can play."""
        parts = (
            leaf.name
            + (f" {leaf.shape}" if leaf.shape else "")
            + (f" from {leaf.low} to {leaf.high}" if leaf.categorical else f" {leaf.dtype}")
            for leaf in self.leaves
        )
        return f"{', '.join(parts)} and {self.actions.count} actions"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        def with_tuples(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
            return {**fields, **{name: tuple(fields[name]) for name in names}}

        return cls(
            leaves=tuple(Leaf(**with_tuples(leaf, "path", "shape")) for leaf in stored["leaves"]),
            actions=Actions(**with_tuples(stored["actions"], "sizes", "starts", "shape")),
            mask_in_observation=stored["mask_in_observation"],
        )


def _leaves(space: Any, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    from gymnasium import spaces  # a fifth of a second that `qtool --help` does without

    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            if path or key != MASK_KEY:
                yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, index))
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
        yield Leaf(path=path, shape=space.shape, dtype=dtype, low=_brief(low), high=_brief(high))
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
        low=_brief(low),
        high=_brief(high),
        categorical=True,
    )


def _brief(bound: Array) -> float | list[float]:
    flat = bound.ravel()
    return flat[0].item() if np.all(flat == flat[0]) else flat.tolist()


def _actions(space: Any) -> Actions:
    from gymnasium import spaces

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
