"""A replay buffer that learns from each new step, and from windows of recent episodes."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate, repeat

import numpy as np
from pydantic import Field

from qtool.plugin import (
    Array,
    Batch,
    Count,
    Plan,
    Progress,
    QFunction,
    Replay,
    Setup,
    State,
    StepCount,
    Steps,
)
from qtool_plugins.replay.transitions import UniformOptions

_OPEN = np.iinfo(np.int64).max  # the end position of an unfinished episode


class EpisodesOptions(UniformOptions):
    recent_episodes: Count = Field(default=1000, le=100_000)
    """Sample windows from this many of the latest episodes, as far as they are still stored."""
    window_steps: Count = Field(default=4, le=65_536)
    """The number of consecutive steps in a window. Windows are sampled to fill train.batch_size."""
    windows_every_steps: StepCount | None = None
    """Add windows to only one update per this many steps. By default every update has them."""
    windows_delay_steps: StepCount = 0
    """Until this step, learn only from new steps and sample no windows."""
    summed_loss: bool = False
    """Minimize the sum of the samples' losses instead of their mean."""


class Episodes(Replay):
    """Learns from each new step once, and from windows of consecutive steps in recent episodes.

    A minibatch holds its share of the new steps, followed by train.batch_size rows of windows.
    """

    Options = EpisodesOptions
    supported_features = ("extras", "factored_actions", "two_players")

    @classmethod
    def conflicts(cls, options: EpisodesOptions, plan: Plan) -> Iterator[str]:
        every = options.windows_every_steps
        if every and every * plan.updates < plan.every_steps:
            yield (
                f"replay.windows_every_steps = {every} asks for windows more often than there are "
                f"updates to hold them ({plan.updates} every {plan.every_steps} steps). Raise it, "
                "or train.updates."
            )
        if (every or options.windows_delay_steps) and plan.updates > plan.every_steps:
            yield (
                f"An update without windows needs a fresh step, but there are {plan.updates} "
                f"updates every {plan.every_steps} steps. Lower train.updates."
            )
        if options.window_steps > plan.batch_size:
            yield f"replay.window_steps must be at most train.batch_size, {plan.batch_size}."

    def __init__(self, options: EpisodesOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._spans = np.zeros((options.recent_episodes, 2), np.int64)
        """Each recent episode's start and (exclusive) end. Episode n is in row n % len(spans)."""
        self._current = np.full(setup.count, -options.recent_episodes - 1)
        """[N]: the number of each environment's latest episode."""
        self._fresh: deque[int] = deque(maxlen=setup.every_steps + setup.count)
        self._fresh_rows = -(-setup.every_steps // setup.updates)
        self._steps = 0
        self._window_updates = 0

    def add(self, steps: Steps) -> None:
        earlier = self.ring.cursors[steps.copies]
        super().add(steps)
        positions = self.ring.cursors[steps.copies] - self.ring.count
        if np.count_nonzero(steps.first):
            self._record_episodes(positions[steps.first], earlier[steps.first])
        warming_up = max(self.setup.warmup_steps - self._steps, 0)
        self._fresh.extend(positions.tolist()[warming_up:])
        self._steps += len(positions)

    def _record_episodes(self, positions: Array, previous_ends: Array) -> None:
        """Record that episodes begin at `positions`, and where the ones before them ended."""
        size, copies = len(self._spans), positions % self.ring.count
        numbers = max(self._current.max() + 1, 0) + np.arange(len(copies))
        previous = self._current[copies]
        is_recent = previous >= numbers - size
        self._spans[previous[is_recent] % size, 1] = previous_ends[is_recent]
        rows = numbers[-size:] % size
        self._spans[rows, 0], self._spans[rows, 1] = positions[-size:], _OPEN
        self._current[copies] = numbers

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        ring, fresh_rows = self.ring, self._fresh_rows
        rows = fresh_rows + self.setup.batch_size
        for size, shares in zip(sizes, self._fresh_shares(sizes), strict=True):
            positions = np.full((size, rows), -1)
            fresh = list(map(deque.popleft, repeat(self._fresh, shares.sum())))
            positions[:, :fresh_rows][np.arange(fresh_rows) < shares[:, None]] = fresh
            if due := min(self._windows_due(progress), size):
                positions[:due, fresh_rows:] = self._draw_windows(due)
                self._window_updates += due
            used = positions >= ring.oldest[positions % ring.count]
            slots = np.where(used, positions, ring.cursors.max() - ring.count) % ring.size
            batch = ring.transitions(slots, gamma=self.setup.gamma, n_step=self.options.n_step)
            # The learner takes the mean over all rows, the unused ones too.
            samples = 1 if self.options.summed_loss else np.maximum(used.sum(1, keepdims=True), 1)
            batch.weights = used * (rows / samples)
            self.count_sampled(slots[used])
            yield slots, batch

    def _fresh_shares(self, sizes: list[int]) -> list[Array]:
        """Divide the new steps among the updates as evenly as possible."""
        updates = sum(sizes)
        steps = min(updates * self.setup.every_steps // self.setup.updates, len(self._fresh))
        shares = np.diff(np.arange(updates + 1) * steps // max(updates, 1))
        return [
            shares[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]

    def _windows_due(self, progress: Progress) -> int:
        """Return how many of the coming updates get windows."""
        elapsed = progress.steps - max(self.options.windows_delay_steps, self.setup.warmup_steps)
        if elapsed <= 0:
            return 0
        if not self.options.windows_every_steps:
            return self.setup.updates * self.setup.count
        return elapsed // self.options.windows_every_steps - self._window_updates

    def _draw_windows(self, updates: int) -> Array:
        """Draw positions [updates, B], with −1 where an episode is shorter than its window."""
        rng, count, rows = self.setup.rng, self.ring.count, self.setup.batch_size
        length = self.options.window_steps
        # Draw uniformly from the episodes of which a part is still stored.
        starts, ends = self._spans.T
        copies = starts % count
        starts = np.maximum(starts, self.ring.oldest[copies])
        ends = np.minimum(ends, self.ring.cursors[copies])
        chosen = rng.choice(np.flatnonzero(starts < ends), (updates, -(-rows // length), 1))
        starts, ends = starts[chosen], ends[chosen]
        room = np.maximum((ends - starts) // count - length, 0)
        windows = starts + (rng.integers(room + 1) + np.arange(length)) * count
        return np.where(windows < ends, windows, -1).reshape(updates, -1)[:, :rows]

    def get_state(self) -> State:
        return super().get_state() | {
            "index": {"spans": self._spans, "current": self._current},
            "fresh": list(self._fresh),
            "steps": self._steps,
            "window_updates": self._window_updates,
        }

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._spans[...], self._current[...] = state["index"]["spans"], state["index"]["current"]
        self._fresh = deque(state["fresh"], self._fresh.maxlen)
        self._steps, self._window_updates = state["steps"], state["window_updates"]
