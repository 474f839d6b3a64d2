"""Estimators of the return, over many blocks of consecutive steps at once.

Arrays are [T, M]: T steps in each of M blocks. The λ-returns are those of Daley and Amato 2019.
"""

from dataclasses import dataclass

import numpy as np

from qtool.plugin import Array

_MEDIAN_OF = np.linspace(0, 1, 21)
_BISECTIONS = 7


@dataclass(frozen=True, kw_only=True)
class Blocks:
    rewards: Array
    discounts: Array
    """γ, or 0 at a terminal step."""
    values: Array
    """V(s_t)."""
    next_values: Array
    """V(s_{t+1}), of the true next state. Finite even where the discount is 0."""
    linked: Array
    """c_t: the return may go on through step t + 1. False in the last row."""


def lambda_returns(blocks: Blocks, lambdas: float | Array) -> Array:
    """G_t = r_t + γ(1 − d_t) · [V(s_{t+1}) + λ · c_t · (G_{t+1} − V(s_{t+1}))].

    One λ, or [M] of them, gives [T, M]; [L, 1] gives [T, L, M].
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
    """At each step, the median of the returns for λ = 0, 0.05, …, 1."""
    return np.median(lambda_returns(blocks, _MEDIAN_OF[:, None]), axis=1)


def max_td_returns(blocks: Blocks, limit: float) -> Array:
    """In each block, with the largest λ whose mean (G_t − V(s_t))² is within the limit.

    It tries 1, then 0, and then bisects. Where even 0 is over the limit, λ is 0.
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
    """Up to n rewards, as far as the steps are linked, and then V."""
    returns = blocks.rewards + blocks.discounts * blocks.next_values
    for _ in range(min(n, len(returns)) - 1):
        following = np.where(blocks.linked, np.roll(returns, -1, axis=0), blocks.next_values)
        returns = blocks.rewards + blocks.discounts * following
    return returns
