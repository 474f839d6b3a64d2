"""`qtool check`: what can be found out about a run without training it."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np

from qtool import seeds
from qtool.advice.duration import seconds_to_a_limit, steps_per_second
from qtool.advice.probe import Probe, probe
from qtool.backend import choose_backend, prepare_for_keras
from qtool.datasets.files import Dataset
from qtool.datasets.no_environment import NoEnvironment
from qtool.errors import QtoolWarning, suggest
from qtool.experience.returns import discounted_returns, spread_of
from qtool.experience.spaces import outside_the_bounds
from qtool.memory import memory_limit
from qtool.plugin import Environment
from qtool.plugin.references import names_a_file
from qtool.recipe.inline import inline_toml
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe
from qtool.recipe.tables import NetworkTable, info_objective
from qtool.training.aliasing import ALIASING, remedy
from qtool.training.callbacks.limits import NO_UPDATES, unfinished_schedules
from qtool.training.launch import build_loop, make_callbacks
from qtool.training.preflight import ReplayTooLarge, preflight, with_a_single_instance
from qtool.training.timing import updates_by

SLOW_STEP_SECONDS = 1e-3
_LARGE_INPUT = 100
_LEAST_SHARE_OF_BOUNDS = 0.005
_USUAL_CONTRAST = 0.05, 20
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
    count: int
    warmup_steps: int
    max_episode_steps: int | None
    probed_steps: int
    probed_episodes: int
    random_return: float | None
    env_steps_per_second: float | None
    """None in real time, where nothing is played."""
    demonstrations: dict[str, float] | None = None
    """Their `episodes`, `steps` and `mean_return`."""
    updates: int | None
    """The number of gradient updates in a run that reaches train.steps."""
    steps_per_second: float | None
    """The speed of training, without evaluations. None if it was not timed."""
    seconds: float | None
    """The time in which training would reach its first limit, at that speed."""
    replay_bytes: int
    memory_bytes: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def check_up(recipe: Recipe, *, times_it: bool = False) -> Checkup:
    """Probe the environment, and make the checks that training makes before it starts.

    Keras is imported only to time training, or to try the user's plugins or `train.init_from`.
    """
    prepare_for_keras(choose_backend(recipe.backend))
    with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        warnings.simplefilter("always", QtoolWarning)
        with seeds.globals_set_aside(recipe.seed):
            found, single = stack.enter_context(_probe(recipe))
        named = list(_warnings(found, recipe)) if found.rewards else []
        findings = [Finding("warning", name, text) for name, text in named]
        make_callbacks(recipe)
        rate = data = None
        tested = replace(recipe, env=recipe.env.with_core(single_instance=False))
        recipe = with_a_single_instance(recipe) if single else tested
        try:
            with preflight(recipe, single=single) as checked:
                recipe, replay_bytes = checked.recipe, checked.replay_bytes
                kinds = (getattr(recipe, table).kind.name for table in SLOTS if table != "env")
                data = asdict(checked.demonstrations.summary) if checked.demonstrations else None
                if times_it and (found.rewards or recipe.train.offline):
                    rate = steps_per_second(checked, found.seconds_per_step)
                if not rate and (recipe.train.init_from or any(map(names_a_file, kinds))):
                    build_loop(recipe, checked, None)
        except ReplayTooLarge as error:
            replay_bytes = error.needed_bytes
            findings.insert(0, Finding("error", "memory", str(error)))
    ours = {str(warning.message): None for warning in caught if warning.category is QtoolWarning}
    findings += [Finding("warning", "setup", message) for message in ours]
    for warning in caught:
        if warning.category is not QtoolWarning:
            warnings.warn(warning.message, stacklevel=1)
    updates = recipe.train.steps and updates_by(recipe.plan, recipe.train.steps)
    if updates is not None and recipe.train.demonstrations:
        train = recipe.train
        updates = train.steps if train.offline else updates + train.pretrain_updates
    if updates == 0:
        findings.append(Finding("warning", "updates", NO_UPDATES))
    return Checkup(
        spaces=found.spaces.describe(),
        masked=found.is_masked,
        demonstrations=data,
        count=recipe.env.core.count,
        warmup_steps=recipe.train.warmup_steps,
        max_episode_steps=found.max_episode_steps,
        probed_steps=len(found.rewards),
        probed_episodes=len(found.returns),
        random_return=fmean(found.returns) if found.returns else None,
        env_steps_per_second=1 / found.seconds_per_step if found.rewards else None,
        updates=updates,
        steps_per_second=rate,
        seconds=rate and seconds_to_a_limit(recipe, rate, found.lengths),
        replay_bytes=replay_bytes,
        memory_bytes=memory_limit(),
        findings=findings,
    )


def _probe(recipe: Recipe) -> AbstractContextManager[tuple[Probe, Environment | None]]:
    if recipe.has_an_environment:
        return probe(recipe.env)
    dataset = NoEnvironment(Dataset(recipe.train.demonstrations or ""), recipe.env)
    return nullcontext((Probe(dataset.spaces, None, None, is_masked=dataset.is_masked), None))


def _warnings(found: Probe, recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield the name and the message of each warning that the random play calls for."""
    for leaf in found.spaces.leaves:
        if message := outside_the_bounds(leaf, *found.extremes[leaf.name]):
            yield "observation", message
    count = recipe.env.core.count
    if (fault := found.instances.fault) and (count > 1 or recipe.eval.every_steps):
        yield (
            "instances",
            f"One instance of the environment will be used for training and evaluation, as "
            f"{fault}. Set env.single_instance = true.",
        )
    if not found.instances.is_known and count > 1:
        yield (
            "instances",
            "The environment does not repeat itself, so qtool cannot tell whether its instances "
            "are independent. If all of them play one and the same game, set "
            "env.single_instance = true. If not, set it to false.",
        )
    if minutes := recipe.train.max_minutes:
        at_once = min(recipe.env.core.workers, count) or 1
        steps = int(60 * minutes * at_once / found.seconds_per_step)
        episodes = steps  # a better policy's may be much shorter than a random one's
        yield from (("schedule", text) for text in unfinished_schedules(recipe, steps, episodes))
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
    if not found.is_a_game and (fix := remedy(recipe, found.aliasing)):
        changes = ", ".join(f"{key} = {inline_toml(value)}" for key, value in fix[1].items())
        yield "aliasing", f"{ALIASING} {fix[0]} Try {changes}."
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
    network = recipe.network.core
    if (scale := fitting_scale(rewards)) != 1 and not network.normalize_values:
        yield (
            "reward_scale",
            f"The rewards that are learned from reach ±{abs(rewards).max():.3g}, and a network "
            f"learns best from ones near 1. Set env.reward_scale = {scale * env.reward_scale:g}.",
        )
    terminal = np.array(found.terminal)
    continues = ~(terminal | found.episode_over)
    returns, discounts = discounted_returns(rewards, terminal, continues, recipe.agent.core.gamma)
    if network.normalize_values:
        returns = returns / (spread_of(returns) or 1)
    for doubt in recipe.agent.kind.plugin.doubts(recipe.agent.options, returns, discounts):
        yield "returns", doubt
    if not network.normalize_inputs and (fault := _badly_scaled(found, network)):
        yield (
            "input_scale",
            f"{fault}, and a network learns best from inputs that vary by about 1. "
            "Give the space bounds that fit, or set network.normalize_inputs = true.",
        )
    is_flat = not network.convolve and network.normalize_inputs
    for name, contrast in () if is_flat else contrasts(found, network.scale_inputs).items():
        is_coded = name in (network.codes or ())
        if not is_coded and (gain := fitting_gain(contrast * network.picture_gain)):
            yield (
                "input_scale",
                f"The image `{name}` varies by {contrast * network.picture_gain:.2g} once it is "
                "scaled by its bounds, and a network learns best from inputs that vary by about 1. "
                "Give the space bounds that fit, or set network.center_pictures = true and "
                f"network.picture_gain = {gain * network.picture_gain:g}.",
            )


def lacks_a_step_limit(found: Probe) -> bool:
    is_a_finite_game = found.is_a_game and found.returns
    return not (found.max_episode_steps or found.truncates or is_a_finite_game)


def fitting_scale(rewards: Iterable[float]) -> float:
    """Return the power of ten that brings these rewards near 1. A rare ±100 needs no scaling."""
    sizes = np.array([abs(reward) for reward in rewards if reward])
    if not sizes.size or (0.02 <= sizes.max() < 500 and sizes.mean() <= 20):
        return 1
    return 10.0 ** -round(math.log10(sizes.max()))


def _badly_scaled(found: Probe, network: NetworkTable) -> str | None:
    """Describe the first input that is far too large or varies far too little, if any."""
    for leaf in found.spaces.leaves:
        if leaf.categorical or leaf.picture_axis is not None or leaf.name in (network.codes or ()):
            continue
        extremes = np.array(found.extremes[leaf.name], float)
        seen, width = np.ptp(extremes, axis=0), np.ptp(leaf.bounds, axis=0)
        scaled = np.isfinite(width) & network.scale_inputs
        if (largest := np.abs(extremes)[:, ~scaled].max(initial=0)) > _LARGE_INPUT:
            return f"`{leaf.name}` reaches ±{largest:.3g} unscaled"
        for index in np.flatnonzero(scaled & (seen > 0) & (seen < _LEAST_SHARE_OF_BOUNDS * width)):
            return (
                f"An element of `{leaf.name}` varies by {seen[index]:.3g}, but is scaled by "
                f"bounds that are {width[index]:g} apart"
            )
    return None


def contrasts(found: Probe, is_scaled_by_bounds: bool = True) -> dict[str, float]:
    """Return the range of the values that each image has shown, as a share of its bounds."""
    shares = {}
    for leaf in found.spaces.leaves:
        if leaf.picture_axis is not None:
            width = np.ptp(leaf.bounds)
            seen = float(np.ptp(np.array(found.extremes[leaf.name], float)))
            shares[leaf.name] = seen / (width if is_scaled_by_bounds and 0 < width < np.inf else 1)
    return shares


def fitting_gain(contrast: float) -> float | None:
    """Return the gain that brings an image's contrast near 1, if it is far from that."""
    is_usual = not contrast or _USUAL_CONTRAST[0] <= contrast <= _USUAL_CONTRAST[1]
    return None if is_usual else min(float(f"{1 / contrast:.0e}"), 1e6)
