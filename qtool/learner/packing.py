"""Packing many arrays into few, as each op and each argument of a compiled call costs time."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise, starmap
from typing import Any

import keras
import numpy as np
from keras import ops

from qtool.errors import RunError, warn
from qtool.plugin import Array, Batch, Observations, Tensor

Path = tuple[str, ...]
"""Where an array is in a batch, such as ("successors", "masks")."""

_FIELDS = [field.name for field in fields(Batch) if field.name != "extras"]
_PATHS, _values_of = [(name,) for name in _FIELDS], operator.attrgetter(*_FIELDS)
_ALIGNMENT = 64
_HEADER = ("header",)  # the number of updates, and the learning rate
_MAX_MEMBER_SIZE = 2**14  # copying a larger weight in and out costs more than its own ops do


def flatten(tensors: Iterable[Tensor], library: Any = ops) -> Tensor:
    """Concatenate tensors into one vector. `library` is `keras.ops` or NumPy."""
    return library.concatenate([library.reshape(tensor, (-1,)) for tensor in tensors])


def unflatten(vector: Tensor, shapes: Iterable[Sequence[int]], library: Any = ops) -> list[Tensor]:
    """Undo `flatten`. With NumPy the results are views of the vector."""
    parts, end = [], 0
    for shape in shapes:
        start, end = end, end + math.prod(shape)
        part = vector[start:end]  # NumPy's method is quicker than its function
        parts.append(part.reshape(shape) if library is np else library.reshape(part, shape))
    return parts


class FlatParams:
    """Packs small float32 weights into one variable, so that the optimizer updates them in one op.

    The packed weights are the `members`, and that variable is their storage. Any other variable
    is its own storage.
    """

    def __init__(self, candidates: Iterable[Any]) -> None:
        self.members = [v for v in candidates if can_be_packed(v, _MAX_MEMBER_SIZE)]
        ends = accumulate((math.prod(member.shape) for member in self.members), initial=0)
        self._slices = dict(zip(map(id, self.members), starmap(slice, pairwise(ends)), strict=True))
        values = flatten([np.zeros(0, np.float32), *(v.numpy() for v in self.members)], np)
        self._vector = keras.Variable(values, dtype="float32", name="flat_params")

    def storage_of(self, variable: Any) -> Any:
        return self._vector if id(variable) in self._slices else variable

    def storages(self, variables: Iterable[Any]) -> list[Any]:
        """Return the variables' storages, each once, in the order of first appearance."""
        return list({id(s): s for s in map(self.storage_of, variables)}.values())

    def part(self, variable: Any, stored: Tensor, library: Any = ops) -> Tensor:
        """Return a variable's value, given the value of its storage."""
        place = self._slices.get(id(variable))
        return stored if place is None else library.reshape(stored[place], variable.shape)

    def split(
        self, variables: Iterable[Any], value_of: Callable[[Any], Tensor], library: Any = ops
    ) -> list[Tensor]:
        """Return the variables' values, given a function from a storage to its value."""
        return [self.part(v, value_of(self.storage_of(v)), library) for v in variables]

    def join(self, variables: Sequence[Any], values: Sequence[Tensor]) -> list[Tensor]:
        """Return the values of the variables' storages. The variables must include all members."""
        by_id = dict(zip(map(id, variables), values, strict=True))
        if self.members:
            by_id[id(self._vector)] = flatten(by_id[id(member)] for member in self.members)
        return [by_id[id(storage)] for storage in self.storages(variables)]

    @contextmanager
    def keeping_assignments(self, scope: Any) -> Iterator[None]:
        """Store what the block assigns to members, as `SpectralNormalization` does when called."""
        before = list(map(scope.get_current_value, self.members))
        yield
        after = list(map(scope.get_current_value, self.members))
        if any(map(operator.is_not, before, after)):
            self._vector.assign(flatten(after))


def can_be_packed(variable: Any, max_size: int) -> bool:
    is_plain = variable.constraint is None and not variable.overwrite_with_gradient
    return is_plain and variable.dtype == "float32" and math.prod(variable.shape) <= max_size


@dataclass(frozen=True)
class FramesOnDevice:
    """Stands for `source[slots]`, which the compiled call gathers itself."""

    source: Tensor
    slots: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.slots.shape, *self.source.shape[1:])

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: Any) -> "FramesOnDevice":
        return FramesOnDevice(self.source, self.slots[rows])


class Packer:
    """Buffers for the batches of K updates: one of float32, and of uint8 and int32 if needed.

    Integer extras are kept exact, as int32. Actions and categories travel as float32, which is
    exact up to 2²⁴. An array that is on the device already stays there, as an argument of its own.
    """

    def __init__(self, example: Batch, fused_updates: int) -> None:
        if others := {field.name for field in fields(example)} - {*_FIELDS, "extras"}:
            warn(f"The agent does not get a batch's `{min(others)}`. Put it in `Batch.extras`.")
        self._fused_updates = fused_updates
        self._on_device: list[Path] = []
        self._dtypes: dict[Path, str] = {}
        self._shapes: dict[str, dict[Path, tuple[int, ...]]] = {"float32": {_HEADER: (2,)}}
        """For each buffer's dtype, the arrays in that buffer."""
        for path, array in _arrays(example).items():
            if not isinstance(array, np.ndarray):
                self._on_device.append(path)
                continue
            dtype = {"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype.name)
            buffer = "uint8" if dtype == "uint8" else "float32"
            is_exact = path[0] == "extras" or path[1:-1] == ("slots",)
            if is_exact and array.dtype.kind in "iu" and dtype != "uint8":
                dtype = buffer = "int32"
            self._dtypes[path] = dtype
            self._shapes.setdefault(buffer, {})[path] = (fused_updates, *array.shape[1:])
        self.buffers = [
            _aligned_zeros(sum(map(math.prod, shapes.values())), dtype)
            for dtype, shapes in self._shapes.items()
        ]
        """The first arguments of every call. `pack` overwrites them."""
        self._header: Any = self.buffers[0].data
        self._views = self._split(self.buffers, np)

    def pack(self, batch: Batch, learning_rate: float) -> list[Tensor]:
        """Return the compiled call's arguments for a batch of at most K updates."""
        arrays, updates, views = _arrays(batch), len(batch.actions), self._views
        self._header[0], self._header[1] = updates, learning_rate
        rows = ... if updates == self._fused_updates else slice(updates)
        try:
            for path, view in views.items():
                view[rows] = arrays[path]
            arguments = self.buffers
            if len(arrays) > len(views):
                arguments = arguments + [self._padded(path, arrays) for path in self._on_device]
        except KeyError:
            arrays = {}
        if len(arrays) != len(views) + len(self._on_device):
            raise RunError("The replay's batches must all fill the same fields as its first.")
        for name in batch.extras or ():
            own = views.get(path := ("extras", name))
            if own is not None and own.dtype.kind != "f" and (own[rows] != arrays[path]).any():
                raise RunError(
                    f"A batch's extra `{name}` has values that {own.dtype} cannot hold, which is "
                    "how the agent gets it. Give smaller integers, or floats from the start."
                )
        return arguments

    def _padded(self, path: Path, arrays: dict[Path, Tensor]) -> Tensor:
        array = arrays[path]
        missing = 0 if path[1:-1] == ("source",) else self._fused_updates - len(array)
        return ops.pad(array, [(0, missing), *[(0, 0)] * (array.ndim - 1)]) if missing else array

    def _split(self, buffers: list[Tensor], library: Any) -> dict[Path, Tensor]:
        arrays: dict[Path, Tensor] = {}
        for shapes, buffer in zip(self._shapes.values(), buffers, strict=False):
            arrays |= zip(shapes, unflatten(buffer, shapes.values(), library), strict=True)
        return {path: arrays[path] for path in self._dtypes}

    def unpack(self, arguments: list[Tensor]) -> tuple[Tensor, Tensor, dict[Path, Tensor]]:
        """In the compiled call, return K, the learning rate and the [K, B, ...] tensors."""
        updates, learning_rate = ops.cast(arguments[0][0], "int32"), arguments[0][1]
        on_device = dict(zip(self._on_device, arguments[len(self.buffers) :], strict=True))
        return updates, learning_rate, on_device | self._split(arguments, ops)

    def batch(self, unpacked: dict[Path, Tensor], index: Any) -> Batch:
        """In the compiled call, return one update's [B, ...] tensors."""
        values: dict[str, Any] = {}
        for path, tensor in unpacked.items():
            if path[1:-1] == ("source",):
                continue
            value = tensor[index]
            if dtype := self._dtypes.get(path):
                value = ops.cast(value, dtype)
            match path:
                case (name,):
                    values[name] = value
                case ("extras", name):
                    values.setdefault("extras", {})[name] = value
                case (name, "masks"):
                    values[name].masks = value
                case (name, "memory", leaf):
                    values[name].memory = (values[name].memory or {}) | {leaf: value}
                case (name, kind, leaf):
                    if kind == "slots":
                        value = ops.take(unpacked[name, "source", leaf], value, axis=0)
                    values.setdefault(name, Observations(frames={})).frames[leaf] = value
        return Batch(**values)


def _aligned_zeros(size: int, dtype: str) -> Array:
    """Allocate where XLA can read it in place."""
    length = size * np.dtype(dtype).itemsize
    memory = np.zeros(length + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + length].view(dtype)


def _arrays(batch: Batch) -> dict[Path, Tensor]:
    arrays: dict[Path, Tensor] = {}
    frames: Tensor
    for path, value in zip(_PATHS, _values_of(batch)):  # noqa: B905, as a keyword takes time
        if value is None:
            continue
        if not isinstance(value, Observations):
            arrays[path] = value
            continue
        (name,) = path
        for leaf, frames in value.frames.items():
            if type(frames) is FramesOnDevice:
                arrays[name, "source", leaf] = frames.source
                arrays[name, "slots", leaf] = frames.slots
            else:
                arrays[name, "frames", leaf] = frames
        if value.masks is not None:
            arrays[name, "masks"] = value.masks
        if value.memory:
            arrays |= {(name, "memory", leaf): a for leaf, a in value.memory.items()}
    for name, array in batch.extras.items() if batch.extras else ():
        is_numeric = hasattr(array, "dtype") and array.dtype.kind in "biuf"
        if not is_numeric or array.shape[:2] != batch.actions.shape[:2]:
            raise RunError(
                f"A batch's extra `{name}` must be a NumPy array of numbers whose shape begins "
                f"with {batch.actions.shape[:2]}, like that of the actions."
            )
        arrays["extras", name] = array
    return arrays
