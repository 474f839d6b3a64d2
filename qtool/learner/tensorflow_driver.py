"""Compiling, differentiating and looping on TensorFlow."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor

from qtool.learner.driver import Driver, Step, Values
from qtool.plugin.base import Tensor


class TensorFlowDriver(Driver):
    def _compile(
        self, function: Callable[..., list[Tensor]], examples: Sequence[Tensor], *, is_wide: bool
    ) -> Callable[..., Sequence[Tensor]]:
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
