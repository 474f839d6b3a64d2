"""The update as a pure function of the variables' values, and what a backend must add to run it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from qtool.backend import default_keras_settings
from qtool.learner.packing import Packer, flatten, unflatten
from qtool.learner.update import Outputs, Update
from qtool.plugin import Array, Batch, Ring, Tensor

Values = list[Tensor]
"""One tensor for each of the update's variables."""
Function = Callable[..., Sequence[Tensor]]


class Driver(ABC):
    """Compiles and runs an update, and holds the current values of its variables.

    Each argument of a call costs time, so the small variables are joined into one vector per
    dtype. The Keras variables are out of date until `write_variables`.
    """

    _joined: list[Tensor]
    _max_joined_size = 2**17  # copying a larger variable costs more than another argument does

    def __init__(
        self, update: Update, q_model: keras.Model, *, uses_gpu: bool, in_place: bool, seed: int
    ) -> None:
        self._in_place = in_place
        """An update may overwrite the large values, as no other thread reads them meanwhile."""
        self._seed = seed
        """For a backend whose random numbers are not among the variables."""
        self._uses_gpu, self._placed = uses_gpu, nullcontext if uses_gpu else on_the_cpu
        self._update, self._q_model, self._variables = update, q_model, update.variables
        self._index = {id(variable): index for index, variable in enumerate(self._variables)}
        self._large: list[int] = []
        self._small: dict[str, list[int]] = {}
        """The indexes of the small variables, by dtype."""
        for index, variable in enumerate(self._variables):
            if math.prod(variable.shape) > self._max_joined_size:
                self._large.append(index)
            else:
                self._small.setdefault(variable.dtype, []).append(index)
        self._forwards: dict[object, Function] = {}
        self.read_variables()

    @staticmethod
    @abstractmethod
    def gpu_name() -> str | None:
        """Return the name of the GPU that the backend finds, if any."""

    @staticmethod
    def normal(size: int, seeds: Any) -> Tensor:
        """Draw from the standard normal distribution, within an update."""
        return keras.random.normal((size,), seed=seeds)

    @staticmethod
    def optimizer_mixin() -> type | None:
        """Return a base class that optimizers need on this backend, if there is one."""
        return None

    def keep_frames_on_device(self, ring: Ring, *, gathers_late: bool) -> None:  # noqa: B027
        """Copy the replay buffer's frames to the GPU, if the backend can gather batches there.

        With `gathers_late`, the ring gives `FramesOnDevice` instead of arrays.
        """

    @abstractmethod
    def _compile(self, function: Function, examples: Values, *, overwrites: int = 0) -> Function:
        """Compile for arguments like the examples.

        The first `overwrites` results may take the memory of as many first arguments.
        """

    @abstractmethod
    def _gradients(self, function: Callable[[Values], Any], at: Values) -> tuple[Values, Any]:
        """Return the gradients of a function's first result, and its second result."""

    @abstractmethod
    def _scan(self, step: Callable[..., Tensor], state: Tensor, rows: Values) -> Tensor:
        """Repeat state = step(state, *row) in a loop that has a gradient, and stack the states."""

    @abstractmethod
    def compile(
        self,
        packer: Packer,
        example: list[Tensor],
        *,
        fused_updates: int,
        returned: Sequence[Any],
        precomputes_targets: bool,
    ) -> Callable[[list[Tensor]], Tensor]:
        """Compile a function that makes up to K updates from packed batches like the example.

        It returns one flat vector: the new values of the `returned` variables, then K reports.
        On a GPU it does not wait for that to be computed.
        """

    def _step(
        self, values: Values, batch: Batch, precomputed: Outputs | None, learning_rate: Tensor
    ) -> tuple[Values, Tensor]:
        trainable, flat = self._update.trainable, self._update.flat

        def loss_of(weights: Values) -> tuple[Tensor, tuple[Values, Tensor]]:
            scope = scope_with([*self._variables, *trainable], [*values, *weights])
            with scope, flat.keeping_assignments(scope):
                loss, report = self._update.loss(batch, precomputed, self._scan)
            return loss, (list(map(scope.get_current_value, self._variables)), report)

        weights = flat.split(trainable, lambda storage: values[self._index[id(storage)]])
        gradients, (after_loss, report) = self._gradients(loss_of, weights)
        return self._optimize(after_loss, gradients, learning_rate), report

    def _optimize(self, values: Values, gradients: Values, learning_rate: Tensor) -> Values:
        """Return the values after the optimizer's step."""
        with scope_with(self._variables, values) as scope:
            self._update.apply(gradients, learning_rate)
        return list(map(scope.get_current_value, self._variables))

    def forward(self, frames: Mapping[str, Array]) -> Array:
        """Return Q-values from the compiled model. Each new number of rows compiles again."""
        frames = dict(sorted(frames.items()))  # so that their order causes no compiling
        arguments = [*self._joined, *frames.values()]
        kind = tuple((name, array.shape, array.dtype) for name, array in frames.items())
        if kind not in self._forwards:
            function = partial(self._forward, list(frames))
            with default_keras_settings(), self._placed():
                self._forwards[kind] = self._compile(function, arguments)
        return self.to_host(self._forwards[kind](*arguments)[0])

    def _forward(self, names: list[str], *arguments: Tensor) -> list[Tensor]:
        model, flat, average = self._q_model, self._update.flat, self._update.average
        values = self._split(arguments)
        frames = dict(zip(names, arguments[len(self._joined) :], strict=True))
        weights = flat.split(model.variables, lambda s: values[self._index[id(average.of(s))]])
        with scope_with(model.variables, weights):
            return [model(frames if isinstance(model.input, dict) else frames[model.input.name])]

    def write_variables(self) -> None:
        """Assign the current values to the Keras variables."""
        copies = [np.array(self.to_host(tensor)) for tensor in self._joined]
        values, flat = self._split(copies, np), self._update.flat
        values += flat.split(flat.members, lambda storage: values[self._index[id(storage)]], np)
        with self._placed():
            for variable, value in zip([*self._variables, *flat.members], values, strict=True):
                variable.assign(self._to_device(value))

    def read_variables(self) -> None:
        """Take the Keras variables' values as the current ones."""
        joined = self._join([variable.numpy() for variable in self._variables], np)
        with self._placed():
            self._joined = [self._to_device(array) for array in joined]

    def _to_device(self, array: Array) -> Tensor:
        return ops.convert_to_tensor(array)

    def to_host(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)

    def _join(self, values: Values, library: Any) -> list[Tensor]:
        """Return each large value as it is, and then a vector of the small ones for each dtype."""
        vectors = (flatten([values[i] for i in group], library) for group in self._small.values())
        return [*(values[index] for index in self._large), *vectors]

    def _split(self, joined: Sequence[Tensor], library: Any = ops) -> Values:
        """Undo `_join`, and ignore any further tensors."""
        values = dict(zip(self._large, joined, strict=False))
        for group, vector in zip(self._small.values(), joined[len(self._large) :], strict=False):
            shapes = [self._variables[index].shape for index in group]
            values |= zip(group, unflatten(vector, shapes, library), strict=True)
        return [values[index] for index in range(len(values))]


@contextmanager
def on_the_cpu() -> Iterator[None]:
    """Make tensors and compile for the CPU during the block, even if there is a GPU."""
    with keras.device("cpu" if keras.backend.backend() == "torch" else "cpu:0"):
        yield


def scope_with(variables: Sequence[Any], values: Sequence[Tensor]) -> Any:
    """Make a scope in which the variables have these values. Of two for one, the later counts."""
    return keras.StatelessScope(list(zip(variables, values, strict=True)))
