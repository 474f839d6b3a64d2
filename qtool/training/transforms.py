"""Changes to what is learned from: to rewards before they are stored, and to sampled batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qtool.errors import InputError
from qtool.experience.records import Array, Batch, Observations
from qtool.experience.spaces import SMALLEST_IMAGE_SIDE, Leaf
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable

RewardTransform = Callable[[Array, Array], Array]
"""Takes the [n] rewards for learning and their actions, and returns new rewards."""


def reward_transforms(env: Choice[EnvTable], actions: int) -> list[RewardTransform]:
    """Return the transforms for `reward_scale`, `reward_clip` and `action_cost`, in that order."""
    transforms: list[RewardTransform] = []
    if (scale := env.core.reward_scale) != 1:
        transforms.append(lambda rewards, chosen: rewards * scale)
    if limit := float(env.core.reward_clip):
        transforms.append(lambda rewards, chosen: rewards.clip(-limit, limit))
    if isinstance(cost := env.core.action_cost, list) and len(cost) != actions:
        raise InputError(
            f"{env.origin}: env.action_cost has {len(cost)} numbers, and there are "
            f"{actions} actions. Give one for each."
        )
    if cost:
        costs = np.array(cost) if isinstance(cost, list) else cost * (np.arange(actions) > 0)
        transforms.append(lambda rewards, chosen: rewards - costs[chosen])
    return transforms


def divided(batch: Batch, scale: float) -> Batch:
    """Divide the batch's rewards or targets by the scale of the values."""
    if scale == 1:
        return batch
    rewards, targets = (None if a is None else a / scale for a in (batch.rewards, batch.targets))
    return replace(batch, rewards=rewards, targets=targets)


class RandomShift:
    """Shifts and stretches each sample's images at random, all of its frames alike."""

    def __init__(
        self,
        leaves: Sequence[Leaf],
        most: tuple[float, float],
        rng: np.random.Generator,
        stretch: float = 1,
    ) -> None:
        """`most` is the largest horizontal and the largest vertical shift, in pixels."""
        self.rng = rng
        self._most, self._stretch = most, stretch
        is_used = any(most) or stretch > 1
        self._height_axes = {
            leaf.name: leaf.picture_axis - len(leaf.shape)
            for leaf in leaves
            if is_used and leaf.picture_axis is not None
        }
        if is_used and not self._height_axes:
            what, off = ("shift shifts", 0) if any(most) else ("stretch stretches", 1)
            raise InputError(
                f"train.random_{what} images, and the observation has none of at least "
                f"{SMALLEST_IMAGE_SIDE} pixels a side. Set it to {off}."
            )

    def apply(self, batch: Batch) -> Batch:
        if not self._height_axes:
            return batch
        offsets = self.rng.uniform(-1, 1, (*batch.actions.shape[:2], 2)) * self._most
        factors = self._stretch ** self.rng.random(offsets.shape[:2]) if self._stretch > 1 else None
        return replace(
            batch,
            observations=self._shift(batch.observations, offsets, factors),
            successors=batch.successors and self._shift(batch.successors, offsets, factors),
        )

    def _shift(
        self, observations: Observations, offsets: Array, factors: Array | None
    ) -> Observations:
        frames = dict(observations.frames)
        for name, height_axis in self._height_axes.items():
            moved = frames[name].astype(np.float32)
            if self._most[0] or factors is not None:
                moved = shifted(moved, height_axis + 1, offsets[..., 0], factors)
            if self._most[1]:
                moved = shifted(moved, height_axis, offsets[..., 1])
            is_bytes = frames[name].dtype == np.uint8
            frames[name] = (moved + 0.5).astype(np.uint8) if is_bytes else moved
        return replace(observations, frames=frames)


def shifted(frames: Array, axis: int, offsets: Array, factors: Array | None = None) -> Array:
    """Shift [K, B, ...] along an axis by [K, B] pixels, interpolating and repeating the edge.

    Then stretch it by [K, B] factors, away from the axis's start.
    """
    places = pixels = np.arange(frames.shape[axis], dtype=np.float32)
    if factors is not None:
        places = (pixels + 0.5) / factors[..., None, None].astype(np.float32) - 0.5
    sources = (places - offsets[..., None, None].astype(np.float32)).clip(0, pixels[-1])
    weights = np.maximum(1 - np.abs(pixels[:, None] - sources), 0)  # [K, B, from, to]
    lines = np.moveaxis(frames, axis, -1)
    moved = lines.reshape(*offsets.shape, -1, len(pixels)) @ weights
    return np.moveaxis(moved.reshape(lines.shape), -1, axis)
