"""εz-greedy (Dabney et al. 2021): exploring by keeping at one action."""

import numpy as np
from pydantic import Field

from qtool.plugin import (
    Array,
    Count,
    Progress,
    QFunction,
    Setup,
    State,
    View,
    greedy_actions,
    random_actions,
)
from qtool_plugins.exploration.epsilon import Linear, LinearOptions


class EzGreedyOptions(LinearOptions):
    zeta: float = Field(default=2.0, ge=1.1, le=100)
    """A hold of n steps has a probability in proportion to n^−zeta. Lower gives longer holds."""
    max_hold_steps: Count = 10_000
    """No hold is longer."""


class EzGreedy(Linear):
    """Like `linear`, but a random action is held for a random number of steps.

    A hold ends early with its episode, or when its action is illegal.
    """

    Options = EzGreedyOptions

    def __init__(self, options: EzGreedyOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self._held = np.zeros(setup.count, np.int64)
        self._steps_left = np.zeros(setup.count, np.int64)

    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        rng, masks, rows = self.setup.rng, view.observations.masks, len(view.copies)
        actions, left = self._held[view.copies], self._steps_left[view.copies]
        left[view.first] = 0
        if masks is not None:
            left[~masks[np.arange(rows), actions]] = 0
        beginning = (left == 0) & (rng.random(rows) < self.epsilon(progress))
        if new := int(np.count_nonzero(beginning)):
            legal = None if masks is None else masks[beginning]
            actions[beginning] = random_actions(rng, new, self.setup.spaces.actions.count, legal)
            lengths = rng.zipf(self.options.zeta, new)
            left[beginning] = np.minimum(lengths, self.options.max_hold_steps)
            self._held[view.copies] = actions
        holding = left > 0
        self._steps_left[view.copies] = left - holding
        if np.count_nonzero(holding) == rows:
            return actions
        return np.where(holding, actions, greedy_actions(q(view.observations), masks))

    def get_state(self) -> State:
        return {"held": self._held, "steps_left": self._steps_left}

    def set_state(self, state: State) -> None:
        self._held[...], self._steps_left[...] = state["held"], state["steps_left"]
