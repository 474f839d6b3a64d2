"""The learner: K gradient updates in one compiled call, and Q-values to act on."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from threading import RLock
from typing import Any

import keras
import numpy as np

from qtool.errors import Diverged
from qtool.experience.recurrence import q_function
from qtool.learner import state as named
from qtool.learner.backends import driver_class
from qtool.learner.forward import Forward, Untranslatable, padded_to_a_power_of_two, translate
from qtool.learner.lookup import with_lookups
from qtool.learner.model import Models, may_convolve, with_noise
from qtool.learner.packing import Packer, flatten, unflatten
from qtool.learner.update import Update, UpdateRules
from qtool.plugin import Agent, Array, Batch, Ring, State, Tensor

_MIN_WEIGHTS_TO_PRECOMPUTE = 2**15  # with fewer, compiling it costs more time than it saves
# On a GPU these rows take no longer than one, and each new shape compiles for seconds.
_FEWEST_ROWS_ON_A_GPU = 32
_MAX_PRECOMPUTED_ROWS = 2**14  # the activations of all of them must be in memory at once


class Learner:
    """Owns the weights. `q` reads a NumPy snapshot of them, which every `update` refreshes."""

    def __init__(
        self,
        models: Models,
        agent: Agent,
        optimizer: Any,
        rules: UpdateRules,
        *,
        fused_updates: int,
        rng: np.random.Generator,
        gpu: str | None = None,
        acts_meanwhile: bool = False,
    ) -> None:
        """`acts_meanwhile`: another thread may call `q`, or read the metrics, during an update."""
        self.rng = rng
        """Draws the noise of `exploring_q`."""
        self.gpu = gpu
        """The name of the GPU that makes the updates, or None for the CPU."""
        self._may_convolve = may_convolve(models.whole)
        # On a CPU, XLA takes about ten times as long for a convolution inside a loop.
        self.fused_updates = 1 if self._may_convolve and not self.gpu else fused_updates
        """K: the most updates that one batch may hold."""
        self._lock: Any = nullcontext() if acts_meanwhile else RLock()
        """Keeps a callback's thread from reading weights that an update is overwriting."""
        self._totals: dict[str, float] = {}
        self._unread: tuple[Tensor, int] | None = None
        """The result of a call that a GPU may still be computing, and its number of updates."""
        self._q_model, self._noise, self._centerings = models.q, models.noise, models.centerings
        self._scaler, self._bin_mixer = models.value_scaler, models.bin_mixer
        self.value_scale = self._read_the_value_scale()
        """What `q` multiplies the outputs that the loss trains by."""
        self._update = update = Update(models, agent, optimizer, rules, driver_class().normal)
        (seed,) = rng.bit_generator.seed_seq.generate_state(1).tolist()  # this draws nothing
        acting = with_lookups(models.acting)
        self._driver = driver_class()(
            update, acting, uses_gpu=bool(gpu), in_place=not acts_meanwhile, seed=seed
        )
        self._learn: Callable[[list[Tensor]], Tensor] | None = None
        self._batch_shape: tuple[int, ...] = ()
        self._in_snapshot = list(map(update.average.of, update.flat.storages(models.q.weights)))
        self._snapshot = self._snapshot_values()
        parts = unflatten(self._snapshot, [variable.shape for variable in self._in_snapshot], np)
        views = dict(zip(map(id, self._in_snapshot), parts, strict=True))
        try:
            self._forward = translate(
                models.acting, lambda weight: self._acting(weight, lambda v: views[id(v)])
            )
        except Untranslatable:
            self._in_snapshot, self._snapshot = [], np.zeros(0, np.float32)
            fewest_rows = _FEWEST_ROWS_ON_A_GPU if gpu else 1
            shared = [noise.tensor.name for noise in self._noise if not noise.per_sample]
            self._forward = padded_to_a_power_of_two(self._compiled_forward, fewest_rows, shared)
        self._may_leave_unread = bool(gpu) and not (self._snapshot.size or acts_meanwhile)
        memory = models.stages.memory if models.stages else None
        self.q = q_function(self._forward_with(_zeros), memory)
        """Returns the Q-values of n observations, [n, A], without noise."""
        self.exploring_q = q_function(self._forward_with(self._draw), memory)
        """Returns them with fresh noise, if the network has noise inputs."""
        self._may_precompute_targets = (
            # A snapshot also means built-in layers, which treat each row of a batch alone.
            self._snapshot.size >= _MIN_WEIGHTS_TO_PRECOMPUTE
            and not rules.shift
            and not (models.noise or models.normalisers or update.has_lookups or memory or self.gpu)
            and 1 < self.fused_updates <= rules.target_sync_updates
        )

    def _compiled_forward(self, inputs: Mapping[str, Array]) -> Array:
        with self._lock:
            q_values = self._driver.forward(inputs)
            self._catch_up()  # nothing may act on weights that have diverged
        return q_values

    def _forward_with(self, draw: Callable[[int], Array]) -> Forward:
        if not self._noise:
            return self._forward
        return lambda inputs: self._forward(with_noise(inputs, self._noise, draw, np))

    def _draw(self, size: int) -> Array:
        return self.rng.standard_normal(size, np.float32)

    def center_images_on(self, ring: Ring) -> None:
        """Set the mean frames before the first update, unless the initial weights have them."""
        for centering in self._centerings:
            if not centering.layer.moving_mean.numpy().any():
                centering.layer.moving_mean.assign(centering.mean_frame(ring))
                self._read_variables()

    def set_value_scale(self, scale: float) -> None:
        self._catch_up()
        self._driver.write_variables()
        variance = self._scaler.moving_variance
        variance.assign(np.full(variance.shape, scale**-2, np.float32))
        self._read_variables()

    def set_bin_mixing(self, matrix: Array) -> None:
        self._driver.write_variables()
        self._bin_mixer.kernel.assign(matrix)
        self._read_variables()

    def _read_the_value_scale(self) -> float:
        return float(self._scaler.moving_variance.numpy()[0]) ** -0.5 if self._scaler else 1.0

    def keep_frames_on_device(self, ring: Ring, *, gathers_late: bool) -> None:
        """Keep a copy of the replay buffer's frames on the GPU, where that makes updates faster."""
        if self._may_convolve:
            self._driver.keep_frames_on_device(ring, gathers_late=gathers_late)

    def prepare_to_act(self, copies: int) -> None:
        """Compile in advance whatever `q` would compile for up to this many observations."""
        inputs, forward = keras.tree.flatten(self._q_model.input), self._forward_with(_zeros)
        for power in range((copies - 1).bit_length() + 1):
            forward({i.name: np.zeros((2**power, *i.shape[1:]), i.dtype) for i in inputs})

    @property
    def is_compiled(self) -> bool:
        return self._learn is not None

    def update(self, batch: Batch, learning_rate: float) -> Array:
        """Make up to K updates, one after another, and return the samples' errors: [K, B], or
        for sequences [K, B, T]."""
        result = self._read(*self._call(batch, learning_rate))
        shape = batch.actions.shape[: 2 if batch.first is None else 3]
        reports = result[self._snapshot.size :].reshape(self.fused_updates, -1)
        return reports[: shape[0], : self._batch_size].reshape(shape)

    def update_without_errors(self, batch: Batch, learning_rate: float) -> None:
        """Make the same updates. A GPU is waited for only once something needs their results."""
        if self._may_leave_unread:
            self._unread = self._call(batch, learning_rate)
        else:
            self._read(*self._call(batch, learning_rate))

    def _call(self, batch: Batch, learning_rate: float) -> tuple[Tensor, int]:
        if self._unread:  # first, as the last call may still be copying from the packer's buffers
            self._catch_up()
        shape = batch.actions.shape
        if self._learn is None or shape[1:] != self._batch_shape:  # pretraining's may differ
            self._learn = self._compile(batch, learning_rate)
        with self._lock:
            return self._learn(self._packer.pack(batch, learning_rate)), shape[0]

    def _compile(self, batch: Batch, learning_rate: float) -> Callable[[list[Tensor]], Tensor]:
        self._batch_shape = batch.actions.shape[1:]
        self._batch_size = math.prod(self._batch_shape[: 1 if batch.first is None else 2])
        self._packer = Packer(batch, self.fused_updates)
        fits = self.fused_updates * self._batch_size <= _MAX_PRECOMPUTED_ROWS
        return self._driver.compile(
            self._packer,
            self._packer.pack(batch, learning_rate),
            fused_updates=self.fused_updates,
            returned=self._in_snapshot,
            precomputes_targets=self._may_precompute_targets and fits,
        )

    def _read(self, tensor: Tensor, updates: int) -> Array:
        """Take the snapshot and the metrics from a call's result, and return that as an array."""
        result, names = self._driver.to_host(tensor), self._update.metric_names
        size = len(self._snapshot)
        self._snapshot[:] = result[:size]
        if self.fused_updates == 1:
            sums = result[-len(names) :].tolist()
        else:
            reports = result[size:].reshape(self.fused_updates, -1)
            sums = list(map(sum, reports.T[self._batch_size :, :updates].tolist()))
        if not math.isfinite(sums[0]):
            raise _diverged(f"The loss is {sums[0]}")
        if self.value_scale != 1 and "mean_q" in names:
            sums[names.index("mean_q")] *= self.value_scale
        totals = {}  # replaced whole, as another thread may be reading it
        for index, name in enumerate(names):
            totals[name] = self._totals.get(name, 0.0) + sums[index]
        self._totals = totals
        return result

    def _catch_up(self) -> None:
        if unread := self._unread:
            self._unread = None
            self._read(*unread)

    @property
    def metric_totals(self) -> dict[str, float]:
        """Each metric, summed over all updates so far."""
        self._catch_up()
        return self._totals

    def q_model(self) -> keras.Model:
        """Return the model to save, with the weights that `q` uses."""
        self._catch_up()
        self._driver.write_variables()
        weights = [self._acting(weight, lambda v: v.numpy()) for weight in self._q_model.weights]
        self._q_model.set_weights(weights)
        if not all(np.isfinite(weight).all() for weight in weights):
            raise _diverged("A weight is no longer finite")
        return self._q_model

    def get_state(self) -> State:
        self._driver.write_variables()
        return named.get_state(self._update) | {"metric_totals": dict(self.metric_totals)}

    def set_state(self, state: State) -> None:
        """Restore a state of format 2 or format 1."""
        named.set_state(self._update, {k: v for k, v in state.items() if k != "metric_totals"})
        self._totals, self._unread = dict(state["metric_totals"]), None
        self._read_variables()

    def _acting(self, weight: Any, value_of: Callable[[Any], Array]) -> Array:
        """Return the value of a weight that `q` uses: its moving average, if one is kept."""
        flat, average = self._update.flat, self._update.average
        return flat.part(weight, value_of(average.of(flat.storage_of(weight))), np)

    def _read_variables(self) -> None:
        self._driver.read_variables()
        self._snapshot[:] = self._snapshot_values()
        self.value_scale = self._read_the_value_scale()

    def _snapshot_values(self) -> Array:
        return flatten([_zeros(0), *(variable.numpy() for variable in self._in_snapshot)], np)


def _zeros(size: int) -> Array:
    return np.zeros(size, np.float32)


def _diverged(symptom: str) -> Diverged:
    return Diverged(
        f"{symptom}: learning has diverged. Lower optimizer.learning_rate, set "
        "optimizer.clip_norm, or shrink large rewards with env.reward_scale."
    )
