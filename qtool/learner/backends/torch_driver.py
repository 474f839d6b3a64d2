"""Tracing, differentiating and looping on PyTorch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from keras import ops

from qtool.backend import default_keras_settings, without_denormals
from qtool.errors import warn
from qtool.learner.backends import torch_graphs
from qtool.learner.backends.driver import Driver, Function, Values
from qtool.learner.packing import Packer, Path
from qtool.plugin import Array, Tensor


class TorchDriver(Driver):
    """Traces one update, and repeats it in Python. Tracing needs no compiler, on any system."""

    _max_joined_size = -1  # an argument costs nothing here

    @staticmethod
    def gpu_name() -> str | None:
        device = ops.zeros(()).device
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        return {"cpu": None, "mps": "Apple GPU"}.get(device.type, device.type.upper())

    @staticmethod
    def normal(size: int, seeds: Any) -> Tensor:
        # Keras would read the seed's value in Python, which cannot be traced.
        return torch.randn(size, device=seeds.state.value.device)

    @cached_property
    def _device(self) -> Any:
        with self._placed():
            return ops.zeros(()).device

    def read_variables(self) -> None:
        super().read_variables()
        counter = next(v for v in self._update.optimizer.variables if v.name == "iteration")
        self._updates = int(counter.numpy())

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
        paths: list[Path] = []

        def unpack(*packed: Tensor) -> Values:
            _, learning_rate, unpacked = packer.unpack(list(packed))
            paths[:] = unpacked
            return [learning_rate, *unpacked.values()]

        def step(learning_rate: Tensor, *arguments: Tensor) -> Values:
            row, values = arguments[: len(paths)], list(arguments[len(paths) :])
            batch = packer.batch(dict(zip(paths, row, strict=True)), ...)
            values, report = self._step(values, batch, None, learning_rate)
            return [*values, report]

        unpacked = self._compile(unpack, example)
        rate, *columns = unpacked(*example)
        learn, is_random = self._trace(step, [rate, *(c[0] for c in columns), *self._joined])
        wanted = [self._index[id(variable)] for variable in returned]

        def call(packed: list[Tensor]) -> Tensor:
            (rate, *columns), values, reports = unpacked(*packed), self._joined, []
            rows = zip(*(column.unbind() for column in columns), strict=True)
            with without_denormals(), self._generator_set_aside() if is_random else nullcontext():
                for index, row in zip(range(int(packed[0][0])), rows, strict=False):
                    if is_random:
                        self._seed_the_generator(self._seed + self._updates + index)
                    *values, report = learn(rate, *row, *values)
                    reports.append(report)
            self._joined, self._updates = values, self._updates + len(reports)
            reports += reports[-1:] * (fused_updates - len(reports))
            return torch.cat([*(values[i].ravel() for i in wanted), *reports])

        return call

    def _compile(self, function: Function, examples: Values, *, overwrites: int = 0) -> Function:
        def on_the_device(arguments: Sequence[Tensor]) -> Values:
            return [a if isinstance(a, torch.Tensor) else self._to_device(a) for a in arguments]

        traced = self._trace(function, on_the_device(examples))[0]
        return lambda *arguments: traced(*on_the_device(arguments))

    def _trace(self, function: Function, examples: Values) -> tuple[Function, bool]:
        """Return a faster function with the same results, and whether it may draw at random."""

        def eager(*arguments: Tensor) -> Values:
            with self._placed(), torch.no_grad():
                return [result.detach() for result in function(*arguments)]

        with without_denormals(), self._generator_set_aside():
            try:
                return torch_graphs.trace(eager, examples)
            except Exception as error:
                reason = type(error).__name__
            eager(*examples)  # a mistake in the user's code is raised here, in its usual words
        warn(
            f"PyTorch cannot trace this network or agent ({reason}), so it runs several times as "
            "slowly. The usual causes are a layer with a `seed`, or one that draws random numbers "
            "with `keras.random`, and Python code that reads a tensor's value."
        )
        return default_keras_settings()(eager), True

    def _gradients(self, function: Callable[[Values], Any], at: Values) -> tuple[Values, Any]:
        with torch.enable_grad():
            result, other = function(at := [weight.detach().requires_grad_() for weight in at])
            if not result.requires_grad:
                return list(map(torch.zeros_like, at)), other
            return list(torch.autograd.grad(result, at, materialize_grads=True)), other

    def _optimize(self, values: Values, gradients: Values, learning_rate: Tensor) -> Values:
        if self._update.optimizer.weight_decay is not None:  # which Keras applies in place
            values = [value.clone() for value in values]
        return super()._optimize(values, gradients, learning_rate)

    def _scan(self, step: Callable[..., Tensor], state: Tensor, rows: Values) -> Tensor:
        states = [state := step(state, *row) for row in zip(*map(torch.unbind, rows), strict=True)]
        return torch.stack(states)

    def _to_device(self, array: Array) -> Tensor:
        # PyTorch's own memory is aligned, and a matrix product's rounding depends on that.
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(
            self._device, copy=True
        )

    def to_host(self, tensor: Tensor) -> Array:
        return tensor.cpu().numpy()

    def _generator_set_aside(self) -> Any:
        """Restore PyTorch's global generator after a block, as an environment may use it too."""
        others = [] if self._device.type == "cpu" else [self._device.index or 0]
        return torch.random.fork_rng(others, device_type=self._device.type)

    def _seed_the_generator(self, seed: int) -> None:
        """Noise and dropout draw from it. A seed for each update makes a resumed run the same."""
        is_cpu = self._device.type == "cpu"
        generator = torch.default_generator if is_cpu else torch.get_device_module(self._device)
        generator.manual_seed(seed)
