"""ε-greedy explorations whose ε depends on the step alone."""

from qtool.plugin import EpsilonGreedy, Fraction, Options, Progress, Schedule, StepCount, as_written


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


class LinearOptions(Schedule):
    start: Fraction = 1.0
    """The probability of a random action at step 0."""
    end: Fraction = 0.05
    """The probability once the decay is over."""
    decay_steps: StepCount = as_written("20%")
    """How long the way from start to end takes."""


class Linear(EpsilonGreedy):
    """ε-greedy with an ε that falls as the steps go by."""

    Options = LinearOptions

    def epsilon(self, progress: Progress) -> float:
        return self.options.at(progress)
