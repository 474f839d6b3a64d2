"""The base classes of exploration strategies."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from qtool.experience.records import Array, Progress, Steps, View
from qtool.plugin.base import Metric, Part, QFunction


class Exploration(Part, ABC):
    """Picks the actions of training, once the warm-up's random play is over."""

    @abstractmethod
    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        """Return a legal action for each environment in the view: [n], or if factored [n, D]."""

    def observe(self, steps: Steps, progress: Progress) -> Array | None:
        """See every step, the warm-up's too, and optionally return [n] bonus rewards to learn."""
        return None


class EpsilonGreedy(Exploration):
    """Takes a random legal action with probability ε, and otherwise the greedy one.

    With factored heads, each dimension is random with that probability, by itself.
    """

    glossary = {
        "epsilon": Metric(help="The probability of a random action.", label="ε", is_headline=True)
    }

    @abstractmethod
    def epsilon(self, progress: Progress) -> float:
        """Return the probability of a random action."""

    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        rng, masks, rows = self.setup.rng, view.observations.masks, len(view.copies)
        actions = self.setup.spaces.actions
        exploring: Any
        if rows == 1 and not actions.is_factored:  # faster without arrays
            explorers = exploring = rng.random() < self.epsilon(progress)
        else:
            exploring = rng.random((rows, *actions.choice_shape)) < self.epsilon(progress)
            explorers = exploring.tobytes().count(1)
        if not explorers:
            return actions.greedy(q(view.observations), masks)
        random = actions.random(rng, rows, masks)
        if explorers == random.size:
            return random
        return np.where(exploring, random, actions.greedy(q(view.observations), masks))

    def metrics(self, progress: Progress) -> dict[str, float]:
        return {"epsilon": self.epsilon(progress)}
