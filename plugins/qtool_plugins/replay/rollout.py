"""Learning from the latest steps alone, as PQN does (Gallici et al. 2025)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qtool.plugin import (
    Array,
    Batch,
    Fraction,
    Options,
    Plan,
    Progress,
    QFunction,
    Replay,
    Setup,
    State,
    Steps,
)
from qtool_plugins.replay.returns import lambda_returns
from qtool_plugins.replay.values import evaluate_blocks


class RolloutOptions(Options):
    trace_lambda: Fraction = 0.65
    """λ of Peng's return: 0 is one step, and 1 goes to the end of the rollout."""


class Rollout(Replay):
    """Computes λ-returns over the steps since the last updates, learns from them and drops them.

    The updates go through them in epochs, each in a new order. replay.capacity is not used.
    """

    Options = RolloutOptions
    gives = "targets"

    @classmethod
    def conflicts(cls, options: RolloutOptions, plan: Plan) -> Iterator[str]:
        if plan.updates * plan.batch_size < plan.every_steps:
            yield (
                f"A rollout has {plan.every_steps:,} steps, and {plan.updates:,} batches of "
                f"{plan.batch_size} would leave some unlearned. Raise train.updates."
            )

    def __init__(self, options: RolloutOptions, setup: Setup) -> None:
        # A time limit takes a second slot, and might come at every step.
        super().__init__(options, replace(setup, capacity=2 * (setup.every_steps + setup.count)))
        self._starts = self.ring.cursors.copy()
        self._steps = 0

    def add(self, steps: Steps) -> None:
        super().add(steps)
        self._steps += len(steps.copies)
        if self._steps <= self.setup.warmup_steps:
            self._starts = self.ring.cursors.copy()

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        ring, samples = self.ring, sum(sizes) * self.setup.batch_size
        fresh, targets = self._take_the_rollout(q)
        epochs = [self.setup.rng.permutation(len(fresh)) for _ in range(-(-samples // len(fresh)))]
        order = np.concatenate(epochs)[:samples].reshape(sum(sizes), -1)
        for rows in np.split(order, np.cumsum(sizes)[:-1]):
            slots = fresh[rows]
            self.count_sampled(slots)
            observations, actions = ring.observations(slots), ring.actions[slots]
            yield slots, Batch(observations=observations, actions=actions, targets=targets[rows])

    def _take_the_rollout(self, q: QFunction) -> tuple[Array, Array]:
        """[n] twice: the slots of its steps, and their returns."""
        ring = self.ring
        starts, self._starts = np.maximum(self._starts, ring.oldest), ring.cursors.copy()
        positions = starts + np.arange(0, (ring.cursors - starts).max(), ring.count)[:, None]
        # A copy with fewer steps is filled up with its newest frame, which is no step.
        slots = np.minimum(positions, ring.cursors) % ring.size
        blocks, _ = evaluate_blocks(ring, slots, q, self.setup.gamma)
        is_step = ring.is_step[slots]
        return slots[is_step], lambda_returns(blocks, self.options.trace_lambda)[is_step]

    def get_state(self) -> State:
        return super().get_state() | {"starts": self._starts, "steps": self._steps}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._starts, self._steps = np.array(state["starts"]), state["steps"]
