"""The update as a pure function of the variables' values, and what each backend adds to run it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from qtool.experience.records import Array, Batch
from qtool.experience.ring import Ring
from qtool.learner.bundle import flattened
from qtool.learner.foresight import Foresight
from qtool.learner.packing import Packer
from qtool.learner.update import Update
from qtool.plugin.base import Tensor

Values = list[Tensor]
"""One for each of the update's variables."""
Vectors = list[Tensor]
"""The same values in few tensors: each large one as it is, then a vector for each dtype."""
Step = Callable[[Tensor, Values], tuple[Values, Tensor]]
"""An update's index and the values before it, to the values after it and its report."""

_LARGEST_JOINED = 2**17  # copying more elements costs more than another argument does


class Driver(ABC):
    """Holds the current values as a few vectors, since each argument of a call costs time.

    The Keras variables are stale until `write_back`.
    """

    _vectors: Vectors

    def __init__(self, update: Update, q_model: keras.Model) -> None:
        self._update, self._q_model = update, q_model
        self._variables = update.variables
        self._index = {id(variable): index for index, variable in enumerate(self._variables)}
        self._large: list[int] = []
        self._small: dict[str, list[int]] = {}
        """By dtype. Both hold indexes of variables."""
        for index, variable in enumerate(self._variables):
            if math.prod(variable.shape) > _LARGEST_JOINED:
                self._large.append(index)
            else:
                self._small.setdefault(variable.dtype, []).append(index)
        self._forwards: dict[object, Callable[..., Sequence[Tensor]]] = {}
        self.read_in()

    @abstractmethod
    def _compile(
        self, function: Callable[..., list[Tensor]], examples: Sequence[Tensor], *, is_wide: bool
    ) -> Callable[..., Sequence[Tensor]]:
        """Compile for arguments like these, into the call of least overhead.

        `is_wide`: it loops over products of dense layers that are worth sharing among threads.
        """

    @abstractmethod
    def _gradients(
        self, function: Callable[[Values], tuple[Tensor, Any]], at: Values
    ) -> tuple[Values, Any]:
        """The gradients of a function's first result, and its second."""

    @abstractmethod
    def _repeat(
        self, step: Step, values: Values, times: Tensor, most: int
    ) -> tuple[Values, Tensor]:
        """A compiled loop. It gives the last values and the reports, [most, ...]."""

    def compile(
        self,
        packer: Packer,
        example: list[Tensor],
        *,
        fused_updates: int,
        published: Sequence[Any],
        foresees: bool,
    ) -> Callable[[list[Tensor]], Array]:
        """A call that makes the updates that the packer has packed, as in the example.

        It returns one flat vector: the `published` variables, then K reports.
        """

        def learn(*arguments: Tensor) -> list[Tensor]:
            held = len(self._vectors)
            values, packed = self._split(list(arguments[:held])), list(arguments[held:])
            updates, learning_rate = packer.header(packed)
            unpacked, foresight = packer.unpack(packed), None
            if foresees and (successors := packer.batch(unpacked, slice(None)).successors):
                with _scope(self._variables, values):
                    foresight = Foresight(self._update, successors)

            def step(index: Tensor, values: Values) -> tuple[Values, Tensor]:
                batch, foreseen = packer.batch(unpacked, index), None
                if foresight and batch.successors:
                    with _scope(self._variables, values):
                        foreseen = foresight.at(index, batch.successors)
                return self._step(values, batch, foreseen, learning_rate)

            if fused_updates == 1:
                values, reports = step(0, values)
            else:
                values, reports = self._repeat(step, values, updates, fused_updates)
            shown = [values[self._index[id(variable)]] for variable in published]
            return [*self._join(values, ops), flattened([*shown, reports])]

        compiled = self._compile(learn, [*self._vectors, *example], is_wide=foresees)

        def call(packed: list[Tensor]) -> Array:
            *self._vectors, result = compiled(*self._vectors, *packed)
            return np.asarray(result)

        return call

    def forward(self, frames: Mapping[str, Array]) -> Array:
        """Q-values from the compiled model. Each new number of rows compiles again."""
        arguments = [*self._vectors, *frames.values()]
        kind = tuple((name, array.shape, array.dtype) for name, array in frames.items())
        if kind not in self._forwards:
            self._forwards[kind] = self._compile(
                self._pure_forward(list(frames)), arguments, is_wide=False
            )
        return np.asarray(self._forwards[kind](*arguments)[0])

    def write_back(self) -> None:
        """Make the Keras variables current."""
        values = self._split([np.array(vector) for vector in self._vectors], np)
        bundle = self._update.bundle
        values += bundle.split(bundle.members, lambda held: values[self._index[id(held)]], np)
        for variable, value in zip([*self._variables, *bundle.members], values, strict=True):
            variable.assign(self._to_device(value))

    def read_in(self) -> None:
        """Go on from the Keras variables, after they were assigned."""
        vectors = self._join([variable.numpy() for variable in self._variables], np)
        self._vectors = [self._to_device(vector) for vector in vectors]

    def keep_frames_on_device(self, ring: Ring) -> None:  # noqa: B027
        """Copy the replay buffer's frames to the GPU, if the backend can gather batches there."""

    def _to_device(self, array: Array) -> Tensor:
        return ops.convert_to_tensor(array)

    def _step(
        self,
        values: Values,
        batch: Batch,
        foreseen: dict[str, Tensor] | None,
        learning_rate: Tensor,
    ) -> tuple[Values, Tensor]:
        trainable, bundle = self._update.trainable, self._update.bundle

        def loss_of(weights: Values) -> tuple[Tensor, tuple[Values, Tensor]]:
            scope = _scope([*self._variables, *trainable], [*values, *weights])
            with scope, bundle.keeping_assignments(scope):
                loss, report = self._update.loss(batch, foreseen)
            return loss, (self._values_in(scope), report)

        weights = bundle.split(trainable, lambda held: values[self._index[id(held)]])
        gradients, (moved, report) = self._gradients(loss_of, weights)
        with _scope(self._variables, moved) as scope:
            self._update.apply(gradients, learning_rate)
        return self._values_in(scope), report

    def _pure_forward(self, names: list[str]) -> Callable[..., list[Tensor]]:
        model, update, held = self._q_model, self._update, len(self._vectors)

        def forward(*arguments: Tensor) -> list[Tensor]:
            values = self._split(list(arguments[:held]))
            frames = dict(zip(names, arguments[held:], strict=True))
            acting = update.bundle.split(
                model.variables, lambda holder: values[self._index[id(update.acting(holder))]]
            )
            with _scope(model.variables, acting):
                return [
                    model(frames if isinstance(model.input, dict) else frames[model.input.name])
                ]

        return forward

    def _values_in(self, scope: Any) -> Values:
        return [scope.get_current_value(variable) for variable in self._variables]

    def _join(self, values: Values, library: Any) -> Vectors:
        joined = (flattened([values[i] for i in group], library) for group in self._small.values())
        return [*(values[index] for index in self._large), *joined]

    def _split(self, vectors: Vectors, library: Any = ops) -> Values:
        values = dict(zip(self._large, vectors, strict=False))
        for group, vector in zip(self._small.values(), vectors[len(self._large) :], strict=True):
            end = 0
            for index in group:
                shape = self._variables[index].shape
                start, end = end, end + math.prod(shape)
                values[index] = library.reshape(vector[start:end], shape)
        return [values[index] for index in range(len(values))]


def _scope(variables: Sequence[Any], values: Sequence[Tensor]) -> Any:
    """Of a variable that comes twice, the later value counts."""
    return keras.StatelessScope(list(zip(variables, values, strict=True)))
