"""The base classes of exploration strategies."""

from abc import ABC, abstractmethod

import numpy as np

from qtool.experience.records import Array, Progress, Steps, View
from qtool.experience.spaces import greedy_actions, random_actions
from qtool.plugin.base import Metric, Part, QFunction


class Exploration(Part, ABC):
    """Picks the actions of training, once the warm-up's random play is over."""

    @abstractmethod
    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        """Return [n] legal actions, one for each environment in the view."""

    def observe(self, steps: Steps, progress: Progress) -> Array | None:
        """See every step, the warm-up's too, and optionally return [n] bonus rewards to learn."""
        return None


class EpsilonGreedy(Exploration):
    """Takes a random legal action with probability ε, and otherwise the greedy one."""

    glossary = {
        "epsilon": Metric(help="The probability of a random action.", label="ε", is_headline=True)
    }

    @abstractmethod
    def epsilon(self, progress: Progress) -> float:
        """Return the probability of a random action."""

    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        rng, masks, rows = self.setup.rng, view.observations.masks, len(view.copies)
        exploring = rng.random(rows if rows > 1 else None) < self.epsilon(progress)
        explorers = np.count_nonzero(exploring) if rows > 1 else exploring  # faster for one row
        if not explorers:
            return greedy_actions(q(view.observations), masks)
        random = random_actions(rng, rows, self.setup.spaces.actions.count, masks)
        if explorers == rows:
            return random
        return np.where(exploring, random, greedy_actions(q(view.observations), masks))

    def metrics(self, progress: Progress) -> dict[str, float]:
        return {"epsilon": self.epsilon(progress)}
