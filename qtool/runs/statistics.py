"""Moving figures of a run."""

from collections.abc import Mapping

import numpy as np

from qtool.experience.records import Episode, State


class RecentEpisodes:
    """The latest training episodes."""

    def __init__(self, window: int) -> None:
        self._window = np.zeros((3, window))
        """Returns, lengths and successes. Episode n is in column n % window."""
        self._episodes = 0
        self._best_mean: float | None = None
        """Of whole windows only: the first few episodes would be the luckiest."""

    def add(self, episode: Episode) -> None:
        size = self._window.shape[1]
        self._window[:, self._episodes % size] = (
            episode.total_reward,
            episode.length,
            episode.success,
        )
        self._episodes += 1
        if self._episodes >= size:
            mean = float(self._window[0].sum()) / size
            self._best_mean = mean if self._best_mean is None else max(mean, self._best_mean)

    def has_reached(self, goal: float | None) -> bool:
        """Whether there is a whole window, and its mean return is at least the goal."""
        size = self._window.shape[1]
        return goal is not None and self._episodes >= size and self._window[0].sum() / size >= goal

    def metrics(self) -> dict[str, float]:
        if not self._episodes:
            return {}
        returns, lengths, successes = self._window[:, : self._episodes]
        return {
            "mean_return": float(returns.mean()),
            "std_return": float(returns.std()),
            **({} if self._best_mean is None else {"best_mean_return": self._best_mean}),
            "mean_length": float(lengths.mean()),
            "success_rate": float(successes.mean()),
        }

    def get_state(self) -> State:
        return {"window": self._window, "episodes": self._episodes, "best_mean": self._best_mean}

    def set_state(self, state: State) -> None:
        self._window[...] = state["window"]
        self._episodes, self._best_mean = state["episodes"], state["best_mean"]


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
