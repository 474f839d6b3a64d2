"""One gradient update, written once for all backends. A driver differentiates and repeats it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from qtool.learner.encoder import Inputs
from qtool.learner.imitation import loss_with_imitation
from qtool.learner.lookup import with_lookups
from qtool.learner.model import Models, with_noise
from qtool.learner.packing import FlatParams
from qtool.learner.shift import Shift
from qtool.learner.unroll import Scan, Unroll
from qtool.plugin import Agent, Batch, NetworkCall, Observations, Tensor
from qtool.plugin.base import NoiseInput

Outputs = dict[str, Tensor]

_ROWS_IN_CACHE = 2048
# These treat each element alone, so packing weights together does not change their step.
_ELEMENTWISE_OPTIMIZERS = {"Adam", "Adamax", "AdamW", "Nadam", "Lion", "RMSprop", "SGD"}
_ELEMENTWISE_OPTIMIZERS |= {"Adadelta", "Adagrad", "Ftrl"}


@dataclass(frozen=True, kw_only=True)
class UpdateRules:
    """The settings for what an update does besides the optimizer's step."""

    target_sync_updates: int
    target_tau: float = 1.0
    average_tau: float = 1.0
    clip_value: float | None = None
    batches_normalised: int = 0
    """The input normalisers' initial statistics count as much as this many batches."""
    shift: Shift | None = None


class WeightCopy:
    """A second set of values for some weights: the target network, or a moving average."""

    def __init__(self, weights: Iterable[Any], flat: FlatParams) -> None:
        self.weights = list(weights)
        self.originals = flat.storages(self.weights)
        self.variables = [
            keras.Variable(v.numpy(), dtype=v.dtype, trainable=False) for v in self.originals
        ]
        self._copies = dict(zip(map(id, self.originals), self.variables, strict=True))

    def of(self, storage: Any) -> Any:
        """Return the copy of a storage variable, or the variable itself if it has no copy."""
        return self._copies.get(id(storage), storage)


class Update:
    """The loss, the optimizer's step and the target's sync, and every variable that they touch."""

    def __init__(
        self,
        models: Models,
        agent: Agent,
        optimizer: Any,
        rules: UpdateRules,
        normal: Callable[[int, Any], Tensor],
    ) -> None:
        self._model, self._normalisers, self._noise = models.whole, models.normalisers, models.noise
        self._agent, self.optimizer, self._rules = agent, optimizer, rules
        self._stages, self._normal = models.stages, normal
        self._call = self._model if self._stages else with_lookups(self._model)
        self.has_lookups = self._call is not self._model
        self.layers = [self._model, *agent.extra_layers()]
        self.weights = list({id(v): v for layer in self.layers for v in layer.variables}.values())
        """All the layers' variables, including moving statistics and dropout seeds."""
        self.trainable = [variable for variable in self.weights if variable.trainable]
        is_elementwise = builtin_name(optimizer) in _ELEMENTWISE_OPTIMIZERS
        self.flat = flat = FlatParams(self.trainable if is_elementwise else ())
        optimizer.build(flat.storages(self.trainable))
        # The target network is the same layers with other weights and moving statistics. It shares
        # their seeds, and the statistics of the observations, so that both see the same inputs.
        statistics = [n.layer for n in models.normalisers] + [c.layer for c in models.centerings]
        statistics += [layer for layer in (models.value_scaler, models.bin_mixer) if layer]
        shared = {id(v) for layer in statistics for v in layer.weights}
        copied = [v for v in self._model.weights if id(v) not in shared]
        self.target = WeightCopy(copied if rules.target_sync_updates else (), flat)
        self.average = WeightCopy(models.q.trainable_weights if rules.average_tau < 1 else (), flat)
        """The weights that act and are saved. Without averaging, `of` gives the online ones."""
        self.noise_seeds = keras.random.SeedGenerator() if self._noise else None
        self.variables = [
            *flat.storages(self.weights),
            *self.target.variables,
            *self.average.variables,
            *optimizer.variables,
            *([self.noise_seeds.state] if self.noise_seeds else []),
        ]
        """All that an update changes, with the packed weights as their one storage variable."""
        self.metric_names: list[str] = []
        """Known once `loss` has been traced."""

    def target_syncs(self) -> Tensor:
        """Count the target network's syncs so far."""
        return ops.floor_divide(self.optimizer.iterations, self._rules.target_sync_updates)

    def loss(self, batch: Batch, precomputed: Outputs | None, scan: Scan) -> tuple[Tensor, Tensor]:
        """Return the loss, and a report [B + M]: each sample's error, then each metric's mean.

        `precomputed` is the target network's output for the batch's successors, if that is known.
        """
        batch = self._rules.shift.apply(batch) if self._rules.shift else batch
        successors = batch.successors

        def target(observations: Observations, training: bool = False) -> Outputs:
            if precomputed and observations is successors and not training:
                return dict(precomputed)
            return self.target_outputs(observations, training)

        unroll = self._stages and Unroll(self._stages, batch, scan, self._with_noise)
        batch = unroll.steps if unroll else batch
        self._update_normalisers(batch.observations)
        networks = self._unrolled(unroll) if unroll else (self._online_outputs, target)
        result = loss_with_imitation(self._agent, batch, *networks)
        weights = ops.ones_like(result.losses) if batch.weights is None else batch.weights
        loss = ops.mean(weights * result.losses)
        loss = loss + sum(v.regularizer(v) for v in self.trainable if v.regularizer)
        used = ops.cast(weights > 0, "float32")
        shares = used / ops.maximum(ops.sum(used), 1)
        means = [ops.sum(shares * ops.cast(m, "float32")) for m in result.metrics.values()]
        self.metric_names = ["loss", *("plugin_loss" if n == "loss" else n for n in result.metrics)]
        errors = unroll.by_sequence(result.errors * used) if unroll else result.errors
        return loss, ops.concatenate([errors, ops.stack([loss, *means])])

    def _unrolled(self, unroll: Unroll) -> tuple[NetworkCall, NetworkCall]:
        """Return the online and the target network, each of which goes through a sequence once."""
        return unroll.network(nullcontext, learns=True), unroll.network(self._target_scope)

    def apply(self, gradients: list[Tensor], learning_rate: Tensor) -> None:
        """Take the optimizer's step, and then update the target network and the moving average."""
        gradients = self.flat.join(self.trainable, gradients)
        if limit := self._rules.clip_value:  # Keras refuses to clip by both value and norm
            gradients = [ops.clip(gradient, -limit, limit) for gradient in gradients]
        self.optimizer.learning_rate = learning_rate
        self.optimizer.apply(gradients, self.flat.storages(self.trainable))
        if self._rules.target_sync_updates:
            self._sync_target()
        for average, online in zip(self.average.variables, self.average.originals, strict=True):
            average.assign(average.value + self._rules.average_tau * (online.value - average.value))

    def _sync_target(self) -> None:
        interval, tau = self._rules.target_sync_updates, self._rules.target_tau
        is_due = ops.equal(ops.mod(self.optimizer.iterations, interval), 0)
        for target, online in zip(self.target.variables, self.target.originals, strict=True):
            moved = online.value
            if tau < 1 and keras.backend.is_float_dtype(target.dtype):
                moved = target.value + tau * (online.value - target.value)
            target.assign(ops.where(is_due, moved, target.value))

    def _update_normalisers(self, observations: Observations) -> None:
        """Add a batch to the running mean and variance of all observations sampled so far."""
        for normaliser in self._normalisers:
            seen = ops.cast(self.optimizer.iterations, "float32") + self._rules.batches_normalised
            numbers = normaliser.input_model(observations.frames[normaliser.leaf.name])
            share = 1 / (seen + 1)
            mean, variance = normaliser.layer.moving_mean, normaliser.layer.moving_variance
            shift = ops.mean(numbers, axis=0) - mean
            within = (1 - share) * variance.value + share * ops.var(numbers, axis=0)
            variance.assign(within + share * (1 - share) * ops.square(shift))
            mean.assign(mean.value + share * shift)

    def _online_outputs(self, observations: Observations, training: bool = False) -> Outputs:
        return self._call(self._with_noise(observations.frames, self._noise), training=training)

    def target_outputs(self, observations: Observations, training: bool = False) -> Outputs:
        # Outside the scope, which would undo the seed's step.
        inputs = self._with_noise(observations.frames, self._noise)
        with self._target_scope():
            outputs = self._call(inputs, training=training)
        return {name: ops.stop_gradient(output) for name, output in outputs.items()}

    def _target_scope(self) -> Any:
        variables = self._model.variables
        values = self.flat.split(variables, lambda storage: self.target.of(storage).value)
        return keras.StatelessScope(list(zip(variables, values, strict=True)))

    def _with_noise(self, inputs: Inputs, noise: Sequence[NoiseInput]) -> Inputs:
        return with_noise(inputs, noise, lambda size: self._normal(size, self.noise_seeds), ops)


class PrecomputedTargets:
    """The target network's outputs for the [K, B] successors of all the updates in one call.

    A few large matrix products use the CPU's threads better than K small ones do.
    """

    def __init__(self, update: Update, successors: Observations) -> None:
        self._update, self._syncs = update, update.target_syncs()
        leading = next(iter(successors.frames.values())).shape[:2]
        rows = {name: ops.reshape(a, (-1, *a.shape[2:])) for name, a in successors.frames.items()}
        parts = [
            update.target_outputs(
                Observations(frames={n: a[start : start + _ROWS_IN_CACHE] for n, a in rows.items()})
            )
            for start in range(0, leading[0] * leading[1], _ROWS_IN_CACHE)
        ]
        self._outputs = {
            name: ops.reshape(ops.concatenate([p[name] for p in parts]), (*leading, *own.shape[1:]))
            for name, own in parts[0].items()
        }

    def at(self, index: Tensor, successors: Observations) -> Outputs:
        """Return one update's outputs, computed again if the target network has synced since."""
        return ops.cond(
            ops.equal(self._update.target_syncs(), self._syncs),
            lambda: {name: outputs[index] for name, outputs in self._outputs.items()},
            lambda: self._update.target_outputs(successors),
        )


def builtin_name(optimizer: Any) -> str:
    """Return the name of the Keras class that `make_optimizer` was given; "" for a user's class."""
    kind = type(optimizer).__bases__[0]
    return kind.__name__ if kind is getattr(keras.optimizers, kind.__name__, None) else ""
