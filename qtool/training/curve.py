"""A run's learning curve: whether its evaluations still rise, and whether they beat random play."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Self

from qtool.experience.records import State

NOISE_MARGIN = 2.0
"""How many standard errors of an evaluation's mean may be due to chance."""
_LEAST_GAIN = 0.02  # of all that the run has gained; less is not worth doubling its length
_PATIENCE_WITHOUT_A_GAIN = 8
_FEWEST_POINTS = 8


class Point(NamedTuple):
    """An evaluation's mean return, or the mean of several."""

    step: int
    mean: float
    standard_error: float

    def beats(self, other: "Point", errors: float = NOISE_MARGIN, least: float = 0) -> bool:
        """Return whether it is higher by more than this many standard errors, and than `least`."""
        noise = errors * math.hypot(self.standard_error, other.standard_error)
        rounding = 1e-9 * abs(other.mean)
        return self.mean - other.mean > max(noise, least, rounding)


def pooled(points: Sequence[Point]) -> Point:
    error = math.hypot(*(point.standard_error for point in points)) / len(points)
    return Point(points[-1].step, fmean(point.mean for point in points), error)


@dataclass
class Curve:
    points: list[Point] = field(default_factory=list)
    random: Point | None = None
    reopened_at: int = 0
    """The step at which a finished run was last made to go on, which counts as an improvement."""

    def between(self, start: float, end: float) -> list[Point]:
        """Return the points after one share of the run so far, up to another."""
        steps = self.points[-1].step
        return [point for point in self.points if start * steps < point.step <= end * steps]

    @property
    def highest(self) -> Point:
        return max(self.points, key=lambda point: point.mean)

    @property
    def best(self) -> Point:
        """The highest level that three evaluations in a row had, as one alone may be luck."""
        points = self.points
        triples = (points[start : start + 3] for start in range(max(len(points) - 2, 1)))
        return max(map(pooled, triples), key=lambda point: point.mean)

    @property
    def gain(self) -> float:
        """The way from random play, or else from the first evaluation, to the best level."""
        return max(self.best.mean - (self.random or self.points[0]).mean, 0)

    @property
    def beats_random(self) -> bool:
        """Whether the run has clearly beaten random play. True if that was not scored."""
        if self.random is None:
            return True
        return self.best.beats(self.random, 3) or self.highest.beats(self.random, 4)

    @property
    def has_collapsed(self) -> bool:
        """Whether the last evaluation has clearly lost half of the gain, or more."""
        half = (self.highest.mean - (self.random or self.points[0]).mean) / 2
        return self.highest.beats(self.points[-1], 4, half)

    @property
    def is_rising(self) -> bool:
        """Whether the run's last third is above its middle one, and its end is not clearly flat."""
        parts = [self.between(*shares) for shares in ((1 / 3, 2 / 3), (2 / 3, 1), (5 / 6, 1))]
        if not all(parts) or len(self.points) < _FEWEST_POINTS // 2:
            return False
        middle, last, end = map(pooled, parts)
        before = pooled(self.between(2 / 3, 5 / 6) or parts[0][-1:])
        noise = NOISE_MARGIN * math.hypot(end.standard_error, before.standard_error)
        least = _LEAST_GAIN * self.gain
        return last.beats(middle, least=2 * least) and end.mean + noise > before.mean + least

    def has_risen_since(self, share: float, least_gain: float = _LEAST_GAIN) -> bool:
        """Compare the evaluations after a share of the run with those before it.

        They have risen if their end is above the end of the earlier ones, which shows a slow rise
        under much noise, or if their best level is a new record.
        """
        before, after = self.between(0, share), self.between(share, 1)
        if not (before and after):
            return True
        least, width = least_gain * self.gain, (1 - share) / 2
        then = self.between(share - width, share) or before[-1:]
        is_higher = pooled(self.between(1 - width, 1)).beats(pooled(then), 1.5, least)
        record, earlier_record = Curve(after).best, Curve(before).best
        return is_higher or record.beats(earlier_record, 1.5, least)

    def has_plateaued(self, patience: int) -> bool:
        """Return whether neither the last `patience` steps nor the run's second half improved."""
        steps = self.points[-1].step
        if not self.beats_random:
            patience *= _PATIENCE_WITHOUT_A_GAIN
        since = min(steps - patience, steps / 2)
        if len(self.points) < _FEWEST_POINTS or since < max(self.reopened_at, 1):
            return False
        return not self.has_risen_since(since / steps)

    def get_state(self) -> State:
        points, random = list(map(list, self.points)), self.random and list(self.random)
        return {"points": points, "random": random, "reopened_at": self.reopened_at}

    @classmethod
    def from_state(cls, state: State) -> Self:
        points, random = state.get("points", ()), state.get("random")
        return cls(
            [Point(*point) for point in points],
            Point(*random) if random else None,
            state.get("reopened_at", 0),
        )
