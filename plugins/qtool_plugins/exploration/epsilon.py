"""ε-greedy explorations whose ε depends on the run's progress alone."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from qtool.plugin import (
    EpsilonGreedy,
    Fraction,
    FractionSchedule,
    Options,
    Progress,
    StepCount,
    as_written,
)


class Greedy(EpsilonGreedy):
    """Always the action of highest value."""

    def epsilon(self, progress: Progress) -> float:
        return 0.0


class ConstantOptions(Options):
    epsilon: Fraction = 0.1
    """The probability of a random action."""


class Constant(EpsilonGreedy):
    """ε-greedy with a fixed ε."""

    Options = ConstantOptions

    def epsilon(self, progress: Progress) -> float:
        return self.options.epsilon


class LinearOptions(FractionSchedule):
    start: Fraction = 1.0
    """The probability of a random action at step 0."""
    end: Fraction = 0.05
    """The probability once the decay is over."""
    decay_steps: StepCount = as_written("20%")
    """How long the way from start to end takes."""


class Linear(EpsilonGreedy):
    """ε-greedy with an ε that falls as the steps go by."""

    Options: ClassVar[Any] = LinearOptions

    def epsilon(self, progress: Progress) -> float:
        return self.options.at(progress)


class _FallingOptions(Options):
    start: Fraction = 1.0
    """The probability of a random action at first."""
    end: Fraction = 0.01
    """The probability falls no lower than this."""

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.end > self.start:
            raise ValueError(f"lowers ε, so its `end` must be at most its `start` of {self.start}")
        return self


class PerEpisodeOptions(_FallingOptions):
    factor: Fraction = 0.99
    """ε is multiplied by this after each episode of any copy."""


class PerEpisode(EpsilonGreedy):
    """ε-greedy with an ε that shrinks by a factor after each episode."""

    Options = PerEpisodeOptions

    def epsilon(self, progress: Progress) -> float:
        return max(self.options.start * self.options.factor**progress.episodes, self.options.end)


class OnSuccessOptions(_FallingOptions):
    decrement: Fraction = 0.001
    """ε is lowered by this after each successful episode of any copy."""


class OnSuccess(EpsilonGreedy):
    """ε-greedy with an ε that falls only when an episode succeeds."""

    Options = OnSuccessOptions

    def epsilon(self, progress: Progress) -> float:
        lowered = self.options.start - self.options.decrement * progress.successes
        return max(lowered, self.options.end)
