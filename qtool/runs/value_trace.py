"""The agent's value along one episode of an evaluation."""

import numpy as np

from qtool.experience.choices import greedy_actions
from qtool.experience.records import Array, Observations, View
from qtool.plugin.base import QFunction
from qtool.training.evaluation import Policy

MOST_POINTS = 250


class ValueTrace:
    """Listens to a policy's own Q-values, so it costs no call of the network."""

    def __init__(self, q: QFunction) -> None:
        self._q = q
        self._values: list[float] = []
        self._copy: int | None = None
        self._is_over = False

    def q(self, observations: Observations) -> Array:
        self._latest = self._q(observations)
        return self._latest

    def around(self, policy: Policy) -> Policy:
        """The policy must act on `self.q`."""

        def act(view: View) -> Array:
            actions = policy(view)
            if not self._is_over:
                self._note(view)
            return actions

        return act

    def _note(self, view: View) -> None:
        if self._copy is None:
            self._copy = int(view.copies[0])
        for row in np.flatnonzero(view.copies == self._copy):
            self._is_over = bool(view.first[row] and self._values)
            if not self._is_over:
                masks, q_values = view.observations.masks, self._latest[row]
                best = greedy_actions(q_values, None if masks is None else masks[row])
                self._values.append(float(q_values[best]))

    def points(self) -> list[tuple[int, float]]:
        """Steps of the episode and V there: evenly thinned, with the first and the last."""
        count = len(self._values)
        times = np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(int).tolist()
        return [(time, self._values[time]) for time in times]
