"""The learner: K updates in one compiled call, and Q-values to act on."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from qtool.errors import Diverged, InputError
from qtool.experience.records import Array, Batch, Observations, State
from qtool.experience.ring import Ring
from qtool.learner.device import gpu_name
from qtool.learner.driver import Driver
from qtool.learner.forward import Untranslatable, padded_to_a_power_of_two, translate
from qtool.learner.model import Models, with_noise
from qtool.learner.packing import Packer
from qtool.learner.strides import unstride
from qtool.learner.update import Update, UpdateRules
from qtool.plugin.agent import Agent
from qtool.plugin.base import Tensor

_FEWEST_WEIGHTS_TO_FORESEE = 2**15  # below, compiling it costs more than it saves
_MOST_FORESEEN = 2**14  # rows, whose activations must all be held at once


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
        rng: np.random.Generator,
    ) -> None:
        self.rng = rng
        """Of the noise that explores."""
        self.gpu = gpu_name()
        # On a CPU, XLA runs a convolution that is inside a loop about ten times as slowly.
        self.convolves = any(len(weight.shape) > 2 for weight in models.whole.weights)
        self.fused_updates = 1 if self.convolves and not self.gpu else fused_updates
        """K: the most updates that a batch may hold."""
        if not self.gpu:
            unstride(models.whole)
        self.metric_totals: dict[str, float] = {}
        """Each metric, summed over all updates so far."""
        self._q_model, self._noise, self._centrings = models.q, models.noise, models.centrings
        self._update = Update(models, agent, optimizer, rules)
        self._bundle = self._update.bundle
        self._driver = _driver_class()(self._update, models.acting)
        self._learn: Callable[[list[Tensor]], Array] | None = None
        self._published = list(map(self._update.acting, self._bundle.holders(models.q.weights)))
        try:
            self._forward = translate(models.acting, self._lay_out_snapshot())
        except Untranslatable:
            self._published = []
            self._lay_out_snapshot()
            self._forward = padded_to_a_power_of_two(self._driver.forward)
        self._may_foresee = (
            bool(self._published)  # stock layers, which treat each row alone
            and not (models.noise or models.normalisers or self.gpu)
            and 1 < self.fused_updates <= rules.target_sync_updates
            and self._snapshot.size >= _FEWEST_WEIGHTS_TO_FORESEE
        )

    def q(self, observations: Observations) -> Array:
        """[n, A]: the Q-values of n observations."""
        return self._forward(with_noise(observations.frames, self._noise, _zeros, np))

    def exploring_q(self, observations: Observations) -> Array:
        """The same, with new noise if the network has any."""
        if not self._noise:
            return self._forward(observations.frames)
        return self._forward(with_noise(observations.frames, self._noise, self._draw, np))

    def _draw(self, size: int) -> Array:
        return self.rng.standard_normal(size, np.float32)

    def center_images_on(self, ring: Ring) -> None:
        """Before the first update. A mean frame that came with the starting weights is kept."""
        for centring in self._centrings:
            if not centring.layer.moving_mean.numpy().any():
                centring.layer.moving_mean.assign(centring.mean_of(ring))
                self._go_on_from_the_variables()

    def keep_frames_on_device(self, ring: Ring) -> None:
        """Keep a copy of the replay buffer's frames on the GPU, where that makes updates faster."""
        if self.convolves:
            self._driver.keep_frames_on_device(ring)

    def prepare_to_act(self, copies: int) -> None:
        """Compile now whatever `q` would compile for up to this many observations."""
        inputs = keras.tree.flatten(self._q_model.input)
        for power in range((copies - 1).bit_length() + 1):
            frames = {i.name: np.zeros((2**power, *i.shape[1:]), i.dtype) for i in inputs}
            self.q(Observations(frames=frames))

    @property
    def is_compiled(self) -> bool:
        return self._learn is not None

    def update(self, batch: Batch, learning_rate: float) -> Array:
        """Learn from up to K batches, one after another. Returns their errors, [K, B]."""
        updates, batch_size = batch.actions.shape
        if self._learn is None:
            self._packer = Packer(batch, self.fused_updates)
            self._learn = self._driver.compile(
                self._packer,
                self._packer.pack(batch, learning_rate),
                fused_updates=self.fused_updates,
                published=self._published,
                foresees=self._may_foresee and self.fused_updates * batch_size <= _MOST_FORESEEN,
            )
        result = self._learn(self._packer.pack(batch, learning_rate))
        self._snapshot[:] = result[: self._snapshot.size]
        reports = result[self._snapshot.size :].reshape(self.fused_updates, -1)
        totals = list(map(sum, reports.T[batch_size:, :updates].tolist()))
        if not math.isfinite(totals[0]):
            raise _diverged(f"The loss is {totals[0]}")
        earlier = self.metric_totals  # replaced whole, as another thread may be reading it
        self.metric_totals = {
            name: earlier.get(name, 0.0) + total
            for name, total in zip(self._update.metric_names, totals, strict=True)
        }
        return reports[:updates, :batch_size]

    def q_model(self) -> keras.Model:
        """The model to save, with the weights that act."""
        self._driver.write_back()
        weights = self._bundle.split(
            self._q_model.weights, lambda holder: self._update.acting(holder).numpy(), np
        )
        self._q_model.set_weights(weights)
        if not all(np.isfinite(weight).all() for weight in weights):
            raise _diverged("A weight is no longer finite")
        return self._q_model

    def get_state(self) -> State:
        self._driver.write_back()
        return {
            "variables": [np.array(variable.numpy()) for variable in self._update.variables],
            "shapes": self._shapes(),
            "metric_totals": dict(self.metric_totals),
        }

    def set_state(self, state: State) -> None:
        if self._shapes() != state.get("shapes"):
            raise InputError(
                "The network or the optimizer has other weights than when the run was saved. "
                "Put its code back as it was, or begin a new run."
            )
        for variable, value in zip(self._update.variables, state["variables"], strict=True):
            variable.assign(value)
        self.metric_totals = dict(state["metric_totals"])
        self._go_on_from_the_variables()

    def _shapes(self) -> list[list[int]]:
        return [list(v.shape) for v in (*self._update.variables, *self._bundle.members)]

    def _go_on_from_the_variables(self) -> None:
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

        def view_of(holder: Any) -> Array:
            return views[id(self._update.acting(holder))]

        return lambda variable: self._bundle.split([variable], view_of, np)[0]


def _zeros(size: int) -> Array:
    return np.zeros(size, np.float32)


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
