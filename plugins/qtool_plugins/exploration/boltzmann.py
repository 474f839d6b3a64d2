"""Boltzmann (softmax) exploration."""

from pydantic import field_validator

from qtool.plugin import (
    Array,
    Exploration,
    Metric,
    Options,
    Progress,
    QFunction,
    Schedule,
    StepCount,
    View,
    as_written,
    greedy_actions,
)


class Temperature(Schedule):
    start: float = 1.0
    end: float = 0.05
    decay_steps: StepCount = as_written("20%")


class BoltzmannOptions(Options):
    temperature: Temperature = as_written({"start": 1.0, "end": 0.05})
    """The softmax temperature, in the units of Q: an action worth this much less is e times rarer.
    It is a number or a schedule, which by default takes 20% of the run."""

    @field_validator("temperature")
    @classmethod
    def _is_not_negative(cls, temperature: Schedule) -> Schedule:
        if temperature.extremes[0] < 0:
            raise ValueError("must be at least 0")
        return temperature


class Boltzmann(Exploration):
    """Picks a legal action with a probability in proportion to exp(Q / temperature)."""

    Options = BoltzmannOptions
    glossary = {"temperature": Metric(help="The current softmax temperature.", is_headline=True)}

    def act(self, view: View, q: QFunction, progress: Progress) -> Array:
        # The Gumbel-max trick samples from the softmax without computing exp, which can overflow.
        q_values, temperature = q(view.observations), self.options.temperature.at(progress)
        noise = self.setup.rng.gumbel(size=q_values.shape)
        return greedy_actions(q_values + temperature * noise, view.observations.masks)

    def metrics(self, progress: Progress) -> dict[str, float]:
        return {"temperature": self.options.temperature.at(progress)}
