"""Drawing in proportion to priorities that keep changing."""

import numpy as np

from qtool.plugin import Array

# A level costs a few NumPy calls however wide it is, so the tree is wide and shallow.
_CHILDREN = 32
_MOST_AT_THE_TOP = 1024


class SumTree:
    """Leaves, and levels of sums above them. It works on whole batches.

    It is in float64, and a parent is always summed anew from its children, so no error builds up.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        """From the leaves up, as [parents, children]."""
        width = size
        while width > _MOST_AT_THE_TOP or not self._levels:
            width = -(-width // _CHILDREN)
            self._levels.append(np.zeros((width, _CHILDREN)))
        self._top = np.zeros(width)
        self._flat = [*(level.ravel() for level in self._levels), self._top]
        self.leaves = self._flat[0][:size]
        """Read them freely, and change them through `set`."""

    def set(self, indexes: Array, priorities: Array) -> None:
        """Of an index that comes twice, the last priority counts."""
        self.leaves[indexes] = priorities
        for level, above in zip(self._levels, self._flat[1:], strict=True):
            indexes = indexes // _CHILDREN
            above[indexes] = level.take(indexes, 0).sum(axis=1)

    def set_all(self, priorities: Array) -> None:
        self.leaves[...] = priorities
        for level, above in zip(self._levels, self._flat[1:], strict=True):
            above[: len(level)] = level.sum(axis=1)

    def find(self, shares: Array) -> Array:
        """For each share from 0 to 1 of the total, the leaf at which the running sum passes it.

        That is never a leaf of priority 0, however the sums round.
        """
        running = self._top.cumsum()
        wanted = np.minimum(shares.ravel() * running[-1], np.nextafter(running[-1], 0))
        nodes = running.searchsorted(wanted, side="right")
        wanted -= running[nodes] - self._top[nodes]
        rows = np.arange(len(nodes))
        for level in reversed(self._levels):
            children = level.take(nodes, 0)
            running = children.cumsum(axis=1)
            wanted = np.minimum(np.maximum(wanted, 0), np.nextafter(running[:, -1], 0))
            chosen = (running > wanted[:, None]).argmax(axis=1)
            wanted -= running[rows, chosen] - children[rows, chosen]
            nodes = nodes * _CHILDREN + chosen
        return nodes.reshape(shares.shape)
