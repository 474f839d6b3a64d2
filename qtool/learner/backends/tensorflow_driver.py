"""Compiling, differentiating and looping on TensorFlow."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import tensorflow as tf

from qtool.learner.backends.driver import Function, Values, on_the_cpu
from qtool.learner.backends.xla_driver import Step, XlaDriver
from qtool.plugin.base import Tensor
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

    def _compile(self, function: Function, examples: Values, *, is_wide: bool = False) -> Function:
        _set_xla_flags()
        signature = [tf.TensorSpec(example.shape, example.dtype) for example in examples]
        jitted: Any = tf.function(function, jit_compile=True, autograph=False)
        call = fastest_call(jitted.get_concrete_function(*signature))
        # The device is chosen anew at each call.
        return on_the_cpu()(call) if self.gpu_name() and not self._uses_gpu else call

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
