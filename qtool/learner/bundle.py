"""Small weights kept as one vector, so that the optimizer's step is a few kernels, not dozens."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from qtool.plugin.base import Tensor

_LARGEST_MEMBER = 2**14  # copying more elements in and out costs more than its own kernels do


class Bundle:
    """Its vector holds the members' values. Any other variable is its own holder."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        self.members = list(filter(_can_join, candidates))
        self._places, start = {}, 0
        for member in self.members:
            end = start + math.prod(member.shape)
            self._places[id(member)], start = slice(start, end), end
        values = [np.zeros(0, np.float32), *(member.numpy().ravel() for member in self.members)]
        self._vector = keras.Variable(np.concatenate(values), dtype="float32", name="bundle")

    def holders(self, variables: Iterable[Any]) -> list[Any]:
        """Each once, in the order in which they first come."""
        holders = (self._vector if id(v) in self._places else v for v in variables)
        return list({id(holder): holder for holder in holders}.values())

    def split(
        self, variables: Iterable[Any], value_of: Callable[[Any], Tensor], library: Any = ops
    ) -> list[Tensor]:
        """The variables' values, from those of their holders."""
        return [
            library.reshape(value_of(self._vector)[self._places[id(v)]], v.shape)
            if id(v) in self._places
            else value_of(v)
            for v in variables
        ]

    def join(self, variables: Sequence[Any], values: Sequence[Tensor]) -> list[Tensor]:
        """The other way round. All the members must be among the variables."""
        by_id = dict(zip(map(id, variables), values, strict=True))
        if self.members:
            by_id[id(self._vector)] = flattened([by_id[id(member)] for member in self.members])
        return [by_id[id(holder)] for holder in self.holders(variables)]

    @contextmanager
    def keeping_assignments(self, scope: Any) -> Iterator[None]:
        """Some layers, such as `SpectralNormalization`, set a weight as they are called."""
        before = list(map(scope.get_current_value, self.members))
        yield
        after = list(map(scope.get_current_value, self.members))
        if any(map(operator.is_not, before, after)):
            self._vector.assign(flattened(after))


def flattened(tensors: Sequence[Tensor], library: Any = ops) -> Tensor:
    return library.concatenate([library.reshape(tensor, (-1,)) for tensor in tensors])


def _can_join(variable: Any) -> bool:
    is_plain = variable.constraint is None and not variable.overwrite_with_gradient
    return is_plain and variable.dtype == "float32" and math.prod(variable.shape) <= _LARGEST_MEMBER
