"""Adding steps up to episodes."""

import numpy as np

from qtool.experience.records import Episode, State, Steps


class EpisodeCounter:
    """The true return and the length of each copy's open episode."""

    def __init__(self, count: int, success_return: float | None) -> None:
        self._success_return = success_return
        self._returns = [0.0] * count
        self._lengths = [0] * count

    def add(self, steps: Steps) -> list[Episode]:
        """The episodes that these steps finish."""
        finished = []
        columns = (steps.copies, steps.first, steps.rewards, steps.episode_over)
        rows = zip(*[column.tolist() for column in columns], steps.infos, strict=True)
        for copy, is_first, reward, is_over, info in rows:
            if is_first:
                self._returns[copy], self._lengths[copy] = 0.0, 0
            self._returns[copy] += reward
            self._lengths[copy] += 1
            if is_over:
                finished.append(self.so_far(copy, info))
        return finished

    def length(self, copy: int) -> int:
        return self._lengths[copy]

    def so_far(self, copy: int, info: dict[str, object]) -> Episode:
        """The copy's episode as it stands, if `info` is its last."""
        total = self._returns[copy]
        reached = total > 0 if self._success_return is None else total >= self._success_return
        return Episode(
            copy=copy,
            total_reward=total,
            length=self._lengths[copy],
            success=bool(info.get("is_success", reached)),
            info=dict(info),
        )

    def get_state(self) -> State:
        return {"returns": np.array(self._returns), "lengths": np.array(self._lengths)}

    def set_state(self, state: State) -> None:
        self._returns, self._lengths = state["returns"].tolist(), state["lengths"].tolist()
