"""Few shapes to compile, however many rows are asked for."""

from collections.abc import Callable, Mapping

import numpy as np

from qtool.experience.records import Array

Forward = Callable[[Mapping[str, Array]], Array]


def padded_to_a_power_of_two(forward: Forward) -> Forward:
    """An input with another number of rows than the first, such as shared noise, stays as it is."""

    def padded(inputs: Mapping[str, Array]) -> Array:
        rows = len(next(iter(inputs.values())))
        if rows.bit_count() == 1:
            return forward(inputs)
        taken = np.minimum(np.arange(1 << rows.bit_length()), rows - 1)
        return forward({n: a[taken] if len(a) == rows else a for n, a in inputs.items()})[:rows]

    return padded
