"""The network's values of stored states."""

import numpy as np

from qtool.plugin import Array, QFunction, Ring
from qtool_plugins.replay.returns import Blocks

_MOST_ROWS = 4096
_MOST_BYTES = 16 * 2**20


def evaluate(ring: Ring, slots: Array, q: QFunction) -> Array:
    """[n, A]: the Q-values at n slots, −∞ for an illegal action, in batches as large as fit."""
    row_bytes = ring.history * sum(frames[0].nbytes for frames in ring.frames.values())
    # A power of two, which a compiled network takes without padding.
    rows = min(_MOST_ROWS, 1 << max((_MOST_BYTES // row_bytes).bit_length() - 1, 0))
    # On a device, the gathering too is compiled for each number of rows.
    asked = np.resize(slots, -(-len(slots) // rows) * rows) if ring.is_on_device else slots
    parts = [q(ring.observations(asked[i : i + rows])) for i in range(0, len(asked), rows)]
    values = np.concatenate(parts)[: len(slots)]
    return values if ring.masks is None else np.where(ring.masks[slots], values, -np.inf)


def evaluate_blocks(ring: Ring, slots: Array, q: QFunction, gamma: float) -> tuple[Blocks, Array]:
    """What the returns of [T, M] slots are computed from, and Q of the action taken at each."""
    states, rows = np.unique([slots, ring.shift(slots, 1)], return_inverse=True)
    q_values = evaluate(ring, states, q).astype(np.float64)
    values, next_values = q_values.max(axis=1)[rows]
    discounts = gamma * (ring.is_step[slots] & ~ring.terminal[slots])
    linked = ring.continues(slots)
    linked[-1] = False
    blocks = Blocks(
        rewards=ring.rewards[slots],
        discounts=discounts,
        values=values,
        next_values=np.where(discounts, next_values, 0),
        linked=linked,
    )
    return blocks, q_values[rows[0], ring.actions[slots]]
