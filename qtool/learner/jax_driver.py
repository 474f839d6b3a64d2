"""Compiling, differentiating and looping on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp

from qtool.experience.records import Array
from qtool.experience.ring import Ring
from qtool.learner.device_frames import copy_to_the_device
from qtool.learner.driver import Driver, Step, Values
from qtool.plugin.base import Tensor

# The usual schedule has many kernels ready at once, and wakes threads for them that do not pay.
_ONE_KERNEL_AFTER_ANOTHER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# YNNPACK is left only the sums, as Eigen shares a product among threads better.
_EIGEN = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


class JaxDriver(Driver):
    def _compile(
        self, function: Callable[..., list[Tensor]], examples: Sequence[Tensor], *, is_wide: bool
    ) -> Callable[..., Sequence[Tensor]]:
        lowered = jax.jit(function).lower(*examples)
        try:
            return lowered.compile(_ONE_KERNEL_AFTER_ANOTHER | (_EIGEN if is_wide else {}))
        except jax.errors.JaxRuntimeError:  # XLA's options come and go
            return lowered.compile()

    def _gradients(
        self, function: Callable[[Values], tuple[Tensor, Any]], at: Values
    ) -> tuple[Values, Any]:
        return jax.grad(function, has_aux=True)(at)

    def _repeat(
        self, step: Step, values: Values, times: Tensor, most: int
    ) -> tuple[Values, Tensor]:
        jitted = jax.jit(step)  # so that asking for its shape and looping over it share one trace

        def collect(index: Tensor, carry: tuple[Values, Tensor]) -> tuple[Values, Tensor]:
            values, report = jitted(index, carry[0])
            return values, carry[1].at[index].set(report)

        first = jnp.int32(0)
        empty = jnp.zeros((most, *jitted.eval_shape(first, values)[1].shape))
        return jax.lax.fori_loop(first, times, collect, (values, empty))

    def keep_frames_on_device(self, ring: Ring) -> None:
        copy_to_the_device(ring)

    def _to_device(self, array: Array) -> Tensor:
        return jax.device_put(array)  # converting would compile once for every shape
