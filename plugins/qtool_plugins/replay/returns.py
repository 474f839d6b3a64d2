"""Computes returns from stored steps, for the replay buffers whose batches hold targets.

Arrays are [T, M]: T consecutive steps in each of M blocks. The λ-returns follow Daley and Amato
2019.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qtool.plugin import Array, Batch, QFunction, Replay, Ring

_MEDIAN_LAMBDAS = np.linspace(0, 1, 21)
_BISECTIONS = 7
_MAX_ROWS = 4096
_MAX_BYTES = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class Blocks:
    rewards: Array
    discounts: Array
    """γ, or 0 at a terminal step."""
    values: Array
    """V(s_t)."""
    next_values: Array
    """V(s_{t+1}). It is finite even where the discount is 0."""
    linked: Array
    """c_t: whether the return continues through step t + 1. False in the last row."""


def lambda_returns(blocks: Blocks, lambdas: float | Array) -> Array:
    """G_t = r_t + γ(1 − d_t) · [V(s_{t+1}) + λ · c_t · (G_{t+1} − V(s_{t+1}))].

    With one λ or [M] of them the result is [T, M]. With [L, 1] it is [T, L, M].
    """
    shape = np.broadcast_shapes(np.shape(lambdas), blocks.rewards.shape[1:])
    one_step = blocks.rewards + blocks.discounts * blocks.next_values
    carried = blocks.discounts * blocks.linked
    returns, following = np.empty((len(one_step), *shape)), np.zeros(shape)
    for t in reversed(range(len(returns))):
        following = one_step[t] + lambdas * carried[t] * (following - blocks.next_values[t])
        returns[t] = following
    return returns


def median_returns(blocks: Blocks) -> Array:
    """Compute at each step the median of the returns for λ = 0, 0.05, …, 1."""
    return np.median(lambda_returns(blocks, _MEDIAN_LAMBDAS[:, None]), axis=1)


def max_td_returns(blocks: Blocks, limit: float) -> Array:
    """Compute each block's returns with the largest λ for which mean (G_t − V(s_t))² ≤ limit.

    λ is found by bisection. It is 0 where even 0 exceeds the limit.
    """

    def is_within(lambdas: float | Array) -> Array:
        return np.mean((lambda_returns(blocks, lambdas) - blocks.values) ** 2, axis=0) <= limit

    low = is_within(1.0).astype(float)
    high = np.maximum(low, is_within(0.0))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        fits = is_within(middle)
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
    return lambda_returns(blocks, low)


def n_step_returns(blocks: Blocks, n: int) -> Array:
    """Sum up to n rewards, as far as the steps are linked, and bootstrap from V."""
    returns = blocks.rewards + blocks.discounts * blocks.next_values
    for _ in range(min(n, len(returns)) - 1):
        following = np.where(blocks.linked, np.roll(returns, -1, axis=0), blocks.next_values)
        returns = blocks.rewards + blocks.discounts * following
    return returns


def evaluate(ring: Ring, slots: Array, q: QFunction) -> Array:
    """Compute the Q-values [n, A] at n slots, in chunks. An illegal action gets −∞."""
    row_bytes = ring.history * sum(frames[0].nbytes for frames in ring.frames.values())
    # A power of two, which a compiled network takes without padding.
    rows = min(_MAX_ROWS, 1 << max((_MAX_BYTES // row_bytes).bit_length() - 1, 0))
    # On a GPU, gathering the frames is also compiled per shape, so fill up the last chunk.
    asked = np.resize(slots, -(-len(slots) // rows) * rows) if ring.is_on_device else slots
    parts = [q(ring.observations(asked[i : i + rows])) for i in range(0, len(asked), rows)]
    values = np.concatenate(parts)[: len(slots)]
    return values if ring.masks is None else np.where(ring.masks[slots], values, -np.inf)


def evaluate_blocks(ring: Ring, slots: Array, q: QFunction, gamma: float) -> tuple[Blocks, Array]:
    """Return the `Blocks` for [T, M] slots, and the Q-value of the action taken at each slot."""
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


def target_batch(replay: Replay, slots: Array, targets: Array) -> tuple[Array, Batch]:
    """Build what `Replay.batches` yields for [K, B] slots with precomputed targets."""
    ring = replay.ring
    replay.count_sampled(slots)
    observations, actions, extras = (
        ring.observations(slots),
        ring.actions[slots],
        ring.extras(slots),
    )
    return slots, Batch(observations=observations, actions=actions, targets=targets, extras=extras)


def target_batches(
    replay: Replay, slots: Array, targets: Array, order: Array, sizes: list[int]
) -> Iterator[tuple[Array, Batch]]:
    """Take [n] slots and their targets in the given order, as a [K, B] batch for each K."""
    for rows in np.split(order.reshape(sum(sizes), -1), np.cumsum(sizes)[:-1]):
        yield target_batch(replay, slots[rows], targets[rows])
