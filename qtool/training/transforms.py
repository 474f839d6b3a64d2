"""Changes to what is learned from: to rewards before they are stored, and to sampled batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qtool.errors import InputError
from qtool.experience.records import SHIFT, Array, Batch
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
    """Draws how far the update shifts and stretches each sample's images."""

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
        self.directions = bool(most[0]) or stretch > 1, bool(most[1])
        """Whether images move horizontally, and vertically."""
        is_used = any(self.directions)
        self.height_axes = {
            leaf.name: leaf.picture_axis - len(leaf.shape)
            for leaf in leaves
            if is_used and leaf.picture_axis is not None
        }
        if is_used and not self.height_axes:
            what, off = ("shift shifts", 0) if any(most) else ("stretch stretches", 1)
            raise InputError(
                f"train.random_{what} images, and the observation has none of at least "
                f"{SMALLEST_IMAGE_SIDE} pixels a side. Set it to {off}."
            )

    def apply(self, batch: Batch) -> Batch:
        if not self.height_axes:
            return batch
        moves = np.ones((*batch.actions.shape[:2], 3))
        moves[..., :2] = self.rng.uniform(-1, 1, moves[..., :2].shape) * self._most
        if self._stretch > 1:
            moves[..., 2] = self._stretch ** self.rng.random(moves.shape[:2])
        return replace(batch, extras=(batch.extras or {}) | {SHIFT: moves})
