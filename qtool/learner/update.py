"""One gradient update, written once for both backends. A driver differentiates and repeats it."""

from typing import Any

import keras
from keras import ops

from qtool.experience.records import Batch, Observations
from qtool.plugin.agent import Agent
from qtool.plugin.base import Tensor


class Update:
    """The loss, the optimizer's step and the target's sync, and every variable that they touch."""

    def __init__(
        self, model: keras.Model, agent: Agent, optimizer: Any, *, target_sync_updates: int
    ) -> None:
        self._model, self._agent, self._optimizer = model, agent, optimizer
        self._sync_updates = target_sync_updates
        learned = {id(v): v for layer in (model, *agent.extra_layers()) for v in layer.variables}
        self.trainable = [variable for variable in learned.values() if variable.trainable]
        optimizer.build(self.trainable)
        # The target is the same layers with other values: moving statistics too, but not seeds.
        self.target = [
            keras.Variable(variable.numpy(), dtype=variable.dtype, trainable=False)
            for variable in (model.weights if target_sync_updates else ())
        ]
        self.variables = [*learned.values(), *self.target, *optimizer.variables]
        self.metric_names: list[str] = []
        """Known once `loss` has been traced."""

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What to descend, and a report [B + M]: each sample's error, then each metric's mean."""
        verdict = self._agent.loss(batch, self._online, self._target)
        weights = ops.ones_like(verdict.losses) if batch.weights is None else batch.weights
        loss = ops.mean(weights * verdict.losses)
        loss += sum(v.regularizer(v) for v in self.trainable if v.regularizer)
        used = ops.cast(weights > 0, "float32")
        shares = used / ops.maximum(ops.sum(used), 1)
        means = [ops.sum(shares * ops.cast(m, "float32")) for m in verdict.metrics.values()]
        self.metric_names = ["loss", *verdict.metrics]
        return loss, ops.concatenate([verdict.errors, ops.stack([loss, *means])])

    def apply(self, gradients: list[Tensor], learning_rate: Tensor) -> None:
        self._optimizer.learning_rate = learning_rate
        self._optimizer.apply(gradients, self.trainable)
        if self._sync_updates:
            is_due = ops.equal(ops.mod(self._optimizer.iterations, self._sync_updates), 0)
            for target, online in zip(self.target, self._model.weights, strict=True):
                target.assign(ops.where(is_due, online.value, target.value))

    def _online(self, observations: Observations, training: bool = False) -> dict[str, Tensor]:
        return self._model(observations.frames, training=training)

    def _target(self, observations: Observations, training: bool = False) -> dict[str, Tensor]:
        values = {
            id(v): target for v, target in zip(self._model.weights, self.target, strict=False)
        }
        with keras.StatelessScope([(v, values.get(id(v), v)) for v in self._model.variables]):
            outputs = self._online(observations, training)
        return {name: ops.stop_gradient(output) for name, output in outputs.items()}
