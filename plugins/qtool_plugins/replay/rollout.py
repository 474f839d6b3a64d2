"""Learning from only the latest steps, as in PQN (Gallici et al. 2025)."""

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
from qtool_plugins.replay.returns import evaluate_blocks, lambda_returns, target_batches


class RolloutOptions(Options):
    trace_lambda: Fraction = 0.65
    """λ of Peng's Q(λ) return: 0 gives one-step targets, and 1 sums to the end of the rollout."""


class Rollout(Replay):
    """Computes λ-returns over the steps since the last updates, learns from them and drops them.

    Each epoch goes through the steps in a new order. replay.capacity is not used.
    """

    Options = RolloutOptions
    gives = "targets"
    supported_features = ("extras",)

    @classmethod
    def conflicts(cls, options: RolloutOptions, plan: Plan) -> Iterator[str]:
        if plan.updates * plan.batch_size < plan.every_steps:
            yield (
                f"A rollout has {plan.every_steps:,} steps, and {plan.updates:,} batches of "
                f"{plan.batch_size} would leave some unlearned. Raise train.updates."
            )

    def __init__(self, options: RolloutOptions, setup: Setup) -> None:
        # A truncated step takes a second slot, and every step might be truncated.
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
        samples = sum(sizes) * self.setup.batch_size
        fresh, targets = self._take_the_rollout(q)
        epochs = [self.setup.rng.permutation(len(fresh)) for _ in range(-(-samples // len(fresh)))]
        yield from target_batches(self, fresh, targets, np.concatenate(epochs)[:samples], sizes)

    def _take_the_rollout(self, q: QFunction) -> tuple[Array, Array]:
        """Return the slots [n] of the steps since the last call, and their λ-returns [n]."""
        ring = self.ring
        starts, self._starts = np.maximum(self._starts, ring.oldest), ring.cursors.copy()
        positions = starts + np.arange(0, (ring.cursors - starts).max(), ring.count)[:, None]
        # An environment with fewer steps is padded with its newest slot, which holds no step.
        slots = np.minimum(positions, ring.cursors) % ring.size
        blocks, _ = evaluate_blocks(ring, slots, q, self.setup.gamma)
        is_step = ring.is_step[slots]
        return slots[is_step], lambda_returns(blocks, self.options.trace_lambda)[is_step]

    def get_state(self) -> State:
        return super().get_state() | {"starts": self._starts, "steps": self._steps}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._starts, self._steps = np.array(state["starts"]), state["steps"]
