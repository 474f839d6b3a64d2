"""One array of an observation: its declaration, and reading it."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from qtool.errors import RunError
from qtool.experience.records import Array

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
