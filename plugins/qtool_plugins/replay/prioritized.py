"""Proportional prioritized replay (Schaul et al. 2016)."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from qtool.plugin import (
    Array,
    Batch,
    Fraction,
    FractionSchedule,
    Metric,
    Progress,
    QFunction,
    Replay,
    Setup,
    State,
    as_written,
)
from qtool_plugins.replay.sum_tree import SumTree
from qtool_plugins.replay.uniform import UniformOptions


class Beta(FractionSchedule):
    start: Fraction = 0.4
    end: Fraction = 1.0


class PrioritizedOptions(UniformOptions):
    alpha: Fraction = 0.6
    """A step's priority is (|its last error| + error_offset) to this power. 0 is uniform."""
    beta: Beta = as_written({"start": 0.4, "end": 1.0})
    """How fully the importance weights undo the bias of drawing by priority: a schedule."""
    importance_weights: bool = True
    """Weigh each sample by (N·P)^−β over the largest such weight in its minibatch."""
    error_offset: float = Field(default=1e-6, ge=1e-30, le=1e30)
    """Lets a step without error be drawn again."""


class Prioritized(Replay):
    """Draws steps in proportion to their last error.

    The K minibatches of one compiled call are all drawn before it, so the last of them has not
    heard the errors of the K − 1 before.
    """

    Options = PrioritizedOptions
    glossary = {
        "beta": Metric(help="Where `replay.beta` stands.", label="β", is_headline=True),
        "highest_priority": Metric(
            help="The priority that a new step gets.", label="highest priority {}", beside="beta"
        ),
    }

    def __init__(self, options: PrioritizedOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._tree = SumTree(self.ring.size)
        self._highest = 1.0
        self._admitted = self.ring.cursors.copy()

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        self._admit_new_steps()
        options, strata = self.options, self.setup.batch_size
        for size in sizes:
            shares = (np.arange(strata) + self.setup.rng.random((size, strata))) / strata
            slots = self._tree.find(shares)
            batch = self.ring.transitions(slots, gamma=self.setup.gamma, n_step=options.n_step)
            if options.importance_weights:
                # N and the total cancel out, and the lowest priority has the largest weight.
                priorities = self._tree.leaves[slots]
                lowest = priorities.min(axis=1, keepdims=True)
                batch.weights = (lowest / priorities) ** options.beta.at(progress)
            self.count_sampled(slots)
            yield slots, batch

    def feedback(self, ids: Array, errors: Array) -> None:
        sizes = np.abs(errors.ravel(), dtype=np.float64) + self.options.error_offset
        priorities = sizes**self.options.alpha
        self._highest = max(self._highest, float(priorities.max()))
        self._tree.set(ids.ravel(), priorities)

    def _admit_new_steps(self) -> None:
        """Give them the highest priority so far, and take the priority of those they replaced."""
        ring = self.ring
        ends = ring.cursors + ring.history * ring.count  # the slots just ahead are forgotten
        slots = ring.between(np.maximum(self._admitted, ring.oldest), ends)
        self._tree.set(slots, ring.is_step[slots] * self._highest)
        self._admitted = ring.cursors.copy()

    def metrics(self, progress: Progress) -> dict[str, float]:
        beta = self.options.beta.at(progress) if self.options.importance_weights else 0.0
        return super().metrics(progress) | {"beta": beta, "highest_priority": self._highest}

    def get_state(self) -> State:
        own = {"priorities": self._tree.leaves, "highest": self._highest}
        return super().get_state() | own | {"admitted": self._admitted}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._highest, self._admitted = state["highest"], np.array(state["admitted"])
        self._tree.set_all(state["priorities"])
