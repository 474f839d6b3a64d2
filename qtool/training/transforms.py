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
    """Shifts each sample's images at random. All its frames shift alike, which keeps velocities."""

    def __init__(
        self, leaves: Sequence[Leaf], most: tuple[float, float], rng: np.random.Generator
    ) -> None:
        """`most` is the largest horizontal and the largest vertical shift, in pixels."""
        self.rng = rng
        self._most = most
        self._height_axes = {
            leaf.name: leaf.picture_axis - len(leaf.shape)
            for leaf in leaves
            if any(most) and leaf.picture_axis is not None
        }
        if any(most) and not self._height_axes:
            raise InputError(
                "train.random_shift shifts images, and the observation has none of at least "
                f"{SMALLEST_IMAGE_SIDE} pixels a side. Set it to 0."
            )

    def apply(self, batch: Batch) -> Batch:
        if not self._height_axes:
            return batch
        offsets = self.rng.uniform(-1, 1, (*batch.actions.shape[:2], 2)) * self._most
        return replace(
            batch,
            observations=self._shift(batch.observations, offsets),
            successors=batch.successors and self._shift(batch.successors, offsets),
        )

    def _shift(self, observations: Observations, offsets: Array) -> Observations:
        frames = dict(observations.frames)
        for name, height_axis in self._height_axes.items():
            moved = frames[name].astype(np.float32)
            for index, axis in enumerate((height_axis + 1, height_axis)):
                if self._most[index]:
                    moved = shifted(moved, axis, offsets[..., index])
            is_bytes = frames[name].dtype == np.uint8
            frames[name] = (moved + 0.5).astype(np.uint8) if is_bytes else moved
        return replace(observations, frames=frames)


def shifted(frames: Array, axis: int, offsets: Array) -> Array:
    """Shift [K, B, ...] along an axis by [K, B] pixels, interpolating and repeating the edge."""
    pixels = np.arange(frames.shape[axis], dtype=np.float32)
    sources = (pixels - offsets[..., None, None].astype(np.float32)).clip(0, pixels[-1])
    weights = np.maximum(1 - np.abs(pixels[:, None] - sources), 0)  # [K, B, from, to]
    lines = np.moveaxis(frames, axis, -1)
    moved = lines.reshape(*offsets.shape, -1, len(pixels)) @ weights
    return np.moveaxis(moved.reshape(lines.shape), -1, axis)
