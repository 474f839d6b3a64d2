"""Sampling batches from the replay buffer, and handing them to the learner."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qtool.errors import warn
from qtool.experience.growing_bins import mixing_matrix
from qtool.experience.returns import LARGEST_SCALED_RETURN, discounted_returns, spread_of
from qtool.experience.spaces import outside_the_bounds
from qtool.plugin import (
    Agent,
    Array,
    Batch,
    Network,
    Plan,
    Progress,
    Replay,
    Ring,
    Schedule,
    State,
    Steps,
)
from qtool.plugin.base import Part, overrides
from qtool.seeds import get_generators, set_generators
from qtool.training.demonstrations import Demonstrations
from qtool.training.timing import chunks
from qtool.training.transforms import RandomShift, divided

if TYPE_CHECKING:
    from qtool.learner.learner import Learner

_STEPS_CHECKED, _FEWEST_STEPS_PER_ENVIRONMENT, _MOST_ENVIRONMENTS_CHECKED = 8192, 256, 256
_BYTES_CHECKED = 2**22
_UPDATES_PER_SCALE, _SCALE_SLACK = 2000, 2
_CHANGES_PER_BIN = 16


@dataclass(kw_only=True)
class Trainer:
    """Owns the replay buffer and the learner. Not thread-safe: use it through the `Runner`."""

    plan: Plan
    replay: Replay
    network: Network
    agent: Agent
    learner: "Learner"
    learning_rate: Schedule
    shift: RandomShift
    progress: Progress
    normalizes_values: bool = False
    active_bins: Schedule | None = None
    demonstrations: Demonstrations | None = None
    offline_updates: float = 0
    """The number of first updates that learn from the demonstrations alone."""
    skipped_updates: int = 0
    _bins_in_use: float = 0
    _next_check_step: float = 0
    _has_doubted: bool = False
    _has_seen_an_outlier: bool = False

    def __post_init__(self) -> None:
        self._takes_feedback = overrides(self.replay, Replay, "feedback")

    def store(self, steps: Steps) -> None:
        self.replay.add(steps)
        if self.normalizes_values and self.progress.updates:
            scale, largest = self.learner.value_scale, np.abs(steps.learning_rewards).max()
            if largest > (0 if scale == 1 else LARGEST_SCALED_RETURN * _SCALE_SLACK * scale):
                self._fit_the_value_scale()

    def learn(self, updates: int, lap: Callable[[str], None] = lambda phase: None) -> None:
        """Make this many gradient updates, up to K of them in each compiled call."""
        learner, progress = self.learner, self.progress
        if not progress.updates:
            learner.center_images_on(self.ring)
        if self.normalizes_values and -progress.updates % _UPDATES_PER_SCALE < updates:
            self._fit_the_value_scale()
        if self.active_bins:
            self._grow_the_bins(self.active_bins.at(progress))
        if progress.steps >= self._next_check_step:
            self._check_recent_steps()
        rate, most = self.learning_rate.at(progress), learner.fused_updates
        sizes, shown = [updates] if updates <= most else chunks(updates, most), self.demonstrations
        if shown and progress.updates < self.offline_updates:
            for size in sizes:
                self._update(shown.batch(size, learner.q, progress, learner.value_scale), rate, lap)
            return
        for ids, own in self.replay.batches(sizes, learner.q, progress):
            batch = shown.add_to(own, learner.q, progress, learner.value_scale) if shown else own
            errors = self._update(batch, rate, lap, self._takes_feedback)
            if errors is not None:
                self.replay.feedback(ids, errors[:, : own.actions.shape[1]] if shown else errors)

    def _update(
        self, batch: Batch, rate: float, lap: Callable[[str], None], wants_errors: bool = False
    ) -> Array | None:
        learner = self.learner
        if self.shift.height_axes or learner.value_scale != 1:
            batch = divided(self.shift.apply(batch), learner.value_scale)
        lap("replay")
        phase = "learning" if learner.is_compiled else "compiling"
        errors = (learner.update if wants_errors else learner.update_without_errors)(batch, rate)
        self.progress.updates += len(batch.actions)
        lap(phase)
        return errors

    @property
    def ring(self) -> Ring:
        """The steps that tell what the task is like: the agent's own, once it has taken any."""
        is_empty = self.replay.ring.cursors.max() < self.plan.count
        return self.demonstrations.ring if self.demonstrations and is_empty else self.replay.ring

    def _grow_the_bins(self, wanted: float) -> None:
        rounded = round(wanted * _CHANGES_PER_BIN) / _CHANGES_PER_BIN  # each change takes time
        if rounded != self._bins_in_use:
            self._bins_in_use = rounded
            self.learner.set_bin_mixing(mixing_matrix(self.replay.setup.spaces.actions, rounded))

    def _returns_from(self, slots: Array) -> tuple[Array, Array]:
        ring = self.ring
        steps = ring.rewards[slots], ring.terminal[slots], ring.continues(slots)
        return discounted_returns(*steps, ring.gammas(slots, self.plan.gamma))

    def _fit_the_value_scale(self) -> None:
        """Follow the spread of recent returns. Only large changes count, as each upsets Q."""
        ring, scale = self.ring, self.learner.value_scale
        returns, _ = self._returns_from(recent_slots(ring))
        spread = spread_of(returns, largest_reward=float(np.abs(ring.rewards).max()))
        spread = max(spread, self.demonstrations.spread) if self.demonstrations else spread
        if spread and (scale == 1 or not 1 / _SCALE_SLACK <= spread / scale <= _SCALE_SLACK):
            # A scale of exactly 1 stands for none yet.
            self.learner.set_value_scale(spread * 1.001 if abs(spread - 1) < 1e-6 else spread)

    def _check_recent_steps(self) -> None:
        """Warn of observations outside their bounds, and of returns that do not suit the agent."""
        # Again each time that the run has doubled, since better play brings other returns.
        self._next_check_step, ring = max(2 * self.progress.steps, 1), self.ring
        slots = recent_slots(ring)
        agent, scale = self.agent, self.learner.value_scale
        if overrides(agent, Agent, "doubts") and not self._has_doubted:
            known, discounts = self._returns_from(slots)
            for message in agent.doubts(agent.options, known / scale, discounts):
                self._has_doubted = True
                warn(message)
        if ring is not self.replay.ring:  # its bounds were checked when it was read
            return
        spaces = self.replay.setup.spaces
        some = slots[-max(_BYTES_CHECKED // spaces.frame_bytes, 1) :]
        for leaf in spaces.leaves if len(some) and not self._has_seen_an_outlier else ():
            frames = ring.frames[leaf.name][some].reshape(len(some), -1)
            if outlier := outside_the_bounds(leaf, frames.min(axis=0), frames.max(axis=0)):
                self._has_seen_an_outlier = True
                warn(outlier)

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for plugin in self._plugins().values():
            if plugin is not self.replay or self.offline_updates < math.inf:
                metrics |= plugin.metrics(self.progress)
        if self.demonstrations and self.offline_updates < math.inf:
            metrics["imitation"] = self.demonstrations.imitation(self.progress)
        metrics["learning_rate"] = self.learning_rate.at(self.progress)
        if self.normalizes_values:
            metrics["value_scale"] = self.learner.value_scale
        if self.skipped_updates:
            metrics["skipped_updates"] = self.skipped_updates
        return metrics

    def get_state(self) -> State:
        return {
            "updates": self.progress.updates,
            "skipped_updates": self.skipped_updates,
            "generators": get_generators(self._generators()),
            "learner": self.learner.get_state(),
            **{name: plugin.get_state() for name, plugin in self._plugins().items()},
            **({"demonstrations": self.demonstrations.get_state()} if self.demonstrations else {}),
        }

    def set_state(self, state: State) -> None:
        self.progress.updates, self.skipped_updates = state["updates"], state["skipped_updates"]
        set_generators(self._generators(), state["generators"])
        self.learner.set_state(state["learner"])
        for name, plugin in self._plugins().items():
            plugin.set_state(state[name])
        if self.demonstrations:
            self.demonstrations.set_state(state["demonstrations"])

    def _plugins(self) -> dict[str, Part]:
        return {"replay": self.replay, "network": self.network, "agent": self.agent}

    def _generators(self) -> dict[str, np.random.Generator]:
        own = {"shift": self.shift.rng, "noise": self.learner.rng}
        own |= {"demonstrations": self.demonstrations.rng} if self.demonstrations else {}
        return own | {name: plugin.setup.rng for name, plugin in self._plugins().items()}


def recent_slots(ring: Ring) -> Array:
    """Return the slots of some thousands of the latest steps, each environment's in time order."""
    span = max(_STEPS_CHECKED // ring.count, _FEWEST_STEPS_PER_ENVIRONMENT) * ring.count
    starts, ends = np.maximum(ring.cursors - span, ring.oldest), ring.cursors
    stride = 1
    if ring.count > _MOST_ENVIRONMENTS_CHECKED:
        stride = max(int((ends - starts).sum()) // ring.count // (2 * _STEPS_CHECKED), 1)
    slots = ring.between(starts[::stride], ends[::stride])
    return slots[ring.is_step[slots]]
