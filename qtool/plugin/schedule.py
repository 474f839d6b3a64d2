"""A number that changes as a run goes on."""

import math
from typing import Any, Literal, Self

from pydantic import model_validator

from qtool.experience.records import Progress
from qtool.plugin.options import Options, StepCount, as_written


class Schedule(Options):
    """Goes from `start` to `end` and stays there. A recipe may give a plain number instead."""

    start: float
    """The value at step 0."""
    end: float
    """The value once the decay is over."""
    decay_steps: StepCount = as_written("100%")
    """How long the way from start to end takes."""
    delay_steps: StepCount = 0
    """How long the value stays at start before it begins to move."""
    shape: Literal["linear", "exponential", "cosine", "constant"] = "linear"
    """The curve from start to end."""

    @model_validator(mode="before")
    @classmethod
    def _read_a_number(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            return {"start": value, "end": value, "shape": "constant", "decay_steps": 0}
        if isinstance(value, dict) and value.get("shape") == "constant" and "start" in value:
            return {"end": value["start"], **value}
        if not isinstance(value, dict | Schedule):
            raise ValueError("must be a number, or a table such as { start = 1e-3, end = 1e-4 }")
        return value

    @model_validator(mode="after")
    def _exponential_is_positive(self) -> Self:
        if self.shape == "exponential" and min(self.start, self.end) <= 0:
            raise ValueError("needs a start and an end above 0 to be exponential")
        return self

    def at(self, progress: Progress) -> float:
        elapsed = progress.steps - self.delay_steps
        if elapsed < 0 or self.shape == "constant":
            return self.start
        if elapsed >= self.decay_steps:
            return self.end
        share = elapsed / self.decay_steps
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** share
        if self.shape == "cosine":
            share = (1 - math.cos(math.pi * share)) / 2
        return self.start + (self.end - self.start) * share

    def to_table(self) -> Any:
        if type(self) is Schedule and self.shape == "constant":
            return self.start
        return super().to_table()
