"""Where the latest episodes lie in a ring."""

import numpy as np

from qtool.plugin import Array, Ring, State

_OPEN = np.iinfo(np.int64).max


class EpisodeIndex:
    """The latest episodes to have begun, the open ones included, as spans of positions."""

    def __init__(self, ring: Ring, size: int) -> None:
        self._ring = ring
        self._spans = np.zeros((size, 2), np.int64)
        """From an episode's first step to just past its last. Episode n is in row n % size."""
        self._current = np.full(ring.count, -size - 1)
        """[N]: the number of each copy's latest episode."""

    def begin(self, positions: Array, previous_ends: Array) -> None:
        """Episodes begin at these positions, in copies whose last steps came before those ends."""
        size = len(self._spans)
        for position, previous_end in zip(positions.tolist(), previous_ends.tolist(), strict=True):
            copy, number = position % self._ring.count, max(self._current.max() + 1, 0)
            if self._current[copy] >= number - size:
                self._spans[self._current[copy] % size, 1] = previous_end
            self._spans[number % size] = position, _OPEN
            self._current[copy] = number

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The starts and ends of what is left of some episodes, each as likely as any other."""
        starts, ends = self._spans.T
        copies = starts % self._ring.count
        starts = np.maximum(starts, self._ring.oldest[copies])
        ends = np.minimum(ends, self._ring.cursors[copies])
        chosen = rng.choice(np.flatnonzero(starts < ends), shape)
        return starts[chosen], ends[chosen]

    def get_state(self) -> State:
        return {"spans": self._spans, "current": self._current}

    def set_state(self, state: State) -> None:
        self._spans[...], self._current[...] = state["spans"], state["current"]
