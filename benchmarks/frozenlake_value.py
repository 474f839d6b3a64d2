"""Compute the exact value of a FrozenLake policy, by dynamic programming."""

from collections.abc import Sequence
from typing import Any

import gymnasium


def exact_value(policy: Sequence[int]) -> float:
    """Return the probability that the policy reaches the goal within the time limit."""
    env: Any = gymnasium.make("FrozenLake-v1")
    outcomes = [env.unwrapped.P[state][action] for state, action in enumerate(policy)]
    values = [0.0] * len(policy)
    for _ in range(env.spec.max_episode_steps):
        values = [
            sum(p * (reward + (not ended) * values[after]) for p, after, reward, ended in possible)
            for possible in outcomes
        ]
    return values[0]
