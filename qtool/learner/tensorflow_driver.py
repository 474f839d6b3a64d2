"""Compiling, differentiating and looping on TensorFlow."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

from qtool.learner.driver import Driver, Step, Values
from qtool.plugin.base import Tensor

# The usual schedule has many kernels ready at once, and wakes threads for them that do not pay.
_ONE_KERNEL_AFTER_ANOTHER = "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_VERSIONS_WITH_THAT_FLAG = ("2.22.",)  # XLA ends the process at one that it does not know


@cache
def _choose_the_schedule() -> None:
    """XLA reads its flags once. They are then put back, as child processes may have another XLA."""
    if "XLA_FLAGS" in os.environ or not tf.__version__.startswith(_VERSIONS_WITH_THAT_FLAG):
        return
    os.environ["XLA_FLAGS"] = _ONE_KERNEL_AFTER_ANOTHER
    try:
        tf.function(tf.identity, jit_compile=True, autograph=False)(tf.zeros(()))
    finally:
        del os.environ["XLA_FLAGS"]


class TensorFlowDriver(Driver):
    def _compile(
        self, function: Callable[..., list[Tensor]], examples: Sequence[Tensor], *, is_wide: bool
    ) -> Callable[..., Sequence[Tensor]]:
        _choose_the_schedule()
        signature = [tf.TensorSpec(example.shape, example.dtype) for example in examples]
        jitted: Any = tf.function(function, jit_compile=True, autograph=False)
        compiled = jitted.get_concrete_function(*signature)
        eager, captured, count = context.context(), compiled.captured_inputs, len(compiled.outputs)
        options = tuple(chain.from_iterable(eager.function_call_options.as_attrs().items()))

        def call(*arguments: Tensor) -> Sequence[Tensor]:
            # The public call checks its arguments for longer than a small update takes.
            # These tensors may share the arrays' memory, which is safe as the call is awaited.
            tensors = [
                EagerTensor(a, eager.device_name) if isinstance(a, np.ndarray) else a
                for a in arguments
            ]
            return execute.quick_execute(compiled.name, count, tensors + captured, options, eager)

        return call

    def _gradients(
        self, function: Callable[[Values], tuple[Tensor, Any]], at: Values
    ) -> tuple[Values, Any]:
        with tf.GradientTape() as tape:
            tape.watch(at)
            result, other = function(at)
        gradients = tape.gradient(result, at, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return [tf.convert_to_tensor(gradient) for gradient in gradients], other

    def _repeat(
        self, step: Step, values: Values, times: Tensor, most: int
    ) -> tuple[Values, Tensor]:
        def collect(index: Tensor, values: Values, reports: Any) -> tuple[Tensor, Values, Any]:
            values, report = step(index, values)
            return index + 1, values, reports.write(index, report)

        _, values, reports = tf.while_loop(
            lambda index, *_: index < times,
            collect,
            (0, values, tf.TensorArray(tf.float32, size=most)),
            maximum_iterations=most,
        )
        return values, reports.stack()
