"""Moving figures of a run."""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean

from qtool.experience.records import Episode, State


class RecentEpisodes:
    """The latest training episodes."""

    def __init__(self, window: int) -> None:
        self._returns: deque[float] = deque(maxlen=window)
        self._lengths: deque[int] = deque(maxlen=window)
        self._successes: deque[bool] = deque(maxlen=window)

    def add(self, episode: Episode) -> None:
        self._returns.append(episode.total_reward)
        self._lengths.append(episode.length)
        self._successes.append(episode.success)

    def averages(self, goal: float | None) -> bool:
        """Whether a whole window's mean return reaches the goal."""
        is_whole = len(self._returns) == self._returns.maxlen
        return goal is not None and is_whole and fmean(self._returns) >= goal

    def metrics(self) -> dict[str, float]:
        columns: dict[str, Iterable[float]] = {
            "mean_return": self._returns,
            "mean_length": self._lengths,
            "success_rate": self._successes,
        }
        return {name: fmean(values) for name, values in columns.items() if self._returns}

    def get_state(self) -> State:
        return {name: list(values) for name, values in vars(self).items()}

    def set_state(self, state: State) -> None:
        for name, values in vars(self).items():
            values.clear()
            values.extend(state[name])


class RecentMeans:
    """The means of some running totals, over the time since they were last read."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._count = 0

    def read(self, totals: Mapping[str, float], count: int) -> dict[str, float]:
        """Empty if nothing was added since."""
        added, earlier = count - self._count, self._totals
        self._totals, self._count = dict(totals), count
        return {name: (totals[name] - earlier.get(name, 0)) / added for name in totals if added}

    def get_state(self) -> State:
        return {"totals": self._totals, "count": self._count}

    def set_state(self, state: State) -> None:
        self._totals, self._count = dict(state["totals"]), state["count"]
