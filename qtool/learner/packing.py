"""Many arrays into few, because each argument of a compiled call costs more than copying it."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from keras import ops

from qtool.errors import RunError
from qtool.experience.records import Array, Batch, Observations
from qtool.plugin.base import Tensor

Path = tuple[str, ...]

_FIELDS = [field.name for field in fields(Batch)]
_HEADER = 2  # the number of updates, and the learning rate


@dataclass(frozen=True)
class _Column:
    buffer: int
    start: int
    shape: tuple[int, ...]
    dtype: str

    def within(self, buffers: Any) -> Any:
        return buffers[self.buffer][self.start : self.start + math.prod(self.shape)]


class Packer:
    """Room for K updates' batches: a float32 buffer, and one of bytes if there are any.

    Whole numbers ride in the first, where they are exact up to 2²⁴. An array that is on the
    device already stays there, as a further argument.
    """

    def __init__(self, example: Batch, fused_updates: int) -> None:
        sizes = [_HEADER, 0]
        self._columns: dict[Path, _Column] = {}
        self._fused_updates = fused_updates
        self._on_device: list[Path] = []
        for path, array in _arrays(example).items():
            if not isinstance(array, np.ndarray):
                self._on_device.append(path)
                continue
            buffer = int(array.dtype == np.uint8)
            dtype = {"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype.name)
            shape = (fused_updates, *array.shape[1:])
            self._columns[path] = _Column(buffer, sizes[buffer], shape, dtype)
            sizes[buffer] += math.prod(shape)
        self.buffers: list[Array] = [np.zeros(sizes[0], np.float32)]
        if sizes[1]:
            self.buffers.append(np.zeros(sizes[1], np.uint8))
        self._views = {
            path: column.within(self.buffers).reshape(column.shape)
            for path, column in self._columns.items()
        }

    def pack(self, batch: Batch, learning_rate: float) -> list[Tensor]:
        """The arguments for a batch of at most K updates."""
        arrays, updates = _arrays(batch), len(batch.actions)
        unpacked = [self._padded(arrays.pop(path)) for path in self._on_device]
        if arrays.keys() != self._views.keys():
            raise RunError("The replay's batches must all fill the same fields as its first.")
        self.buffers[0][0], self.buffers[0][1] = updates, learning_rate
        rows = ... if updates == self._fused_updates else slice(updates)
        for path, view in self._views.items():
            view[rows] = arrays[path]
        return [*self.buffers, *unpacked]

    def _padded(self, array: Tensor) -> Tensor:
        missing = self._fused_updates - len(array)
        return ops.pad(array, [(0, missing), *[(0, 0)] * (array.ndim - 1)]) if missing else array

    @staticmethod
    def header(buffers: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Inside the compiled call: the number of updates, and the learning rate."""
        return ops.cast(buffers[0][0], "int32"), buffers[0][1]

    def unpack(self, buffers: list[Tensor]) -> dict[Path, Tensor]:
        """Inside the compiled call: the [K, B, ...] tensors."""
        return dict(zip(self._on_device, buffers[len(self.buffers) :], strict=True)) | {
            path: ops.reshape(column.within(buffers), column.shape)
            for path, column in self._columns.items()
        }

    def batch(self, unpacked: dict[Path, Tensor], index: Any) -> Batch:
        """Inside the compiled call: one update's [B, ...] tensors."""
        values: dict[str, Any] = {}
        for path, tensor in unpacked.items():
            value = tensor[index]
            if column := self._columns.get(path):
                value = ops.cast(value, column.dtype)
            match path:
                case (name,):
                    values[name] = value
                case (name, "masks"):
                    values[name].masks = value
                case (name, "frames", leaf):
                    values.setdefault(name, Observations(frames={})).frames[leaf] = value
        return Batch(**values)


def _arrays(batch: Batch) -> dict[Path, Array]:
    arrays: dict[Path, Array] = {}
    for name in _FIELDS:
        value = getattr(batch, name)
        if isinstance(value, Observations):
            for leaf, frames in value.frames.items():
                arrays[name, "frames", leaf] = frames
            if value.masks is not None:
                arrays[name, "masks"] = value.masks
        elif value is not None:
            arrays[name,] = value
    return arrays
