"""Showing the agent the returns that are played, in case they do not fit its options."""

import warnings

import numpy as np

from qtool.errors import QtoolWarning
from qtool.experience.records import Array
from qtool.experience.ring import Ring
from qtool.plugin.agent import Agent

_STEPS_SHOWN = 8192
_FEWEST_PER_COPY = 256


def discounted_returns(
    rewards: Array, terminal: Array, continues: Array, gamma: float
) -> tuple[Array, Array]:
    """From each of some steps in order: the discounted rewards as far as they are known, and
    what the rest would be multiplied by."""
    known, discounts = [0.0], [1.0]
    columns = (column[::-1].tolist() for column in (rewards, terminal, continues))
    for reward, is_terminal, goes_on in zip(*columns, strict=True):
        known.append(reward + gamma * known[-1] if goes_on else reward)
        discounts.append(gamma * discounts[-1] if goes_on else gamma * (not is_terminal))
    return np.array(known[:0:-1]), np.array(discounts[:0:-1])


class Doubts:
    """Asks each time that the run has doubled, since better play brings other returns."""

    def __init__(self, agent: Agent, ring: Ring) -> None:
        self._agent, self._ring = agent, ring
        self._next_step = 0.0

    def ask_if_due(self, step: int) -> None:
        if step < self._next_step:
            return
        self._next_step, ring = 2 * step, self._ring
        span = max(_STEPS_SHOWN // ring.count, _FEWEST_PER_COPY) * ring.count
        slots = ring.between(np.maximum(ring.cursors - span, ring.oldest), ring.cursors)
        slots = slots[ring.is_step[slots]]
        steps = ring.rewards[slots], ring.terminal[slots], ring.continues(slots)
        returns = discounted_returns(*steps, self._agent.setup.gamma)
        for doubt in self._agent.doubts(self._agent.options, *returns):
            self._next_step = np.inf
            warnings.warn(doubt, QtoolWarning, stacklevel=1)
