"""Where the time goes."""

from collections import defaultdict
from time import perf_counter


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
