"""A short spell of random play, and what it shows of an environment."""

import warnings
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from qtool.errors import QtoolWarning
from qtool.experience.choices import random_actions
from qtool.experience.records import Array, Observations, Steps
from qtool.experience.spaces import Spaces
from qtool.plugin.environment import Environment
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable
from qtool.training.assembly import make_environment
from qtool.training.checks import check_steps, check_view
from qtool.training.episodes import EpisodeCounter

MOST_STEPS = 3000
MOST_SECONDS = 4.0
_SEEDS_REPEATED = (11, 12, 13)
_STEPS_REPEATED = 30
_ONLY_COPY = np.zeros(1, int)


@dataclass(kw_only=True)
class Probe:
    spaces: Spaces
    max_episode_steps: int | None
    solved_return: float | None
    is_masked: bool = False
    rewards: list[float] = field(default_factory=list)
    """Of every step, as they are learned from before scaling."""
    terminal: list[bool] = field(default_factory=list)
    episode_over: list[bool] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    truncates: bool = False
    seconds_per_step: float = 0.0
    extremes: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """The lowest and the highest value of each element of each leaf, flat."""
    unrepeatable: str | None = None
    """What went another way from the same seed: "reset", "step", or "resume"."""

    def see(self, observations: Observations) -> None:
        self.is_masked = observations.masks is not None
        for name, frames in observations.frames.items():
            values = frames.ravel()
            low, high = self.extremes.get(name, (values, values))
            self.extremes[name] = np.minimum(low, values), np.maximum(high, values)


def probe(choice: Choice[EnvTable]) -> Probe:
    """Raises what training would raise."""
    choice = choice.with_core(count=1, workers=0)
    with closing(make_environment(choice)) as env:
        found = Probe(
            spaces=env.spaces,
            max_episode_steps=env.max_episode_steps,
            solved_return=env.solved_return,
        )
        if env.is_real_time:  # no key is pressed
            return found
        _play(env, found)
        # A slow environment is asked for fewer steps, to answer in about the same time.
        steps = min(_STEPS_REPEATED, len(found.rewards) // 20 + 1)
        found.unrepeatable = _first_difference(env, steps) or _try_resuming(env, choice, steps)
    return found


def _step(env: Environment, rng: np.random.Generator) -> Steps:
    view = env.observe(_ONLY_COPY)
    check_view(view)
    steps = env.step(random_actions(rng, 1, env.spaces.actions.count, view.observations.masks))
    check_steps(steps)
    return steps


def _play(env: Environment, found: Probe) -> None:
    env.reset([0])
    rng, counter, started = np.random.default_rng(0), EpisodeCounter(1, None), perf_counter()
    while len(found.rewards) < MOST_STEPS and perf_counter() - started < MOST_SECONDS:
        steps = _step(env, rng)
        if steps.first.any():
            found.see(steps.observations)
        if not steps.terminal.any():  # the network never sees a terminal observation
            found.see(steps.next_observations)
            found.truncates |= bool(steps.episode_over.any())
        found.rewards += steps.learning_rewards.tolist()
        found.terminal += steps.terminal.tolist()
        found.episode_over += steps.episode_over.tolist()
        found.returns += [episode.total_reward for episode in counter.add(steps)]
    found.seconds_per_step = (perf_counter() - started) / len(found.rewards)


def _first_difference(env: Environment, steps: int) -> str | None:
    def course(seed: int) -> list[Any]:
        env.reset([seed])
        return _course(env, seed, steps)

    pairs = [(course(seed), course(seed)) for seed in _SEEDS_REPEATED]
    if any(first[0] != second[0] for first, second in pairs):
        return "reset"
    return "step" if any(first != second for first, second in pairs) else None


def _try_resuming(env: Environment, choice: Choice[EnvTable], steps: int) -> str | None:
    """From a later episode than the first, which alone has a seed. Both then play on."""
    rng = np.random.default_rng(0)
    for _ in range(10 * steps):
        if _step(env, rng).episode_over.any():
            _step(env, rng)
            break
    with closing(make_environment(choice)) as other, warnings.catch_warnings():
        warnings.simplefilter("ignore", QtoolWarning)
        other.reset([1])
        other.observe(_ONLY_COPY)
        other.set_state(env.get_state())
        return None if _course(env, 0, 5 * steps) == _course(other, 0, 5 * steps) else "resume"


def _course(env: Environment, seed: int, steps: int) -> list[Any]:
    rng, start = np.random.default_rng(seed), _checksums(env.observe(_ONLY_COPY).observations)
    later = (_step(env, rng) for _ in range(steps))
    return [start, *((_checksums(s.next_observations), s.rewards.tolist()) for s in later)]


def _checksums(observations: Observations) -> list[int]:
    return [zlib.crc32(frames.tobytes()) for frames in observations.frames.values()]
