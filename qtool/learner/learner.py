"""The learner: K updates in one compiled call, and Q-values to act on."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from qtool.errors import Diverged, InputError
from qtool.experience.records import Array, Batch, Observations, State
from qtool.learner.driver import Driver
from qtool.learner.model import Models
from qtool.learner.numpy_forward import Untranslatable, translate
from qtool.learner.packing import Packer
from qtool.learner.update import Update, UpdateRules
from qtool.plugin.agent import Agent


class Learner:
    """Owns the weights. Acting reads a snapshot of them that every call of `update` renews."""

    def __init__(
        self,
        models: Models,
        agent: Agent,
        optimizer: Any,
        rules: UpdateRules,
        *,
        fused_updates: int,
    ) -> None:
        # On a CPU, XLA runs a convolution that is inside a loop about ten times as slowly.
        has_convolutions = any(len(weight.shape) > 2 for weight in models.whole.weights)
        self.fused_updates = 1 if has_convolutions else fused_updates
        """K: the most updates that a batch may hold."""
        self.metric_totals: dict[str, float] = {}
        """Each metric, summed over all updates so far."""
        self._q_model = models.q
        self._update = Update(models, agent, optimizer, rules)
        self._driver = _driver_class()(self._update, models.q)
        self._learn: Callable[[], Array] | None = None
        self._published = list(map(self._update.acting, models.q.weights))
        try:
            self._forward = translate(models.q, self._lay_out_snapshot())
        except Untranslatable:
            self._published = []
            self._lay_out_snapshot()
            self._forward = self._compiled_forward

    def q(self, observations: Observations) -> Array:
        """[n, A]: the Q-values of n observations."""
        return self._forward(observations.frames)

    def prepare_to_act(self, copies: int) -> None:
        """Compile now whatever `q` would compile for up to this many observations."""
        inputs = keras.tree.flatten(self._q_model.input)
        for power in range((copies - 1).bit_length() + 1):
            self._forward({i.name: np.zeros((2**power, *i.shape[1:]), i.dtype) for i in inputs})

    @property
    def is_compiled(self) -> bool:
        return self._learn is not None

    def update(self, batch: Batch, learning_rate: float) -> Array:
        """Learn from up to K batches, one after another. Returns their errors, [K, B]."""
        updates, batch_size = batch.actions.shape
        if self._learn is None:
            self._packer = Packer(batch, self.fused_updates)
            self._learn = self._driver.compile(
                self._packer, fused_updates=self.fused_updates, published=self._published
            )
        self._packer.pack(batch, learning_rate)
        result = self._learn()
        self._snapshot[:] = result[: self._snapshot.size]
        reports = result[self._snapshot.size :].reshape(self.fused_updates, -1)[:updates]
        totals = np.add.reduce(reports[:, batch_size:], dtype=np.float64).tolist()
        if not math.isfinite(totals[0]):
            raise _diverged(f"The loss is {totals[0]}")
        earlier = self.metric_totals  # replaced whole, as another thread may be reading it
        self.metric_totals = {
            name: earlier.get(name, 0.0) + total
            for name, total in zip(self._update.metric_names, totals, strict=True)
        }
        return reports[:, :batch_size]

    def q_model(self) -> keras.Model:
        """The model to save, with the weights that act."""
        self._driver.write_back()
        for variable in self._q_model.weights:
            if (acting := self._update.acting(variable)) is not variable:
                variable.assign(acting.value)
        if not all(np.isfinite(weight).all() for weight in self._q_model.get_weights()):
            raise _diverged("A weight is no longer finite")
        return self._q_model

    def get_state(self) -> State:
        self._driver.write_back()
        return {
            "variables": [np.array(variable.numpy()) for variable in self._update.variables],
            "metric_totals": dict(self.metric_totals),
        }

    def set_state(self, state: State) -> None:
        shapes = [tuple(variable.shape) for variable in self._update.variables]
        if shapes != [value.shape for value in state["variables"]]:
            raise InputError(
                "The network or the optimizer has other weights than when the run was saved. "
                "Put its code back as it was, or begin a new run."
            )
        for variable, value in zip(self._update.variables, state["variables"], strict=True):
            variable.assign(value)
        self.metric_totals = dict(state["metric_totals"])
        self._driver.read_in()
        self._snapshot[:] = self._flat_weights()

    def _flat_weights(self) -> Array:
        weights = [variable.numpy().ravel() for variable in self._published]
        return np.concatenate([np.zeros(0, np.float32), *weights])

    def _lay_out_snapshot(self) -> Callable[[Any], Array]:
        """Make the snapshot, and return the way from a variable to its part of it."""
        self._snapshot = self._flat_weights()
        views, start = {}, 0
        for variable in self._published:
            end = start + math.prod(variable.shape)
            views[id(variable)] = self._snapshot[start:end].reshape(variable.shape)
            start = end
        return lambda variable: views[id(self._update.acting(variable))]

    def _compiled_forward(self, frames: Mapping[str, Array]) -> Array:
        rows = len(next(iter(frames.values())))
        # Padded to a power of two, so that only a few shapes are ever compiled.
        padded = np.minimum(np.arange(1 << (rows - 1).bit_length()), rows - 1)
        return self._driver.forward({name: array[padded] for name, array in frames.items()})[:rows]


def _driver_class() -> type[Driver]:
    if keras.backend.backend() == "jax":
        from qtool.learner.jax_driver import JaxDriver

        return JaxDriver
    from qtool.learner.tensorflow_driver import TensorFlowDriver

    return TensorFlowDriver


def _diverged(symptom: str) -> Diverged:
    return Diverged(
        f"{symptom}: learning has diverged. Lower optimizer.learning_rate, set "
        "optimizer.clip_norm, or shrink large rewards with env.reward_scale."
    )
