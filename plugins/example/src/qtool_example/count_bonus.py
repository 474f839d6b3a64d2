"""Count-based exploration, with a hash of the observation (after Tang et al. 2017)."""

import zlib

import numpy as np
from pydantic import Field

from qtool.plugin import (
    Array,
    Count,
    EpsilonGreedy,
    Fraction,
    Leaf,
    Metric,
    Options,
    Progress,
    Setup,
    State,
    Steps,
)

_COUNTERS = 2**18


class CountBonusOptions(Options):
    bonus: float = Field(default=0.1, ge=0)
    """The n-th visit to a cell adds bonus / √n to the reward that the agent learns from."""
    bins: Count = Field(default=16, le=1024)
    """The number of bins across each input's range, or across −1 to 1 if it has no bounds."""
    epsilon: Fraction = 0.02
    """The probability of a random action."""


class CountBonus(EpsilonGreedy):
    """Adds a reward bonus for reaching rarely visited states."""

    Options = CountBonusOptions
    glossary = {"cells": Metric(help="The number of cells visited.", is_headline=True)}

    def __init__(self, options: CountBonusOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._counts = np.zeros(_COUNTERS, np.int64)

    def epsilon(self, progress: Progress) -> float:
        return self.options.epsilon

    def observe(self, steps: Steps, progress: Progress) -> Array:
        frames = steps.next_observations.frames
        parts = [self._cells(leaf, frames[leaf.name]) for leaf in self.setup.spaces.leaves]
        counters = [zlib.crc32(row.tobytes()) % _COUNTERS for row in np.hstack(parts)]
        np.add.at(self._counts, counters, 1)
        return self.options.bonus / np.sqrt(self._counts[counters])

    def _cells(self, leaf: Leaf, frames: Array) -> Array:
        """Discretise observations into [n, elements] integers."""
        values = frames.reshape(len(frames), -1)
        if not leaf.categorical:
            low, high = leaf.bounds
            is_bounded = np.isfinite(high - low) & (low < high)
            low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
            values = np.floor((values - low) / (high - low) * self.options.bins)
        return values.astype(np.int64)

    def metrics(self, progress: Progress) -> dict[str, float]:
        return super().metrics(progress) | {"cells": int(np.count_nonzero(self._counts))}

    def get_state(self) -> State:
        return {"counts": self._counts}

    def set_state(self, state: State) -> None:
        self._counts[...] = state["counts"]
