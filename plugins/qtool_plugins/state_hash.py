"""Numbering observations, so that a table can count them whatever their size and units."""

from collections.abc import Sequence

import numpy as np

from qtool.plugin import Array, Leaf, Observations

_PRIME = 2**26 - 5  # so that the sums of products stay exact in float64
_OBSERVATIONS_MEASURED = 1000
_MOST_LEVELS, _CELLS_PER_RANGE = 100, 8


class StateHash:
    """Maps observations to rows of a table. Equal ones share a row, and so do some others.

    Floats are first rounded to cells around the first observation. An element that takes a few
    levels gets a cell for each. One that is continuous gets a few cells for its early range.
    """

    def __init__(self, leaves: Sequence[Leaf], rows: int) -> None:
        self._rows, fixed = rows, np.random.default_rng(0)
        sizes = {leaf.name: len(leaf.bounds[0]) for leaf in leaves}
        self._factors = {name: fixed.integers(1, _PRIME, n) * 1.0 for name, n in sizes.items()}
        self._floats = {
            leaf.name: np.zeros((4, sizes[leaf.name]), np.float32)
            for leaf in leaves
            if leaf.dtype == "float32"
        }
        """By element: the first value, the least and most distance from it, and 1 / cell size."""
        self._seen = np.zeros(1, np.int64)

    @property
    def arrays(self) -> dict[str, Array]:
        """All that changes, to save and to restore in place."""
        return {"seen": self._seen} | {f"cells.{name}": a for name, a in self._floats.items()}

    def measure(self, observations: Observations) -> None:
        """Fit the cells: to the first observations, and later only where nothing had changed."""
        for name, (first, least, most, density) in self._floats.items():
            values = observations.frames[name].reshape(-1, len(first))
            if not self._seen[0]:
                first[:], least[:] = values[0], np.inf
            is_open = (values != first).any(axis=0)
            if self._seen[0] >= _OBSERVATIONS_MEASURED:
                is_open &= density == 0
            if is_open.any():
                distances = np.abs(values[:, is_open] - first[is_open])
                nearest = distances.min(axis=0, where=distances > 0, initial=np.inf)
                least[is_open] = low = np.minimum(least[is_open], nearest)
                most[is_open] = high = np.maximum(most[is_open], distances.max(axis=0))
                cells = np.where(high / _MOST_LEVELS < low, low, high / _CELLS_PER_RANGE)
                density[is_open] = 1 / np.maximum(cells, 1e-30)
        self._seen += len(next(iter(observations.frames.values())))

    def rows_of(self, observations: Observations) -> Array:
        """Return [n] rows. Of a frame stack only the newest frame counts."""
        total = 0.0
        for name, factors in self._factors.items():
            frames = observations.frames[name]
            values = frames.reshape(len(frames), -1)[:, -len(factors) :]
            if name in self._floats:
                first, _, _, density = self._floats[name]
                values = np.rint((values - first.astype(float)) * density)
            total = total + values @ factors
        return np.asarray(total % _PRIME % self._rows, np.int64)
