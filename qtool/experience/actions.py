"""An environment's actions, as numbers from 0."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qtool.errors import RunError
from qtool.experience.records import Array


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
