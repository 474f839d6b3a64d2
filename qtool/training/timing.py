"""When gradient updates and other periodic things are due, and where the time goes."""

import math
from collections import defaultdict
from time import perf_counter

from qtool.plugin import Plan, State


def updates_by(plan: Plan, step: int) -> int:
    """Count the updates due by a step: after the warm-up, `updates` for every `every_steps`."""
    since = step - plan.warmup_steps
    return since // plan.every_steps * plan.updates if since > 0 else 0


def most_updates_due(plan: Plan) -> int:
    """Count the most updates that one step of all parallel environments can make due."""
    return -(-plan.count // plan.every_steps) * plan.updates


def chunks(total: int, most: int) -> list[int]:
    """Split a total into parts of at most this size."""
    whole, rest = divmod(total, most)
    return [most] * whole + [rest] * (rest > 0)


def next_multiple(interval: int | None, count: int) -> float:
    """Return the first multiple of the interval above the count, or infinity without one."""
    return (count // interval + 1) * interval if interval else math.inf


class Stopwatch:
    """Splits the time since it was made among named phases."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.elapsed = 0.0
        """The seconds up to the last lap."""
        self._started = perf_counter()

    def lap(self, phase: str) -> None:
        """Add the time since the last lap to this phase."""
        now = perf_counter() - self._started
        self.seconds[phase] += now - self.elapsed
        self.elapsed = now

    def get_state(self) -> State:
        return dict(self.seconds)

    def set_state(self, state: State) -> None:
        """Add the saved times to those that this process has taken so far."""
        for phase, seconds in state.items():
            self.seconds[phase] += seconds
            self._started -= seconds
            self.elapsed += seconds
