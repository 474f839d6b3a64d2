"""Rank-based prioritized replay (Schaul et al. 2016)."""

from collections.abc import Iterator

import numpy as np

from qtool.plugin import (
    Array,
    Batch,
    Fraction,
    FractionSchedule,
    Options,
    Progress,
    QFunction,
    Replay,
    Setup,
    State,
    Steps,
    as_written,
)

_UNSEEN = np.inf


class RankOptions(Options):
    alpha: Fraction = 0.7
    """The step with the n-th largest TD error has priority n^−alpha. 0 samples uniformly."""
    beta: FractionSchedule = as_written({"start": 0.5, "end": 1.0})
    """The exponent of the importance weights, as a number or a schedule. 1 removes the bias."""
    growth: Fraction = 0.01
    """Rank the steps again when this share of them is new. New steps wait until then."""


class Rank(Replay):
    """Samples steps by the rank of their latest TD error, so that no outlier dominates."""

    Options = RankOptions
    supported_features = ("extras",)  # `ring.transitions` passes them on

    def __init__(self, options: RankOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._errors = np.full(self.ring.size, _UNSEEN, np.float32)
        self._ranked = np.zeros(0, np.int64)
        """The slots in order of their errors, largest first."""
        self._new_steps = 0
        self._priorities = np.arange(1.0, self.ring.size + 1) ** -options.alpha
        self._running = self._priorities.cumsum()

    def add(self, steps: Steps) -> None:
        ring = self.ring
        super().add(steps)
        self._errors[ring.shift(ring.cursors[steps.copies], -1)] = _UNSEEN
        self._new_steps += len(steps.copies)

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        ring, rng, strata = self.ring, self.setup.rng, self.setup.batch_size
        if self._new_steps > self.options.growth * len(self._ranked):
            slots = np.flatnonzero(ring.is_step)
            self._ranked = slots[np.argsort(-self._errors[slots], kind="stable")]
            self._new_steps = 0
        running = self._running[: len(self._ranked)]
        for size in sizes:
            shares = (np.arange(strata) + rng.random((size, strata))) / strata
            ranks = running[:-1].searchsorted(shares * running[-1], side="right")
            slots = self._ranked[ranks]
            is_gone = ~ring.is_step[slots]  # overwritten since they were ranked
            slots[is_gone] = ring.draw(rng, (int(is_gone.sum()),))
            priorities = self._priorities[ranks]
            lowest = priorities.min(axis=1, keepdims=True)
            batch = ring.transitions(slots, gamma=self.setup.gamma)
            batch.weights = (lowest / priorities) ** self.options.beta.at(progress)
            self.count_sampled(slots)
            yield slots, batch

    def feedback(self, ids: Array, errors: Array) -> None:
        self._errors[ids] = np.abs(errors)

    def get_state(self) -> State:
        own = {"errors": self._errors, "ranked": self._ranked, "new_steps": self._new_steps}
        return super().get_state() | own

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._errors[...] = state["errors"]
        self._ranked, self._new_steps = state["ranked"], state["new_steps"]
