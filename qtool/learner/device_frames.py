"""A copy of a ring's frames on JAX's device, so that a batch of pictures need not travel there."""

import warnings
from contextlib import suppress
from functools import partial

import jax
import numpy as np
from jax import numpy as jnp

from qtool.errors import QtoolWarning
from qtool.experience.records import Array
from qtool.experience.ring import Ring
from qtool.plugin.base import Tensor

_SHARE_OF_MEMORY = 0.6  # the rest is for the network and its batches
_MOST_ROWS_SENT = 4096


def room_for_frames() -> int:
    """In bytes: 0 on a CPU, whose memory holds them already."""
    return int(_SHARE_OF_MEMORY * (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0))


def copy_to_the_device(ring: Ring) -> None:
    """If there is one, and the frames fit."""
    if not (room := room_for_frames()):
        return
    if (needed := sum(frames.nbytes for frames in ring.frames.values())) <= room:
        with suppress(jax.errors.JaxRuntimeError):  # other programs have taken the room
            ring._take_from_device = DeviceFrames(ring).take
            return
    warnings.warn(
        f"The GPU has no room for the replay's {needed / 1e9:.1f} GB of frames, so each batch is "
        "sent there, which is slower. Lower replay.capacity, or set replay.on_device = false.",
        QtoolWarning,
        stacklevel=1,
    )


class DeviceFrames:
    """The ring's own arrays stay the truth, and are what is saved. Each frame is sent once."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._frames = {name: jnp.zeros(a.shape, a.dtype) for name, a in ring.frames.items()}
        jax.block_until_ready(self._frames)
        self._sent = np.arange(ring.count)
        """[N]: the ring's cursors at the last sending."""

    def take(self, slots: Array) -> dict[str, Tensor]:
        if (self._sent != self._ring.cursors).any():
            self._send_the_new_frames()
        return _take(self._frames, slots)

    def _send_the_new_frames(self) -> None:
        ring = self._ring
        # From the frame that was newest, since an episode's first may have taken its slot.
        ends = ring.cursors + ring.count
        slots = ring.between(np.maximum(self._sent, ends - ring.size), ends)
        for start in range(0, len(slots), _MOST_ROWS_SENT):
            part = slots[start : start + _MOST_ROWS_SENT]
            part = np.resize(part, 1 << (len(part) - 1).bit_length())  # few shapes to compile
            self._frames = _put(self._frames, part, {n: a[part] for n, a in ring.frames.items()})
        self._sent = ring.cursors.copy()


@jax.jit  # type: ignore[untyped-decorator]
def _take(frames: dict[str, Tensor], slots: Tensor) -> dict[str, Tensor]:
    return {name: array[slots] for name, array in frames.items()}


@partial(jax.jit, donate_argnums=0)  # in place: there is no room for a second copy
def _put(frames: dict[str, Tensor], slots: Tensor, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: array.at[slots].set(rows[name]) for name, array in frames.items()}
