"""The update on JAX, where the variables' values are passed in and out of a pure function."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from qtool.experience.records import Array, Batch
from qtool.learner.driver import Driver, flat
from qtool.learner.packing import Packer
from qtool.learner.update import Update
from qtool.plugin.base import Tensor

Values = list[Tensor]
"""One for each of the update's variables."""


class JaxDriver(Driver):
    """Between calls the values are one flat vector per dtype: every argument costs time."""

    _state: dict[str, Tensor]

    def __init__(self, update: Update, q_model: keras.Model) -> None:
        super().__init__(update, q_model)
        self._variables = update.variables
        self._index = {id(variable): index for index, variable in enumerate(self._variables)}
        self._forward = jax.jit(self._pure_forward)
        self.read_in()

    def compile(
        self, packer: Packer, *, fused_updates: int, published: Sequence[Any]
    ) -> Callable[[], Array]:
        def learn(state: dict[str, Tensor], *packed: Tensor) -> tuple[dict[str, Tensor], Tensor]:
            updates, learning_rate = packer.header(list(packed))
            unpacked = packer.unpack(list(packed))

            # Jitted so that asking for its shape and looping over it share one trace.
            step = jax.jit(
                lambda index, values: self._step(
                    values, packer.batch(unpacked, index), learning_rate
                )
            )

            def collect(index: Any, carry: tuple[Values, Tensor]) -> tuple[Values, Tensor]:
                values, report = step(index, carry[0])
                return values, carry[1].at[index].set(report)

            values, first = self._split(state), jnp.int32(0)
            if fused_updates == 1:
                values, reports = step(first, values)
            else:
                empty = jnp.zeros((fused_updates, *step.eval_shape(first, values)[1].shape))
                values, reports = jax.lax.fori_loop(first, updates, collect, (values, empty))
            shown = [values[self._index[id(variable)]] for variable in published]
            return self._join(values, jnp), flat([*shown, reports])

        compiled = jax.jit(learn).lower(self._state, *packer.buffers).compile()

        def call() -> Array:
            self._state, result = compiled(self._state, *packer.buffers)
            return np.asarray(result)

        return call

    def _step(self, values: Values, batch: Batch, learning_rate: Tensor) -> tuple[Values, Tensor]:
        positions = [self._index[id(variable)] for variable in self.update.trainable]

        def loss_of(trainable: Values) -> tuple[Tensor, tuple[Values, Tensor]]:
            replaced = dict(enumerate(values)) | dict(zip(positions, trainable, strict=True))
            with self._scope(list(replaced.values())) as scope:
                loss, report = self.update.loss(batch)
            return loss, (self._values_in(scope), report)

        gradients, (moved, report) = jax.grad(loss_of, has_aux=True)([values[i] for i in positions])
        with self._scope(moved) as scope:
            self.update.apply(gradients, learning_rate)
        return self._values_in(scope), report

    def _pure_forward(self, state: dict[str, Tensor], frames: Mapping[str, Tensor]) -> Tensor:
        with self._scope(self._split(state)):
            return self.call_q(frames)

    def forward(self, frames: Mapping[str, Array]) -> Array:
        return np.asarray(self._forward(self._state, frames))

    def write_back(self) -> None:
        values = self._split({dtype: np.array(vector) for dtype, vector in self._state.items()})
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(jax.device_put(value))

    def read_in(self) -> None:
        self._state = jax.device_put(self._join([v.numpy() for v in self._variables], np))

    def _scope(self, values: Values) -> Any:
        return keras.StatelessScope(list(zip(self._variables, values, strict=True)))

    def _values_in(self, scope: Any) -> Values:
        return [scope.get_current_value(variable) for variable in self._variables]

    def _join(self, values: Values, library: Any) -> dict[str, Tensor]:
        groups: dict[str, Values] = {}
        for variable, value in zip(self._variables, values, strict=True):
            groups.setdefault(variable.dtype, []).append(value.ravel())
        return {dtype: library.concatenate(group) for dtype, group in groups.items()}

    def _split(self, state: dict[str, Tensor]) -> Values:
        values, starts = [], dict.fromkeys(state, 0)
        for variable in self._variables:
            start = starts[variable.dtype]
            starts[variable.dtype] = end = start + math.prod(variable.shape)
            values.append(state[variable.dtype][start:end].reshape(variable.shape))
        return values
