"""When updates, and other periodic things, are due."""

import math
from dataclasses import dataclass
from typing import Self

from qtool.recipe.tables import TrainTable


@dataclass(frozen=True, kw_only=True)
class Cadence:
    """After the warm-up, `updates` for every `every_steps`. Steps left over carry forward."""

    warmup_steps: int
    every_steps: int
    updates: int

    @classmethod
    def of(cls, train: TrainTable) -> Self:
        return cls(
            warmup_steps=train.warmup_steps, every_steps=train.every_steps, updates=train.updates
        )

    def updates_by(self, step: int) -> int:
        """All that have become due until then."""
        return max(step - self.warmup_steps, 0) // self.every_steps * self.updates

    def most_due(self, count: int) -> int:
        """The most that one step of `count` copies can make due."""
        return -(-count // self.every_steps) * self.updates


def chunks(total: int, most: int) -> list[int]:
    whole, rest = divmod(total, most)
    return [most] * whole + [rest] * (rest > 0)


def next_multiple(interval: int | None, count: int) -> float:
    return (count // interval + 1) * interval if interval else math.inf


def passes_multiple(interval: int | None, before: int, after: int) -> bool:
    """Whether a count has come to another multiple of the interval. Never, without an interval."""
    return after // interval > before // interval if interval else False
