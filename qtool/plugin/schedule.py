"""Schedules: numbers that change during a run, such as the learning rate or ε."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from qtool.errors import warn
from qtool.experience.records import Progress
from qtool.plugin.options import (
    Count,
    Fraction,
    Options,
    StepCount,
    ValidationContext,
    as_written,
    read_percent,
)

_BY_STEPS = ("decay_steps", "delay_steps")
_REPLACES = {
    "points": ("start", "end", *_BY_STEPS, "decay_episodes", "decay_minutes", "shape"),
    "decay_minutes": (*_BY_STEPS, "decay_episodes"),
    "decay_episodes": _BY_STEPS,
}


class Schedule(Options):
    """A number that moves from `start` to `end` and stays there, or that follows `points`.

    A recipe may give a plain number instead, or a plain list of points.
    """

    start: float
    """The value at step 0."""
    end: float
    """The value once the decay is over."""
    decay_steps: StepCount = as_written("100%")
    """The number of steps over which the value moves from `start` to `end`."""
    delay_steps: StepCount = 0
    """The number of steps for which the value stays at `start` before it begins to move."""
    decay_episodes: Count | None = None
    """The number of episodes over which the value moves. It replaces `decay_steps`."""
    decay_minutes: float | None = Field(default=None, gt=0)
    """The number of minutes over which the value moves, by the clock of `train.max_minutes`. It
    replaces `decay_steps`. A run with it cannot be repeated exactly."""
    shape: Literal["linear", "exponential", "cosine", "constant"] = "linear"
    """The shape of the curve from `start` to `end`."""
    points: list[tuple[StepCount, float]] | None = None
    """Interpolate linearly through [[step, value], ...]. It replaces the schedule's other keys."""

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int | float):
            return {"start": value, "end": value, "shape": "constant", "decay_steps": 0}
        if isinstance(value, list):
            value = {"points": value}
        if isinstance(value, Schedule):
            return value
        if not isinstance(value, dict):
            raise ValueError(
                "must be a number, a table such as { start = 1e-3, end = 1e-4 }, "
                "or points such as [[0, 1e-3], [50_000, 1e-4]]"
            )
        value = _without_replaced(value)
        if _is_on(value.get("points")):
            return {"start": 0, "end": 0, **value}
        if value.get("shape") == "constant" and "start" in value:
            return {"end": value["start"], **value}
        run = info.context or ValidationContext()
        percent = read_percent(value.get("decay_steps", cls.model_fields["decay_steps"].default))
        has_own_clock = value.get("decay_episodes") or value.get("decay_minutes")
        if run.has_step_limit or not percent or has_own_clock:
            return value
        return _without_a_step_limit(value, percent, run)

    @field_validator("points", mode="before")
    @classmethod
    def _points_are_pairs(cls, points: Any) -> Any:
        if isinstance(points, list) and not (
            points and all(isinstance(p, list | tuple) and len(p) == 2 for p in points)
        ):
            raise ValueError("must be pairs of a step and a value, as in [[0, 1.0], [5000, 0.1]]")
        return points

    @model_validator(mode="after")
    def _check_the_curve(self) -> Self:
        if self.shape == "exponential" and not self.points and min(self.start, self.end) <= 0:
            raise ValueError("needs a start and an end above 0 to be exponential")
        if any(a[0] > b[0] for a, b in pairwise(self.points or ())):
            raise ValueError("needs its `points` in the order of their steps")
        return self

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        values = [value for _, value in self.points] if self.points else [self.start, self.end]
        return min(values), max(values)

    def at(self, progress: Progress) -> float:
        """Return the value at this point of the run."""
        own = self.__dict__  # it is read at every step, and pydantic's attributes are slow
        if own["points"]:
            return _interpolate(own["points"], progress.steps)
        if own["shape"] == "constant":
            return own["start"]
        elapsed, length = _position(own, progress)
        if not 0 <= elapsed < length:
            return own["start" if elapsed < 0 else "end"]
        share = elapsed / length
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** share
        if self.shape == "cosine":
            share = (1 - math.cos(math.pi * share)) / 2
        return self.start + (self.end - self.start) * share

    def share_done(self, progress: Progress) -> float:
        """Return how much of the way to its last value it has gone, from 0 to 1."""
        elapsed, length = _position(self.__dict__, progress)
        if self.points:
            elapsed, length = progress.steps, self.points[-1][0]
        is_over = elapsed >= length or len(set(self.extremes)) == 1 or self.shape == "constant"
        return 1.0 if is_over else max(elapsed, 0) / max(length, 1e-9)

    def _to_table(self) -> dict[str, Any]:
        table = super()._to_table()
        unused = {name for key, names in _REPLACES.items() if table.get(key) for name in names}
        return {name: value for name, value in table.items() if name not in unused}

    def _as_value(self) -> Any:
        table = self._to_table()
        return self.start if self.shape == "constant" else table.get("points") or table


class FractionSchedule(Schedule):
    """A schedule that stays from 0 to 1."""

    start: Fraction
    """The value at step 0."""
    end: Fraction
    """The value once the decay is over."""
    points: list[tuple[StepCount, Fraction]] | None = None
    """Interpolate linearly through [[step, value], ...]. It replaces the schedule's other keys."""


def _position(schedule: dict[str, Any], progress: Progress) -> tuple[float, float]:
    """Return how far the decay has gone, and its length, in the schedule's own unit."""
    if schedule["decay_minutes"]:
        return progress.seconds / 60, schedule["decay_minutes"]
    if schedule["decay_episodes"]:
        return progress.episodes, schedule["decay_episodes"]
    return progress.steps - schedule["delay_steps"], schedule["decay_steps"]


def _without_a_step_limit(table: dict[str, Any], percent: float, run: ValidationContext) -> Any:
    """Read a percentage as a share of `train.episodes`, in a run that has no `train.steps`."""
    if run.run_episodes and not table.get("delay_steps"):
        episodes = max(round(run.run_episodes * percent / 100), 1)
        return {**table, "decay_steps": 0, "decay_episodes": episodes}
    if percent >= 100:
        warn(
            f"A schedule should last the whole run, but there is no train.steps, so it assumes "
            f"{run.run_steps:,} steps. Give the schedule its own `decay_steps` or `decay_minutes`."
        )
    return table


def _is_on(value: Any) -> bool:
    return value is not None and value is not False


def _without_replaced(table: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that another replaces. Only warn, as a recipe may have inherited them."""
    for key, names in _REPLACES.items():
        if _is_on(table.get(key)) and (unused := [n for n in names if _is_on(table.get(n))]):
            if (key, unused) != ("decay_minutes", ["decay_steps"]):  # as qtool itself advises
                warn(
                    f"A schedule with `{key}` does not use {', '.join(unused)}. "
                    f"Leave those out, or set `{key}` to false."
                )
            table = {name: value for name, value in table.items() if name not in unused}
    return table


def _interpolate(points: list[tuple[int, float]], step: int) -> float:
    passed = bisect_right(points, step, key=lambda point: point[0])
    if passed in (0, len(points)):
        return points[-1 if passed else 0][1]
    (left, start), (right, end) = points[passed - 1 : passed + 1]
    return start + (end - start) * (step - left) / (right - left)
