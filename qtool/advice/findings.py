"""The errors and warnings that `qtool check` derives from probing an environment."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qtool.advice.probe import Probe
from qtool.recipe.recipe import Recipe
from qtool.training.trainer import discounted_returns

SLOW_STEP_SECONDS = 1e-3
_LARGE_INPUT = 100
_LEAST_SHARE_OF_BOUNDS = 0.005
_UNREPEATABLE = {
    "reset": "`reset` ignores its seed: the same seed gave another first observation.",
    "step": "The same seed and the same actions gave another episode.",
    "resume": "An episode differed when it was replayed in a new instance of the environment.",
}


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning"]
    name: str
    message: str


def examine(found: Probe, recipe: Recipe) -> Iterator[Finding]:
    if not found.rewards:
        return
    yield from _observations_outside_their_space(found)
    if found.unrepeatable:
        yield Finding(
            "warning",
            "seed",
            f"{_UNREPEATABLE[found.unrepeatable]} So a run cannot be resumed exactly, and may not "
            "repeat. Call `super().reset(seed=seed)` first in `reset`, draw all random numbers "
            "from `self.np_random`, and keep nothing from one episode to the next.",
        )
    if lacks_a_step_limit(found):
        seen = (
            "A policy that goes in circles would never end its episode."
            if found.returns
            else f"No episode ended in {len(found.rewards):,} random steps."
        )
        message = f"There is no step limit. {seen} Set env.max_episode_steps."
        yield Finding("warning", "step_limit", message)
    env = recipe.env.core
    rewards = np.array(found.rewards) * env.reward_scale
    if limit := float(env.reward_clip):
        rewards = rewards.clip(-limit, limit)
    if (scale := fitting_scale(rewards)) != 1:
        yield Finding(
            "warning",
            "reward_scale",
            f"The rewards that are learned from reach ±{abs(rewards).max():.3g}, and a network "
            f"learns best from ones near 1. Set env.reward_scale = {scale * env.reward_scale:g}.",
        )
    terminal = np.array(found.terminal)
    continues = ~(terminal | found.episode_over)
    returns = discounted_returns(rewards, terminal, continues, recipe.agent.core.gamma)
    for doubt in recipe.agent.kind.plugin.doubts(recipe.agent.options, *returns):
        yield Finding("warning", "returns", doubt)
    network = recipe.network.core
    if not network.normalize_inputs and (fault := badly_scaled(found, network.scale_inputs)):
        yield Finding(
            "warning",
            "input_scale",
            f"{fault}, and a network learns best from inputs that vary by about 1. "
            "Give the space bounds that fit, or set network.normalize_inputs = true.",
        )


def lacks_a_step_limit(found: Probe) -> bool:
    return not (found.max_episode_steps or found.truncates)


def fitting_scale(rewards: Iterable[float]) -> float:
    """Return the power of ten that brings these rewards near 1. A rare ±100 is left as it is."""
    sizes = np.array([abs(reward) for reward in rewards if reward])
    if not sizes.size or (0.02 <= sizes.max() < 500 and sizes.mean() <= 20):
        return 1
    return 10.0 ** -round(math.log10(sizes.max()))


def badly_scaled(found: Probe, is_scaled_by_bounds: bool = True) -> str | None:
    for leaf in found.spaces.leaves:
        if leaf.categorical or leaf.picture_axis is not None:
            continue
        extremes = np.array(found.extremes[leaf.name], float)
        seen, width = np.ptp(extremes, axis=0), np.ptp(leaf.bounds, axis=0)
        scaled = np.isfinite(width) & is_scaled_by_bounds
        if (largest := np.abs(extremes)[:, ~scaled].max(initial=0)) > _LARGE_INPUT:
            return f"`{leaf.name}` reaches ±{largest:.3g} unscaled"
        for index in np.flatnonzero(scaled & (seen > 0) & (seen < _LEAST_SHARE_OF_BOUNDS * width)):
            return (
                f"An element of `{leaf.name}` varies by {seen[index]:.3g}, but is scaled by "
                f"bounds that are {width[index]:g} apart"
            )
    return None


def _observations_outside_their_space(found: Probe) -> Iterator[Finding]:
    for leaf in found.spaces.leaves:
        low, high = (bound.astype(np.float32) for bound in leaf.bounds)
        lowest, highest = found.extremes[leaf.name]
        for index in np.flatnonzero((lowest < low) | (highest > high))[:1]:
            value = lowest[index] if lowest[index] < low[index] else highest[index]
            place = list(map(int, np.unravel_index(index, leaf.shape))) or ""
            yield Finding(
                "error",
                "observation",
                f"An observation is outside its space: {leaf.name}{place} was {value:.7g}, and "
                f"its bounds are {low[index]:g} to {high[index]:g}. Inputs are scaled by their "
                "bounds, so widen the `observation_space`, or clip the observation.",
            )
