"""Picking among the legal actions."""

import numpy as np

from qtool.experience.records import Array


def greedy_actions(q_values: Array, masks: Array | None) -> Array:
    """[...]: the legal action of highest value in [..., A]; the first of equals."""
    if masks is not None:
        q_values = np.where(masks, q_values, -np.inf)
    return q_values.argmax(-1)


def random_actions(rng: np.random.Generator, rows: int, actions: int, masks: Array | None) -> Array:
    """[rows]: legal actions, each as likely as any other."""
    if masks is None:
        return (rng.random(rows) * actions).astype(np.int64)  # thrice as fast as rng.integers
    return greedy_actions(rng.random(masks.shape), masks)
