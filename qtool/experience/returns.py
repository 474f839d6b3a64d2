"""Discounted returns of stored steps, and their spread."""

import numpy as np

from qtool.experience.records import Array

LARGEST_SCALED_RETURN = 5
_LARGEST_SCALE = 1e18  # its square must fit in float32


def spread_of(returns: Array, largest_reward: float = 0) -> float:
    """Return the unit for `network.normalize_values`, or 0 if there has been no reward.

    It is the returns' standard deviation, unless a rare reward would then be too large (SimbaV2).
    """
    largest = max(float(np.abs(returns).max(initial=0)), largest_reward)
    spread = max(float(returns.std()), largest / LARGEST_SCALED_RETURN) if largest else 0.0
    return spread and min(max(spread, 1 / _LARGEST_SCALE), _LARGEST_SCALE)


def discounted_returns(
    rewards: Array, terminal: Array, continues: Array, gammas: float | Array
) -> tuple[Array, Array]:
    """Compute each consecutive step's return so far, and the discount of its unknown remainder."""
    known, discounts = [0.0], [1.0]
    columns = (c[::-1].tolist() for c in np.broadcast_arrays(rewards, terminal, continues, gammas))
    for reward, is_terminal, goes_on, gamma in zip(*columns, strict=True):
        known.append(reward + gamma * known[-1] if goes_on else reward)
        discounts.append(gamma * discounts[-1] if goes_on else gamma * (not is_terminal))
    return np.array(known[:0:-1]), np.array(discounts[:0:-1])
