"""Compiling, differentiating and looping on JAX, and keeping frames on its GPU."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from qtool.errors import warn
from qtool.experience.ring import gather_frames_with
from qtool.learner.backends.driver import Function, Values
from qtool.learner.backends.xla_driver import Step, XlaDriver
from qtool.learner.model import may_convolve
from qtool.learner.packing import FramesOnDevice
from qtool.plugin import Array, Ring, Tensor

# For small networks XLA should run ops one after another: waking its threads costs more than an op.
_SEQUENTIAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# Use YNNPACK only for sums, as Eigen's convolutions take half as long.
_EIGEN = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
_MEMORY_SHARE_FOR_FRAMES = 0.6  # the rest is for the network and its batches
_MAX_FRAMES_PER_TRANSFER = 4096


class JaxDriver(XlaDriver):
    @staticmethod
    def gpu_name() -> str | None:
        device = jax.devices()[0]
        return None if device.platform == "cpu" else device.device_kind

    def keep_frames_on_device(self, ring: Ring, *, gathers_late: bool) -> None:
        if not (room := room_for_frames(self._joined[0].device)):
            return
        if (needed := sum(frames.nbytes for frames in ring.frames.values())) <= room:
            with suppress(jax.errors.JaxRuntimeError):  # other programs may be using the memory
                copy = DeviceFrames(ring)
                gather_frames_with(ring, copy.refer_to if gathers_late else copy.take)
                return
        warn(
            f"The GPU has no room for the replay buffer's {needed / 1e9:.1f} GB of frames, so each "
            "batch is copied there, which is slower. Lower replay.capacity, or set "
            "replay.on_device = false."
        )

    def forward(self, frames: Mapping[str, Any]) -> Array:
        late = {name: own for name, own in frames.items() if isinstance(own, FramesOnDevice)}
        return super().forward({**frames, **{n: _take(f.source, f.slots) for n, f in late.items()}})

    def _compile(self, function: Function, examples: Values, *, overwrites: int = 0) -> Function:
        options: dict[str, Any] = _EIGEN if may_convolve(self._q_model) else _SEQUENTIAL
        if self._joined[0].device.platform == "gpu":
            options = {}
        lowered = jax.jit(function, donate_argnums=range(overwrites)).lower(*examples)
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError:  # this version of XLA does not know an option
            return lowered.compile()

    def _sharing_memory(self, array: Array) -> Tensor:
        tensor = jax.device_put(array, self._joined[0].device, may_alias=True)
        return tensor if tensor.unsafe_buffer_pointer() == array.ctypes.data else array

    def _gradients(self, function: Callable[[Values], Any], at: Values) -> tuple[Values, Any]:
        return jax.grad(function, has_aux=True)(at)

    def _loop(self, step: Step, values: Values, times: Tensor, most: int) -> tuple[Values, Tensor]:
        jitted = jax.jit(step)  # so that `eval_shape` and the loop share one trace

        def collect(index: Tensor, carry: tuple[Values, Tensor]) -> tuple[Values, Tensor]:
            values, report = jitted(index, carry[0])
            return values, carry[1].at[index].set(report)

        first = jnp.int32(0)
        empty = jnp.zeros((most, *jitted.eval_shape(first, values)[1].shape))
        return jax.lax.fori_loop(first, times, collect, (values, empty))

    def _scan(self, step: Callable[..., Tensor], state: Tensor, rows: Values) -> Tensor:
        return jax.lax.scan(lambda state, row: (step(state, *row),) * 2, state, rows)[1]

    def _to_device(self, array: Array) -> Tensor:
        return jax.device_put(array)  # `convert_to_tensor` would compile once for every shape


def room_for_frames(device: Any) -> int:
    """Return the bytes of a device's memory that frames may take: 0 on a CPU."""
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    return int(_MEMORY_SHARE_FOR_FRAMES * limit)


class DeviceFrames:
    """A copy of a ring's frames on the GPU, to which each new frame is sent once."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._frames = {name: jnp.zeros(a.shape, a.dtype) for name, a in ring.frames.items()}
        jax.block_until_ready(self._frames)
        self._sent = np.arange(ring.count)
        """[N]: the ring's cursors when frames were last sent."""

    def refer_to(self, slots: Array) -> dict[str, FramesOnDevice]:
        """Name the frames at these slots. That is valid until the ring gets another step."""
        if (self._sent != self._ring.cursors).any():
            self._send_new_frames()
        return {name: FramesOnDevice(source, slots) for name, source in self._frames.items()}

    def take(self, slots: Array) -> dict[str, Tensor]:
        return {name: _take(own.source, slots) for name, own in self.refer_to(slots).items()}

    def _send_new_frames(self) -> None:
        ring = self._ring
        # The last frame sent is sent again if an episode's first frame may have replaced it.
        starts = self._sent + ring.count * (ring.depth[self._sent % ring.size] > 0)
        ends = ring.cursors + ring.count
        slots = ring.between(np.maximum(starts, ends - ring.size), ends)
        for start in range(0, len(slots), _MAX_FRAMES_PER_TRANSFER):
            part = slots[start : start + _MAX_FRAMES_PER_TRANSFER]
            # For few shapes to compile, it is padded with slots past the end, which are dropped.
            missing = (1 << (len(part) - 1).bit_length()) - len(part)
            part = np.append(part, ring.size + np.arange(missing))
            rows = {name: array.take(part, 0, mode="clip") for name, array in ring.frames.items()}
            self._frames = _put(self._frames, part, rows)
        self._sent = ring.cursors.copy()


@jax.jit  # type: ignore[untyped-decorator]
def _take(frames: Tensor, slots: Tensor) -> Tensor:
    return frames[slots]


@partial(jax.jit, donate_argnums=0)  # in place: there is no room for a second copy
def _put(frames: dict[str, Tensor], slots: Tensor, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    # Unless it knows the slots to be distinct, a GPU writes each byte atomically.
    return {
        name: array.at[slots].set(rows[name], mode="drop", unique_indices=True)
        for name, array in frames.items()
    }
