"""An exploration picks the actions of training."""

import numpy as np

from qtool.plugin import (
    Array,
    Exploration,
    Fraction,
    Options,
    Progress,
    QFunction,
    Setup,
    State,
    View,
    greedy_actions,
    random_actions,
)


class MyExplorationOptions(Options):
    epsilon: Fraction = 0.1
    """The probability of a random action."""
    stickiness: Fraction = 0.25
    """The probability of repeating the last action."""


class MyExploration(Exploration):
    """ε-greedy, but sometimes repeats its last action."""

    Options = MyExplorationOptions

    def __init__(self, options: MyExplorationOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._last = np.zeros(setup.count, int)

    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        rng, masks, rows = self.setup.rng, view.observations.masks, len(view.copies)
        random = random_actions(rng, rows, self.setup.spaces.actions.count, masks)
        greedy = greedy_actions(q(view.observations), masks)
        fresh = np.where(rng.random(rows) < self.options.epsilon, random, greedy)

        last = self._last[view.copies]
        sticks = ~view.first & (rng.random(rows) < self.options.stickiness)
        if masks is not None:
            sticks &= masks[np.arange(rows), last]
        self._last[view.copies] = actions = np.where(sticks, last, fresh)
        return actions

    def get_state(self) -> State:
        return {"last": self._last}

    def set_state(self, state: State) -> None:
        self._last[:] = state["last"]
