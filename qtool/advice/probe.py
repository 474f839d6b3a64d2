"""Probing an environment with a few seconds of random play."""

import warnings
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from qtool.acting.actor import Actor
from qtool.acting.environments import make_environment
from qtool.acting.evaluation import info_by_key
from qtool.acting.rollout import Rollout
from qtool.errors import QtoolWarning
from qtool.plugin import Array, Environment, Observations, Spaces
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable

MOST_STEPS = 3000
MOST_SECONDS = 4.0
_SEEDS_REPEATED = (11, 12, 13)
_STEPS_REPEATED = 30
_ONE_ENVIRONMENT = np.zeros(1, int)


@dataclass
class Probe:
    spaces: Spaces
    max_episode_steps: int | None
    solved_return: float | None
    is_masked: bool = False
    rewards: list[float] = field(default_factory=list)
    """The reward for learning of every step, before any scaling."""
    terminal: list[bool] = field(default_factory=list)
    episode_over: list[bool] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    info_keys: set[str] = field(default_factory=set)
    """The names of the numbers in the episodes' last `info`."""
    truncates: bool = False
    seconds_per_step: float = 0.0
    extremes: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """The lowest and the highest value of each element of each leaf, flat."""
    unrepeatable: str | None = None
    """What differed when repeated from the same seed: "reset", "step", or "resume"."""

    def see(self, observations: Observations) -> None:
        self.is_masked = observations.masks is not None
        for name, frames in observations.frames.items():
            values = frames.ravel()
            low, high = self.extremes.get(name, (values, values))
            self.extremes[name] = np.minimum(low, values), np.maximum(high, values)


def probe(choice: Choice[EnvTable]) -> Probe:
    """Play at random, and test that episodes repeat. It raises the errors that training would."""
    choice = choice.with_core(count=1, workers=0)
    with closing(make_environment(choice)) as env:
        found = Probe(env.spaces, env.max_episode_steps, env.solved_return)
        if env.is_real_time:  # playing would press keys in a live game
            return found
        _play(env, found)
        # A slow environment is asked for fewer steps, to answer in about the same time.
        steps = min(_STEPS_REPEATED, len(found.rewards) // 20 + 1)
        found.unrepeatable = _first_difference(env, steps) or _try_resuming(env, choice, steps)
    return found


def _random_rollout(env: Environment, seed: int) -> Rollout:
    return Rollout(env, Actor.random(env.spaces, np.random.default_rng(seed)))


def _play(env: Environment, found: Probe) -> None:
    env.reset([0])
    rollout, started = _random_rollout(env, 0), perf_counter()
    while len(found.rewards) < MOST_STEPS and perf_counter() - started < MOST_SECONDS:
        steps, episodes = rollout.step()
        if steps.first.any():
            found.see(steps.observations)
        if not steps.terminal.any():  # the network never sees a terminal observation
            found.see(steps.next_observations)
            found.truncates |= bool(steps.episode_over.any())
        found.rewards += steps.learning_rewards.tolist()
        found.terminal += steps.terminal.tolist()
        found.episode_over += steps.episode_over.tolist()
        found.returns += [episode.total_reward for episode in episodes]
        found.info_keys.update(info_by_key(episodes))
    found.seconds_per_step = (perf_counter() - started) / len(found.rewards)


def _first_difference(env: Environment, steps: int) -> str | None:
    def trajectory(seed: int) -> list[Any]:
        env.reset([seed])
        return _trajectory(env, seed, steps)

    pairs = [(trajectory(seed), trajectory(seed)) for seed in _SEEDS_REPEATED]
    if any(first[0] != second[0] for first, second in pairs):
        return "reset"
    return "step" if any(first != second for first, second in pairs) else None


def _try_resuming(env: Environment, choice: Choice[EnvTable], steps: int) -> str | None:
    """Copy the state to a new environment during an unseeded episode, and compare the two."""
    rollout = _random_rollout(env, 0)
    for _ in range(10 * steps):
        if rollout.step()[1]:
            rollout.step()
            break
    with closing(make_environment(choice)) as other, warnings.catch_warnings():
        warnings.simplefilter("ignore", QtoolWarning)
        other.reset([1])
        other.observe(_ONE_ENVIRONMENT)
        other.set_state(env.get_state())
        is_same = _trajectory(env, 0, 5 * steps) == _trajectory(other, 0, 5 * steps)
        return None if is_same else "resume"


def _trajectory(env: Environment, seed: int, steps: int) -> list[Any]:
    rollout = _random_rollout(env, seed)
    start = _checksums(env.observe(_ONE_ENVIRONMENT).observations)
    later = (rollout.step()[0] for _ in range(steps))
    return [start, *((_checksums(s.next_observations), s.rewards.tolist()) for s in later)]


def _checksums(observations: Observations) -> list[int]:
    return [zlib.crc32(frames.tobytes()) for frames in observations.frames.values()]
