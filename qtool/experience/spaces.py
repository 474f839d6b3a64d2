"""An environment's spaces: observations as named arrays, beside its actions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from qtool.errors import InputError, RunError
from qtool.experience.actions import Actions, actions_from_json, actions_to_json, describe
from qtool.experience.records import Array

LARGEST_FINITE_BOUND = 1e6
SMALLEST_IMAGE_SIDE, _SMALLEST_BOARD_SIDE = 5, 4
MASK_KEY = "action_mask"
_INTEGERS, _INT32 = (int, np.integer), np.dtype(np.int32)
_BESIDE_A_MASK = {"mask": "obs", MASK_KEY: "observation"}  # by Tianshou's and PettingZoo's keys


@dataclass(frozen=True, kw_only=True)
class Leaf:
    """One array of an observation: the whole of it, or one part of a Dict or Tuple."""

    path: tuple[str | int, ...]
    """The keys and indexes that lead to it; empty if it is the whole observation."""
    shape: tuple[int, ...]
    dtype: str
    """The dtype that is stored and given to the network: float32, uint8, or int32 (categories)."""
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
        """The lower and upper bounds as flat arrays, with infinity where there is no bound."""
        size = math.prod(self.shape)
        low, high = (np.broadcast_to(bound, size).astype(float) for bound in (self.low, self.high))
        if self.categorical:
            return low, high
        low[low < -LARGEST_FINITE_BOUND] = -np.inf
        high[high > LARGEST_FINITE_BOUND] = np.inf
        return low, high

    @cached_property
    def picture_axis(self) -> int | None:
        """The axis of an image's height, which its width follows. None if this is no image.

        Those are the two neighbouring axes that are both longest, so channels may be anywhere.
        A plain matrix is an image only if all of it has one finite range.
        """
        sides = list(pairwise(self.shape))
        if self.categorical or not 1 <= len(sides) <= 3:
            return None
        if len(sides) == 1 and not all(
            np.isfinite(b[0]) and (b == b[0]).all() for b in self.bounds
        ):
            return None
        return _height_axis(self.shape, SMALLEST_IMAGE_SIDE)

    def read(self, observation: Any) -> Array:
        """Check this part of a raw observation, and copy it, as environments reuse their arrays."""
        try:
            for key in self.path:
                observation = observation[key]
            if type(observation) is np.ndarray:
                if (observation.shape, observation.dtype) == self._floats:
                    return observation.copy()
            elif isinstance(observation, _INTEGERS) and int(observation) in self._whole_numbers:
                return np.array(observation, _INT32)  # a Discrete, at a tenth of the cost
            given = np.asarray(observation)
            array = given.astype(self.dtype)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise self._mismatch(
                f"cannot be read as {self.dtype} ({error!r}) from {_brief(observation)}",
                f"Return {self._wanted}",
            ) from error
        if array.shape != self.shape:
            array, given = self._reshaped(array, observation), given.reshape(self.shape)
        if self.dtype not in ("float32", given.dtype) and np.count_nonzero(array != given):
            value = given[array != given][0].item()
            raise self._mismatch(
                f"has the value {value!r}, which is no whole number in the range of {self.dtype}",
                f"Return whole numbers, or declare {self._box(self.shape, 'float32')}",
            )
        if self.categorical and not self._contains(array):
            raise self._mismatch(
                f"is {array}, but its space runs from {self.low} to {self.high}",
                f"Keep it in that range, or declare at least {self._wider_categories(array)}",
            )
        return array

    def _reshaped(self, array: Array, observation: Any) -> Array:
        """Give the array the declared shape, if there is only one way in which it fits."""
        sides = [side for side in self.shape if side != 1]
        is_flat = len(sides) <= 1 and array.size == math.prod(self.shape)
        if is_flat or list(array.squeeze().shape) == sides:
            return array.reshape(self.shape)
        if observation is None:
            raise self._mismatch("is None", f"Return {self._wanted}")
        fix = f"Return {self._wanted}"
        if array.size == math.prod(self.shape) and array.ndim == 1:
            fix = f"If it is in row-major order, return np.reshape(observation, {self.shape})"
        if not self.categorical:
            fix += f", or declare {self._box(array.shape, self.dtype)}"
        raise self._mismatch(f"has shape {array.shape}, but its space has shape {self.shape}", fix)

    @property
    def _wanted(self) -> str:
        numbers = "whole number" if self.dtype != "float32" else "number"
        return f"an array of {numbers}s of shape {self.shape}" if self.shape else f"a {numbers}"

    def _box(self, shape: tuple[int, ...], dtype: str) -> str:
        low, high = (f"{bound:g}".replace("inf", "np.inf") for bound in self._widest_bounds)
        return f"spaces.Box({low}, {high}, {shape}, np.{dtype})"

    @property
    def _widest_bounds(self) -> tuple[float, float]:
        return self.bounds[0].min(), self.bounds[1].max()

    def _wider_categories(self, array: Array) -> str:
        low, high = (bound.astype(int).reshape(self.shape) for bound in self.bounds)
        low, high = np.minimum(low, array), np.maximum(high, array)
        start = f", start={low.tolist()}" if low.any() else ""
        return f"spaces.{'Multi' * bool(self.shape)}Discrete({(high - low + 1).tolist()}{start})"

    @cached_property
    def _floats(self) -> tuple[tuple[int, ...], np.dtype] | None:
        """The shape and the dtype of an array that needs no conversion or further check."""
        return (self.shape, np.dtype(self.dtype)) if self.dtype == "float32" else None

    @cached_property
    def _whole_numbers(self) -> range:
        low, high = self.bounds
        return (
            range(int(low[0]), int(high[0]) + 1)
            if self.categorical and not self.shape
            else range(0)
        )

    def _contains(self, array: Array) -> bool:
        low, high = self.bounds
        return bool(np.all((low <= array.ravel()) & (array.ravel() <= high)))

    def _mismatch(self, fault: str, fix: str) -> RunError:
        part = f"'s `{self.name}`" if self.path else ""
        return RunError(f"The observation{part} {fault}. {fix}.")


def outside_the_bounds(leaf: Leaf, lowest: Array, highest: Array) -> str | None:
    """Describe the first element whose lowest or highest value is outside its bounds, if any."""
    low, high = (bound.astype(np.float32) for bound in leaf.bounds)
    for index in np.flatnonzero((lowest < low) | (highest > high))[:1]:
        value = lowest[index] if lowest[index] < low[index] else highest[index]
        place = list(map(int, np.unravel_index(index, leaf.shape))) or ""
        return (
            f"An observation is outside its space: {leaf.name}{place} was {value:.7g}, and its "
            f"bounds are {low[index]:g} to {high[index]:g}. It is used as it is. Inputs are scaled "
            "by their bounds, so if it can be far outside them, widen the `observation_space`."
        )
    return None


def _brief(value: Any) -> str:
    return f"the keys {list(value)}"[:200] if isinstance(value, Mapping) else repr(value)[:80]


def _height_axis(shape: tuple[int, ...], smallest_side: int) -> int | None:
    sides = list(pairwise(shape))
    longest = max(sides, key=lambda pair: (min(pair), pair[0] == pair[1]), default=(0, 0))
    return sides.index(longest) if min(longest) >= smallest_side else None


def board_of(leaf: Leaf) -> tuple[tuple[int, ...], int] | None:
    """Return the shape of an array of codes as a board, and the axis of its height, if it is one.

    A vector whose length is a square counts as a flattened board.
    """
    shape, side = leaf.shape, math.isqrt(math.prod(leaf.shape))
    shape = (side, side) if shape == (side * side,) else shape
    axis = _height_axis(shape, _SMALLEST_BOARD_SIDE)
    return None if axis is None else (shape, axis)


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """The observation space, as a list of arrays (its leaves), and the action space."""

    leaves: tuple[Leaf, ...]
    actions: Actions
    mask_in_observation: bool = False
    """The observation is a Dict whose `action_mask` is a mask, and so not a leaf."""
    left_out: tuple[str, ...] = field(default=(), compare=False)
    """The names of the observation's parts that are text, which no network can read."""

    @classmethod
    def from_gymnasium(
        cls,
        observation_space: Any,
        action_space: Any,
        *,
        bins: int | Sequence[int] | None = None,
        action_range: Sequence[Any] | None = None,
        factored: bool | None = None,
    ) -> Self:
        """Convert Gymnasium's spaces. The keywords are as in a `gymnasium` environment's table."""
        # Gymnasium takes a fifth of a second to import, which `qtool --help` should not pay.
        from qtool.experience.gymnasium_actions import actions_of
        from qtool.experience.gymnasium_spaces import read_observation_space

        has_mask = isinstance(observation_space, Mapping) and MASK_KEY in list(observation_space)
        leaves, texts = read_observation_space(observation_space, without=MASK_KEY)
        if not leaves or len({leaf.name for leaf in leaves}) < len(leaves):
            raise InputError(
                f"The observation space {observation_space} must have at least one part of "
                "numbers, and no two parts with the same dotted name."
            )
        actions = actions_of(action_space, bins, action_range, factored)
        return cls(leaves=leaves, actions=actions, mask_in_observation=has_mask, left_out=texts)

    @property
    def frame_bytes(self) -> int:
        """The size of one observation in the replay buffer."""
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.leaves)

    def read(self, observation: Any) -> list[Array]:
        """Convert one raw observation to an array for each leaf."""
        leaves = self.leaves
        if type(observation) is dict and not leaves[0].path:  # the space is of one part only
            keys = (own for mask, own in _BESIDE_A_MASK.items() if {mask, own} <= set(observation))
            observation = observation.get(next(keys, None), observation)
        if len(leaves) == 1:
            return [leaves[0].read(observation)]
        return [leaf.read(observation) for leaf in leaves]

    def read_mask(self, observation: Any, info: Mapping[str, Any]) -> Array | None:
        """Return the legal actions as [A] bool, if the observation or the `info` has a mask."""
        mask = observation[MASK_KEY] if self.mask_in_observation else info.get(MASK_KEY)
        return None if mask is None else self.actions.read_mask(mask)

    def stack(self, observations: Sequence[Sequence[Array]]) -> dict[str, Array]:
        """Stack n results of `read` into frames with a leading axis [n]."""
        frames = {}
        for index, leaf in enumerate(self.leaves):
            if len(observations) == 1:  # a view, as copying would take as long as a step
                frames[leaf.name] = observations[0][index][None]
            else:
                frames[leaf.name] = np.array([leaves[index] for leaves in observations])
        return frames

    def describe(self) -> str:
        """Describe the shapes in words. Spaces that one network can play get the same text."""
        parts = (
            leaf.name
            + (f" {leaf.shape}" if leaf.shape else "")
            + (f" from {leaf.low} to {leaf.high}" if leaf.categorical else f" {leaf.dtype}")
            for leaf in self.leaves
        )
        return f"{', '.join(parts)} and {describe(self.actions)}"


def stacked(rows: Sequence[Any]) -> Any:
    """Stack raw observations or actions part by part, as vector environments and datasets do."""
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(map(stacked, zip(*rows, strict=True)))
    return list(rows) if isinstance(rows[0], str) else np.array(rows)


def spaces_to_json(spaces: Spaces) -> dict[str, Any]:
    return asdict(spaces) | {"actions": actions_to_json(spaces.actions)}


def leaf_from_json(stored: Mapping[str, Any]) -> Leaf:
    return Leaf(**{**stored, "path": tuple(stored["path"]), "shape": tuple(stored["shape"])})


def spaces_from_json(stored: Mapping[str, Any]) -> Spaces:
    return Spaces(
        leaves=tuple(map(leaf_from_json, stored["leaves"])),
        actions=actions_from_json(stored["actions"]),
        mask_in_observation=stored["mask_in_observation"],
        left_out=tuple(stored.get("left_out", ())),
    )
