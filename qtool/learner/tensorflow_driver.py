"""The update on TensorFlow, whose variables change in place."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from qtool.experience.records import Array, Batch
from qtool.learner.driver import Driver, flat
from qtool.learner.packing import Packer
from qtool.plugin.base import Tensor


class TensorFlowDriver(Driver):
    def compile(
        self, packer: Packer, *, fused_updates: int, published: Sequence[Any]
    ) -> Callable[[], Array]:
        def learn(*packed: Tensor) -> Tensor:
            updates, learning_rate = packer.header(list(packed))
            unpacked = packer.unpack(list(packed))

            def step(index: Any) -> Tensor:
                return self._step(packer.batch(unpacked, index), learning_rate)

            if fused_updates == 1:
                reports = step(0)
            else:
                _, collected = tf.while_loop(
                    lambda index, _: index < updates,
                    lambda index, reports: (index + 1, reports.write(index, step(index))),
                    (0, tf.TensorArray(tf.float32, size=fused_updates)),
                    maximum_iterations=fused_updates,
                )
                reports = collected.stack()
            return flat([*published, reports])

        signature = [tf.TensorSpec(buffer.shape, buffer.dtype) for buffer in packer.buffers]
        function = tf.function(learn, jit_compile=True, autograph=False)
        compiled = function.get_concrete_function(*signature)
        captured = compiled.captured_inputs

        def call() -> Array:
            # The public call checks its arguments for longer than a small update takes.
            tensors = [tf.constant(buffer) for buffer in packer.buffers]
            return compiled._call_flat(tensors, captured).numpy()

        return call

    def _step(self, batch: Batch, learning_rate: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            loss, report = self.update.loss(batch)
        gradients = tape.gradient(
            loss,
            [variable.value for variable in self.update.trainable],
            unconnected_gradients=tf.UnconnectedGradients.ZERO,
        )
        self.update.apply([tf.convert_to_tensor(g) for g in gradients], learning_rate)
        return report

    @cached_property
    def _forward(self) -> Any:
        return tf.function(self.call_q, jit_compile=True, autograph=False)

    def forward(self, frames: Mapping[str, Array]) -> Array:
        return self._forward(frames).numpy()
