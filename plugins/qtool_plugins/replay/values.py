"""The network's values of stored states."""

import numpy as np

from qtool.plugin import Array, QFunction, Ring

_MOST_ROWS = 4096
_MOST_BYTES = 16 * 2**20


def evaluate(ring: Ring, slots: Array, q: QFunction) -> Array:
    """[n, A]: the Q-values at n slots, −∞ for an illegal action, in batches as large as fit."""
    row_bytes = ring.history * sum(frames[0].nbytes for frames in ring.frames.values())
    # A power of two, which a compiled network takes without padding.
    rows = min(_MOST_ROWS, 1 << max((_MOST_BYTES // row_bytes).bit_length() - 1, 0))
    parts = [q(ring.observations(slots[i : i + rows])) for i in range(0, len(slots), rows)]
    values = np.concatenate(parts)
    return values if ring.masks is None else np.where(ring.masks[slots], values, -np.inf)
