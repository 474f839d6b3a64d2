"""Compiling, differentiating and looping on TensorFlow."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from qtool.learner.backends.driver import Function, Values, on_the_cpu
from qtool.learner.backends.xla_driver import Step, XlaDriver
from qtool.plugin import Array, Tensor
from qtool.private_apis import fastest_call, stateless_optimizer_mixin

# For small networks XLA should run ops one after another: waking its threads costs more than an op.
_SEQUENTIAL = "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_VERSIONS_WITH_THAT_FLAG = ("2.22.",)  # XLA aborts the process at a flag that it does not know


@cache
def _set_xla_flags() -> None:
    """Have XLA read the flag, and then unset it, as a child process may have another XLA."""
    if "XLA_FLAGS" in os.environ or not tf.__version__.startswith(_VERSIONS_WITH_THAT_FLAG):
        return
    os.environ["XLA_FLAGS"] = _SEQUENTIAL
    try:
        tf.function(tf.identity, jit_compile=True, autograph=False)(tf.zeros(()))
    finally:
        del os.environ["XLA_FLAGS"]


class TensorFlowDriver(XlaDriver):
    optimizer_mixin = staticmethod(stateless_optimizer_mixin)

    @staticmethod
    def gpu_name() -> str | None:
        if not (gpus := tf.config.get_visible_devices("GPU")):
            return None
        return tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")

    def read_variables(self) -> None:
        """XLA computes in place only on variables, so the large values are kept in those."""
        held = getattr(self, "_joined", [])[: len(self._large)]
        super().read_variables()
        for index in range(len(self._large) * self._in_place):
            if held:  # the compiled functions have captured them
                held[index].assign(self._joined[index])
            with self._placed():
                self._joined[index] = held[index] if held else tf.Variable(self._joined[index])

    def _compile(self, function: Function, examples: Values, *, overwrites: int = 0) -> Function:
        _set_xla_flags()
        held = [example for example in examples if isinstance(example, tf.Variable)]

        def with_the_variables(*others: Tensor) -> Sequence[Tensor]:
            results = function(*(variable.read_value() for variable in held), *others)
            for variable, result in zip(held[:overwrites], results, strict=False):
                variable.assign(result)
            return results[overwrites:]

        signature = [tf.TensorSpec(other.shape, other.dtype) for other in examples[len(held) :]]
        jitted: Any = tf.function(with_the_variables, jit_compile=True, autograph=False)
        call = fastest_call(jitted.get_concrete_function(*signature))
        if self.gpu_name() and not self._uses_gpu:  # the device is chosen anew at each call
            call = on_the_cpu()(call)
        if not held:
            return call
        return lambda *arguments: [*held[:overwrites], *call(*arguments[len(held) :])]

    def _sharing_memory(self, array: Array) -> Tensor:
        with on_the_cpu():
            return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    def _gradients(self, function: Callable[[Values], Any], at: Values) -> tuple[Values, Any]:
        with tf.GradientTape() as tape:
            tape.watch(at)
            result, other = function(at)
        gradients = tape.gradient(result, at, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return [tf.convert_to_tensor(gradient) for gradient in gradients], other

    def _optimize(self, values: Values, gradients: Values, learning_rate: Tensor) -> Values:
        if self.optimizer_mixin():
            return super()._optimize(values, gradients, learning_rate)
        # Without the mixin, an optimizer works only on the real variables.
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        self._update.apply(gradients, learning_rate)
        return [tf.convert_to_tensor(variable.value) for variable in self._variables]

    def _loop(self, step: Step, values: Values, times: Tensor, most: int) -> tuple[Values, Tensor]:
        def collect(index: Tensor, values: Values, reports: Any) -> tuple[Tensor, Values, Any]:
            values, report = step(index, values)
            return index + 1, values, reports.write(index, report)

        start = (0, values, tf.TensorArray(tf.float32, size=most))
        _, values, reports = tf.while_loop(
            lambda index, *_: index < times, collect, start, maximum_iterations=most
        )
        return values, reports.stack()

    def _scan(self, step: Callable[..., Tensor], state: Tensor, rows: Values) -> Tensor:
        # Not `keras.ops.scan`, whose gradient XLA refuses for want of `maximum_iterations`.
        return tf.scan(lambda state, row: step(state, *row), rows, state)
