"""Where the time goes."""

from collections import defaultdict
from time import perf_counter

from qtool.experience.records import State


class Stopwatch:
    """Charges all the time since it was started to one phase or another."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._started = self._last = perf_counter()

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to this phase."""
        now = perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now

    @property
    def elapsed(self) -> float:
        """Up to the last lap."""
        return self._last - self._started

    def get_state(self) -> State:
        return dict(self.seconds)

    def set_state(self, state: State) -> None:
        """The time that this process has taken so far comes on top."""
        for phase, seconds in state.items():
            self.seconds[phase] += seconds
            self._started -= seconds
