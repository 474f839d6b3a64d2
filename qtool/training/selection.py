"""Which evaluated policy is the best one."""

import math

from qtool.experience.records import State
from qtool.training.evaluation import Score

LUCK = 2.0
"""How many standard errors of a score may be luck."""


class BestPolicy:
    """Keeps the newest policy that no earlier one has clearly beaten.

    The highest of many noisy scores is mostly the luckiest, while a later policy has learned
    more. So an evaluation sets a bar at its mean less what may be luck, and a policy takes over
    if its own mean reaches the highest bar so far. The bar never falls, so a slow decline cannot
    pass step by step. Where every episode returns the same, the highest mean simply wins.
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.mean: float | None = None
        self._bar: float | None = None

    def consider(self, score: Score, step: int, *, is_confirmed: bool = False) -> bool:
        """Whether this policy is now the best. One that met the run's goal twice always is."""
        bar = -math.inf if self._bar is None else self._bar
        if score.mean < bar and not is_confirmed:
            return False
        self.step, self.mean = step, score.mean
        self._bar = max(bar, score.mean - LUCK * score.standard_error)
        return True

    def get_state(self) -> State:
        return {"step": self.step, "mean": self.mean, "bar": self._bar}

    def set_state(self, state: State) -> None:
        self.step, self.mean, self._bar = state["step"], state["mean"], state["bar"]
