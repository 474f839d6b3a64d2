"""Describing and reading one array of an observation."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from qtool.errors import RunError
from qtool.experience.records import Array

LARGEST_FINITE_BOUND = 1e6
SMALLEST_IMAGE_SIDE = 5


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
        longest = max(sides, key=lambda pair: (min(pair), pair[0] == pair[1]))
        return sides.index(longest) if min(longest) >= SMALLEST_IMAGE_SIDE else None

    def read(self, observation: Any) -> Array:
        """Check this part of a raw observation, and copy it, as environments reuse their arrays."""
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
            raise self._mismatch(f"cannot be read as {self.dtype} ({error!r})") from error
        if array.shape != self.shape:
            raise self._mismatch(f"has shape {array.shape}, but its space has shape {self.shape}")
        if self.dtype not in ("float32", given.dtype) and np.count_nonzero(array != given):
            raise self._mismatch(
                f"has a value that is no whole number in the range of {self.dtype}"
            )
        if self.categorical and not self._contains(array):
            raise self._mismatch(f"is {array}, but its space runs from {self.low} to {self.high}")
        return array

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

    def _mismatch(self, fault: str) -> RunError:
        part = f"'s `{self.name}`" if self.path else ""
        return RunError(
            f"The observation{part} {fault}. "
            "Make the environment's observations and its `observation_space` agree."
        )
