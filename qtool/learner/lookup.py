"""Computing a dense layer on a large one-hot encoding by looking up rows of its kernel.

The model that is saved, and that plugins build on, keeps the one-hot features.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from qtool.plugin import Tensor

# Below either of these, the matrix product is quick enough.
_MIN_FEATURES, _MIN_CATEGORIES = 4097, 32
_ZERO, _ONE = np.float32(0), np.float32(1)


@dataclass(frozen=True)
class _Part:
    """Consecutive features: a tensor's indexes one-hot, or without `categories` its numbers."""

    tensor: Tensor
    categories: int = 0

    @property
    def width(self) -> int:
        return math.prod(self.tensor.shape[1:]) * (self.categories or 1)


@dataclass(frozen=True)
class SparseFeatures:
    """Features that are mostly zeros, in terms of the symbolic tensors that they are made from."""

    parts: tuple[_Part, ...]
    factors: tuple[Tensor, ...] = ()
    """What the features are multiplied by, each [1, F] or [B, F], such as a noisy layer's noise."""

    @property
    def tensors(self) -> list[Tensor]:
        return [*(part.tensor for part in self.parts), *self.factors]

    def times(self, kernel: Tensor, values: Sequence[Tensor], library: Any) -> Tensor:
        """Multiply by a kernel, given the values of `tensors`. `library` is NumPy or `ops`."""
        products, end, factors = [], 0, values[len(self.parts) :]
        for part, value in zip(self.parts, values, strict=False):
            start, end = end, end + part.width
            if not part.categories:
                numbers = math.prod((factor[:, start:end] for factor in factors), start=value)
                products.append(library.matmul(numbers, kernel[start:end]))
                continue
            starts = np.arange(start, end, part.categories, dtype=np.int32)
            indexes = library.reshape(value, (-1, len(starts)))
            inside = library.minimum(library.maximum(indexes, 0), part.categories - 1)
            columns = library.add(inside, starts)
            # An index out of range, as in an empty frame of a stack, is encoded as all zeros.
            shares = library.where(library.equal(inside, indexes), _ONE, _ZERO)
            for factor in factors:
                rows = library.arange(library.shape(factor)[0], dtype="int32")[:, None]
                shares = shares * library.take(factor, rows * factor.shape[1] + columns)
            looked_up = library.take(kernel, columns, axis=0)
            products.append(library.sum(looked_up * shares[..., None], axis=1))
        return sum(products[1:], products[0])


class SparseTensors:
    """Follows one-hot encodings through a model's operations, which it must be shown in order."""

    def __init__(self) -> None:
        self._known: dict[int, SparseFeatures] = {}
        """By the id of a symbolic tensor, which its operation keeps alive."""

    def input_of(self, operation: Any, given: Sequence[Tensor]) -> SparseFeatures | None:
        """Return the features of a dense layer that can look its rows up."""
        is_plain = type(operation) is layers.Dense and len(given[0].shape) == 2
        is_plain = is_plain and not (operation.lora_enabled or operation.quantization_mode)
        return self._known.get(id(given[0])) if is_plain else None

    def follow(self, operation: Any, given: Sequence[Tensor], made: Tensor) -> None:
        if _is_large_one_hot(operation):
            self._known[id(made)] = SparseFeatures((_Part(given[0], operation.num_classes),))
        elif sparse := self._result_of(operation, given):
            self._known[id(made)] = sparse

    def _result_of(self, operation: Any, given: Sequence[Tensor]) -> SparseFeatures | None:
        known = [self._known.get(id(tensor)) for tensor in given]
        if not (any(known) and type(operation).__module__.startswith("keras.")):
            return None
        are_rows = all(len(getattr(tensor, "shape", ())) == 2 for tensor in given)
        match type(operation).__name__, known:
            case "Flatten", [sparse] if operation.data_format == "channels_last":
                return sparse
            case "Concatenate", _ if are_rows and operation.axis in (1, -1):
                pairs = zip(known, given, strict=True)
                each = [sparse or SparseFeatures((_Part(tensor),)) for sparse, tensor in pairs]
                parts = tuple(part for sparse in each for part in sparse.parts)
                return None if any(sparse.factors for sparse in each) else SparseFeatures(parts)
            case "Multiply", [SparseFeatures() as sparse, None] if are_rows:
                is_elementwise = given[0].shape == given[1].shape
                factors = (*sparse.factors, given[1])
                return replace(sparse, factors=factors) if is_elementwise else None
        return None


def _is_large_one_hot(operation: Any) -> bool:
    return (
        type(operation).__name__ == "OneHot"
        and type(operation).__module__.startswith("keras.")
        and operation.axis == -1
        and operation.num_classes >= _MIN_CATEGORIES
        and math.prod(size or 0 for size in operation.output.shape[1:]) >= _MIN_FEATURES
    )


class _Lookup(keras.Layer):  # type: ignore[misc]
    """Computes what a dense layer would, with that layer's weights."""

    def __init__(self, dense: Any, features: SparseFeatures) -> None:
        super().__init__(dtype="float32")
        self.dense, self._times = dense, features.times
        self.built = True

    def compute_output_spec(self, values: Sequence[Tensor]) -> Tensor:
        return keras.KerasTensor((None, self.dense.units), self.dense.compute_dtype)

    def call(self, values: Sequence[Tensor]) -> Tensor:
        outputs = self._times(ops.convert_to_tensor(self.dense.kernel), values, ops)
        if self.dense.use_bias:
            outputs = ops.add(outputs, self.dense.bias)
        return self.dense.activation(ops.cast(outputs, self.dense.compute_dtype))


def with_lookups(model: keras.Model) -> keras.Model:
    """Return an equivalent model on the same weights, or the model itself if it needs no lookup."""
    if not _has_large_one_hot([model]):
        return model
    sparse = SparseTensors()

    def call(operation: Any, *arguments: Any, **keywords: Any) -> Any:
        given = keras.tree.flatten(arguments)
        if given and (features := sparse.input_of(operation, given)):
            return _Lookup(operation, features)(features.tensors)
        if type(operation).__name__ == "Functional":
            operation = with_lookups(operation)
        sparse.follow(operation, given, made := operation(*arguments, **keywords))
        return made

    return keras.models.clone_model(model, clone_function=lambda same: same, call_function=call)


def _has_large_one_hot(operations: Iterable[Any]) -> bool:
    return any(
        _has_large_one_hot(node.operations)
        if type(node).__name__ == "Functional"
        else _is_large_one_hot(node)
        for node in operations
    )
