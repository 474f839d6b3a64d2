"""What TensorFlow and JAX share: XLA compiles all the updates of a call into one loop."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from qtool.backend import default_keras_settings
from qtool.learner.backends.driver import Driver, Values, scope_with
from qtool.learner.packing import Packer, flatten
from qtool.learner.update import PrecomputedTargets
from qtool.plugin import Array, Tensor

Step = Callable[[Tensor, Values], tuple[Values, Tensor]]
"""Maps an update's index and the values before it to the values after it and its report."""


class XlaDriver(Driver):
    @abstractmethod
    def _loop(self, step: Step, values: Values, times: Tensor, most: int) -> tuple[Values, Tensor]:
        """Repeat a step in a compiled loop. Return the last values and the reports, [most, ...]."""

    @abstractmethod
    def _sharing_memory(self, array: Array) -> Tensor:
        """Return a CPU tensor that always holds what the array does, or else the array."""

    @default_keras_settings()
    def compile(
        self,
        packer: Packer,
        example: list[Tensor],
        *,
        fused_updates: int,
        returned: Sequence[Any],
        precomputes_targets: bool,
    ) -> Callable[[list[Tensor]], Tensor]:
        def learn(*arguments: Tensor) -> list[Tensor]:
            values, packed = self._split(arguments), list(arguments[len(self._joined) :])
            updates, learning_rate, unpacked = packer.unpack(packed)
            targets = None
            if precomputes_targets and (ahead := packer.batch(unpacked, slice(None)).successors):
                with scope_with(self._variables, values):
                    targets = PrecomputedTargets(self._update, ahead)

            def step(index: Tensor, values: Values) -> tuple[Values, Tensor]:
                batch, precomputed = packer.batch(unpacked, index), None
                if targets and batch.successors:
                    with scope_with(self._variables, values):
                        precomputed = targets.at(index, batch.successors)
                return self._step(values, batch, precomputed, learning_rate)

            if fused_updates == 1:
                values, reports = step(0, values)
            else:
                values, reports = self._loop(step, values, updates, fused_updates)
            wanted = [values[self._index[id(variable)]] for variable in returned]
            return [*self._join(values, ops), flatten([*wanted, reports])]

        with self._placed():
            overwrites = len(self._large) * self._in_place
            compiled = self._compile(learn, [*self._joined, *example], overwrites=overwrites)
        if not self._uses_gpu and len(example) == len(packer.buffers):
            # Converting the buffers at every call would take as long as a small update.
            shared = list(map(self._sharing_memory, packer.buffers))
        else:
            shared = []

        def call(packed: list[Tensor]) -> Tensor:
            *self._joined, result = compiled(*self._joined, *(shared or packed))
            return result

        return call
