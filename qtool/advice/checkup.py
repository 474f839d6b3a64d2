"""`qtool check`: what can be found out about a run without training it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import numpy as np

from qtool import seeds
from qtool.advice.probe import Probe, probe
from qtool.backend import choose_backend, prepare_for_keras
from qtool.errors import suggest
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe
from qtool.recipe.tables import info_objective
from qtool.training.callbacks.limits import NO_UPDATES
from qtool.training.launch import build_loop, make_callbacks
from qtool.training.preflight import ReplayTooLarge, memory_limit, preflight
from qtool.training.timing import updates_by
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


@dataclass(frozen=True, kw_only=True)
class Checkup:
    spaces: str
    masked: bool
    max_episode_steps: int | None
    probed_steps: int
    probed_episodes: int
    random_return: float | None
    env_steps_per_second: float | None
    """None in real time, where nothing is played."""
    updates: int | None
    """The number of gradient updates in a run that reaches train.steps."""
    replay_bytes: int
    memory_bytes: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def check_up(recipe: Recipe) -> Checkup:
    """Probe the environment, and make the checks that training makes before it starts.

    Keras is imported only to try the user's own plugins, or a checkpoint to start from.
    """
    prepare_for_keras(choose_backend(recipe.backend))
    with seeds.globals_set_aside(recipe.seed):
        found = probe(recipe.env)
    findings = []
    if found.rewards:
        findings += [Finding("error", "observation", text) for text in _outside_their_space(found)]
        findings += [Finding("warning", name, text) for name, text in _warnings(found, recipe)]
    make_callbacks(recipe)
    try:
        with preflight(recipe) as checked:
            replay_bytes = checked.replay_bytes
            kinds = (getattr(recipe, table).kind.name for table in SLOTS if table != "env")
            if recipe.train.init_from or any(map(names_a_file, kinds)):
                build_loop(recipe, checked, None)
    except ReplayTooLarge as error:
        replay_bytes = error.needed_bytes
        findings.insert(0, Finding("error", "memory", str(error)))
    updates = recipe.train.steps and updates_by(recipe.plan, recipe.train.steps)
    if updates == 0:
        findings.append(Finding("warning", "updates", NO_UPDATES))
    return Checkup(
        spaces=found.spaces.describe(),
        masked=found.is_masked,
        max_episode_steps=found.max_episode_steps,
        probed_steps=len(found.rewards),
        probed_episodes=len(found.returns),
        random_return=fmean(found.returns) if found.returns else None,
        env_steps_per_second=1 / found.seconds_per_step if found.rewards else None,
        updates=updates,
        replay_bytes=replay_bytes,
        memory_bytes=memory_limit(),
        findings=findings,
    )


def _warnings(found: Probe, recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield the name and the message of each warning that the random play calls for."""
    if found.unrepeatable:
        yield (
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
        yield "step_limit", f"There is no step limit. {seen} Set env.max_episode_steps."
    objective = info_objective(recipe.eval.best_by or "")
    if objective and found.returns and objective[0] not in found.info_keys:
        yield (
            "best_by",
            f"eval.best_by needs the number `{objective[0]}` in the last `info` of an episode, and "
            f"no random episode had it. {suggest(objective[0], found.info_keys)}",
        )
    env = recipe.env.core
    rewards = np.array(found.rewards) * env.reward_scale
    if limit := float(env.reward_clip):
        rewards = rewards.clip(-limit, limit)
    if (scale := fitting_scale(rewards)) != 1:
        yield (
            "reward_scale",
            f"The rewards that are learned from reach ±{abs(rewards).max():.3g}, and a network "
            f"learns best from ones near 1. Set env.reward_scale = {scale * env.reward_scale:g}.",
        )
    terminal = np.array(found.terminal)
    continues = ~(terminal | found.episode_over)
    returns = discounted_returns(rewards, terminal, continues, recipe.agent.core.gamma)
    for doubt in recipe.agent.kind.plugin.doubts(recipe.agent.options, *returns):
        yield "returns", doubt
    network = recipe.network.core
    if not network.normalize_inputs and (fault := badly_scaled(found, network.scale_inputs)):
        yield (
            "input_scale",
            f"{fault}, and a network learns best from inputs that vary by about 1. "
            "Give the space bounds that fit, or set network.normalize_inputs = true.",
        )


def lacks_a_step_limit(found: Probe) -> bool:
    return not (found.max_episode_steps or found.truncates)


def fitting_scale(rewards: Iterable[float]) -> float:
    """Return the power of ten that brings these rewards near 1. A rare ±100 needs no scaling."""
    sizes = np.array([abs(reward) for reward in rewards if reward])
    if not sizes.size or (0.02 <= sizes.max() < 500 and sizes.mean() <= 20):
        return 1
    return 10.0 ** -round(math.log10(sizes.max()))


def badly_scaled(found: Probe, is_scaled_by_bounds: bool = True) -> str | None:
    """Describe the first input that is far too large or varies far too little, if any."""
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


def _outside_their_space(found: Probe) -> Iterator[str]:
    for leaf in found.spaces.leaves:
        low, high = (bound.astype(np.float32) for bound in leaf.bounds)
        lowest, highest = found.extremes[leaf.name]
        for index in np.flatnonzero((lowest < low) | (highest > high))[:1]:
            value = lowest[index] if lowest[index] < low[index] else highest[index]
            place = list(map(int, np.unravel_index(index, leaf.shape))) or ""
            yield (
                f"An observation is outside its space: {leaf.name}{place} was {value:.7g}, and "
                f"its bounds are {low[index]:g} to {high[index]:g}. Inputs are scaled by their "
                "bounds, so widen the `observation_space`, or clip the observation."
            )
