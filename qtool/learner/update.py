"""One gradient update, written once for both backends. A driver differentiates and repeats it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from qtool.experience.records import Batch, Observations
from qtool.learner.bundle import Bundle
from qtool.learner.model import Models, with_noise
from qtool.learner.optimizer import is_elementwise
from qtool.plugin.agent import Agent
from qtool.plugin.base import Tensor


@dataclass(frozen=True, kw_only=True)
class UpdateRules:
    """What an update does beside the optimizer's step."""

    target_sync_updates: int
    target_tau: float = 1.0
    average_tau: float = 1.0
    clip_value: float | None = None
    batches_normalised: int = 0
    """How many batches the normalisers' starting statistics are worth."""


class Update:
    """The loss, the optimizer's step and the target's sync, and every variable that they touch."""

    def __init__(self, models: Models, agent: Agent, optimizer: Any, rules: UpdateRules) -> None:
        model, self._normalisers = models.whole, models.normalisers
        self._model, self._agent, self._optimizer = model, agent, optimizer
        self._rules = rules
        learned = {id(v): v for layer in (model, *agent.extra_layers()) for v in layer.variables}
        self.trainable = [variable for variable in learned.values() if variable.trainable]
        self.bundle = bundle = Bundle(self.trainable if is_elementwise(optimizer) else ())
        optimizer.build(bundle.holders(self.trainable))
        # The target is the same layers with other values: moving statistics too, but not seeds.
        # Only the statistics of the observations are shared, so that both see the same numbers.
        statistics = [n.layer for n in self._normalisers] + [c.layer for c in models.centrings]
        shared = {id(v) for layer in statistics for v in layer.weights}
        self._followed = bundle.holders(
            v for v in model.weights if rules.target_sync_updates and id(v) not in shared
        )
        self.target = list(map(_copy, self._followed))
        self._averaged = bundle.holders(models.q.trainable_weights if rules.average_tau < 1 else ())
        self._averages = {id(v): _copy(v) for v in self._averaged}
        self._noise = models.noise
        self._seeds = keras.random.SeedGenerator() if self._noise else None
        self.variables = [
            *bundle.holders(learned.values()),
            *self.target,
            *self._averages.values(),
            *optimizer.variables,
            *([self._seeds.state] if self._seeds else []),
        ]
        """All that an update changes. The bundle's members are not among them: its vector is."""
        self.metric_names: list[str] = []
        """Known once `loss` has been traced."""

    def acting(self, holder: Any) -> Any:
        """The variable whose value acts, and is saved, in this one's place."""
        return self._averages.get(id(holder), holder)

    def syncs(self) -> Tensor:
        """How many the target has had."""
        return ops.floor_divide(self._optimizer.iterations, self._rules.target_sync_updates)

    def loss(self, batch: Batch, foreseen: dict[str, Tensor] | None) -> tuple[Tensor, Tensor]:
        """What to descend, and a report [B + M]: each sample's error, then each metric's mean.

        `foreseen` is what the target gives at the successors, if that is known already.
        """

        def target(observations: Observations, training: bool = False) -> dict[str, Tensor]:
            if foreseen and observations is batch.successors and not training:
                return dict(foreseen)
            return self.target_outputs(observations, training)

        self._track_observations(batch.observations)
        verdict = self._agent.loss(batch, self._online, target)
        weights = ops.ones_like(verdict.losses) if batch.weights is None else batch.weights
        loss = ops.mean(weights * verdict.losses)
        loss += sum(v.regularizer(v) for v in self.trainable if v.regularizer)
        used = ops.cast(weights > 0, "float32")
        shares = used / ops.maximum(ops.sum(used), 1)
        means = [ops.sum(shares * ops.cast(m, "float32")) for m in verdict.metrics.values()]
        self.metric_names = [
            "loss",
            *("plugin_loss" if n == "loss" else n for n in verdict.metrics),
        ]
        return loss, ops.concatenate([verdict.errors, ops.stack([loss, *means])])

    def apply(self, gradients: list[Tensor], learning_rate: Tensor) -> None:
        gradients = self.bundle.join(self.trainable, gradients)
        if limit := self._rules.clip_value:  # Keras would not clip by both value and norm
            gradients = [ops.clip(gradient, -limit, limit) for gradient in gradients]
        self._optimizer.learning_rate = learning_rate
        self._optimizer.apply(gradients, self.bundle.holders(self.trainable))
        if self._rules.target_sync_updates:
            self._sync_target()
        for online in self._averaged:
            average = self.acting(online)
            average.assign(average.value + self._rules.average_tau * (online.value - average.value))

    def _sync_target(self) -> None:
        interval, tau = self._rules.target_sync_updates, self._rules.target_tau
        is_due = ops.equal(ops.mod(self._optimizer.iterations, interval), 0)
        for target, online in zip(self.target, self._followed, strict=True):
            moved = online.value
            if tau < 1 and keras.backend.is_float_dtype(target.dtype):
                moved = target.value + tau * (online.value - target.value)
            target.assign(ops.where(is_due, moved, target.value))

    def _track_observations(self, observations: Observations) -> None:
        """Keep the mean and the variance of all that has been sampled so far."""
        for normaliser in self._normalisers:
            earlier = (
                ops.cast(self._optimizer.iterations, "float32") + self._rules.batches_normalised
            )
            numbers, share = normaliser.its_input(observations.frames), 1 / (earlier + 1)
            mean, variance = normaliser.layer.moving_mean, normaliser.layer.moving_variance
            shift = ops.mean(numbers, axis=0) - mean
            within = (1 - share) * variance.value + share * ops.var(numbers, axis=0)
            variance.assign(within + share * (1 - share) * ops.square(shift))
            mean.assign(mean.value + share * shift)

    def _online(self, observations: Observations, training: bool = False) -> dict[str, Tensor]:
        return self._model(self._inputs(observations), training=training)

    def target_outputs(
        self, observations: Observations, training: bool = False
    ) -> dict[str, Tensor]:
        targets = {id(v): target for v, target in zip(self._followed, self.target, strict=True)}
        variables = self._model.variables
        values = self.bundle.split(variables, lambda holder: targets.get(id(holder), holder).value)
        inputs = self._inputs(observations)  # out here, where the seed moves on for good
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            outputs = self._model(inputs, training=training)
        return {name: ops.stop_gradient(output) for name, output in outputs.items()}

    def _inputs(self, observations: Observations) -> Mapping[str, Tensor]:
        def draw(size: int) -> Tensor:
            return keras.random.normal((size,), seed=self._seeds)

        return with_noise(observations.frames, self._noise, draw, ops)


def _copy(variable: Any) -> Any:
    return keras.Variable(variable.numpy(), dtype=variable.dtype, trainable=False)
