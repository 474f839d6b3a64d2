"""Probing an environment with a few seconds of random play."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from qtool.acting.environments import make_environment
from qtool.acting.evaluation import info_by_key
from qtool.acting.independence import (
    Verdict,
    checksums,
    fingerprint,
    needs_the_test,
    one_instance,
    try_a_second_instance,
)
from qtool.acting.rollout import random_rollout
from qtool.errors import QtoolWarning
from qtool.plugin import Array, Environment, Observations, Ring, Spaces
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable
from qtool.training.aliasing import Aliasing, find_aliasing, steps_examined

MOST_STEPS = 3000
MOST_SECONDS = 4.0
MOST_CODES = 16
_MOST_STEPS_TO_AN_END = 25_000
_SEEDS_REPEATED = (11, 12, 13)
_STEPS_REPEATED, _STEPS_COMPARED = 30, 300
_ONE_ENVIRONMENT = np.zeros(1, int)


@dataclass
class Probe:
    spaces: Spaces
    max_episode_steps: int | None
    solved_return: float | None
    is_a_game: bool = False
    """It has two players."""
    faster_kind: str | None = None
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
    values: dict[str, Counter[float]] = field(default_factory=dict)
    """How often each leaf had each value, for the leaves that had few different ones."""
    no_op_rewards: list[float] = field(default_factory=list)
    """The reward of each step that left the observation unchanged."""
    repeated_no_ops: list[bool] = field(default_factory=list)
    """Whenever such a step's action was repeated at once: whether it changed nothing again."""
    is_stochastic: bool = False
    """Whether the same observation and action led to different observations or rewards."""
    lengths: list[int] = field(default_factory=list)
    aliasing: Aliasing = field(default_factory=Aliasing)
    unrepeatable: str | None = None
    """What differed when repeated from the same seed: "reset", "step", or "resume"."""
    instances: Verdict = field(default_factory=Verdict)
    suggested_options: dict[str, Any] = field(default_factory=dict)
    """The environment plugin's options that were changed on its own advice."""

    def see(self, observations: Observations) -> None:
        self.is_masked = observations.masks is not None
        for name, frames in observations.frames.items():
            values = frames.ravel()
            if name not in self.extremes or name in self.values:
                self._count(name, values)
            low, high = self.extremes.get(name, (values, values))
            self.extremes[name] = np.minimum(low, values), np.maximum(high, values)

    def _count(self, name: str, values: Array) -> None:
        counts = self.values.setdefault(name, Counter())
        distinct, times = np.unique(values, return_counts=True)
        counts.update(dict(zip(distinct.tolist(), times.tolist(), strict=True)))
        if len(counts) > MOST_CODES:
            del self.values[name]


@contextmanager
def probe(
    choice: Choice[EnvTable], *, takes_advice: bool = False
) -> Iterator[tuple[Probe, Environment | None]]:
    """Play at random, and test that episodes repeat. It raises the errors that training would.

    If there can be only one instance, it is yielded too, as it may not open a second time.
    """
    choice = (
        one_instance(choice) if needs_the_test(choice) else choice.with_core(count=1, workers=0)
    )
    with ExitStack() as stack:
        env, advice = stack.enter_context(closing(make_environment(choice))), {}
        if takes_advice and not env.is_real_time and (advice := _advice_of(env)):
            stack.close()
            choice = replace(choice, options=choice.options.model_copy(update=advice))
            env = stack.enter_context(closing(make_environment(choice)))
        found = Probe(
            env.spaces, env.max_episode_steps, env.solved_return, suggested_options=advice
        )
        found.is_a_game, found.faster_kind = bool(env.opponent_description), env.faster_kind
        if not env.is_real_time:  # playing would press keys in a live game
            _play(env, found, choice.core.history)
            _repeat(env, choice, found, stack)
        if choice.core.single_instance or found.instances.fault:
            yield found, env
            return
    yield found, None


def seconds_per_step(choice: Choice[EnvTable]) -> float:
    """Time a few steps of all the parallel environments, and return the best time for one."""
    with closing(make_environment(choice)) as env:
        env.reset(range(choice.core.count))
        rollout, times = random_rollout(env, 0, choice.core.count), list[float]()
        while len(times) < 3 or (len(times) < _STEPS_REPEATED and sum(times) < 1):
            began = perf_counter()
            rollout.step()
            times.append(perf_counter() - began)
        return min(times) / choice.core.count


def looks_the_same(choice: Choice[EnvTable], found: Probe) -> bool:
    """Whether an environment has the spaces, the time limit and the masks that were found."""
    with closing(make_environment(choice.with_core(count=1, workers=0))) as env:
        env.reset([0])
        is_masked = env.observe(_ONE_ENVIRONMENT).observations.masks is not None
        own = env.spaces, env.max_episode_steps, is_masked
    return own == (found.spaces, found.max_episode_steps, found.is_masked)


def _advice_of(env: Environment) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        env.reset([0])
        env.observe(_ONE_ENVIRONMENT)
    advice = env.suggested_options()
    for warning in () if advice else caught:  # with advice, a new instance gives those that remain
        warnings.warn(warning.message, stacklevel=1)
    return advice


def _repeat(env: Environment, choice: Choice[EnvTable], found: Probe, stack: ExitStack) -> None:
    # A slow environment is asked for fewer steps, to answer in about the same time.
    steps = min(_STEPS_REPEATED, len(found.rewards) // 20 + 1)
    found.unrepeatable = _first_difference(env, steps)
    if needs_the_test(choice):
        with ExitStack() as second:
            found.instances = try_a_second_instance(
                env, choice, second, steps=_STEPS_COMPARED, is_thorough=True
            )
            if found.instances.fault:
                stack.enter_context(second.pop_all())
    if not (found.unrepeatable or choice.core.single_instance or found.instances.fault):
        found.unrepeatable = _try_resuming(env, choice, steps)


def _play(env: Environment, found: Probe, history: int) -> None:
    env.reset([0])
    capacity = steps_examined(env.spaces.frame_bytes)
    ring = Ring(env.spaces, capacity=capacity, count=1, history=history, masked=False)
    rollout, started, stepping = random_rollout(env, 0), perf_counter(), 0.0
    no_op: bytes | None = None
    outcomes: dict[tuple[Any, ...], Any] = {}
    while perf_counter() - started < MOST_SECONDS and len(found.rewards) < (
        MOST_STEPS if len(found.returns) > 1 or env.max_episode_steps else _MOST_STEPS_TO_AN_END
    ):
        began = perf_counter()
        steps, episodes = rollout.step()
        stepping += perf_counter() - began
        ring.add(steps)
        before, after = steps.observations.frames, steps.next_observations.frames
        is_no_op = not episodes and all(np.array_equal(before[n], after[n]) for n in before)
        action = steps.actions.tobytes()
        if no_op == action and (not episodes or steps.terminal[0]):
            found.repeated_no_ops.append(is_no_op)
        no_op = action if is_no_op else None
        found.no_op_rewards += steps.learning_rewards.tolist() * is_no_op
        cause = (*checksums(steps.observations), action)
        outcome = checksums(steps.next_observations), steps.rewards[0]
        found.is_stochastic |= outcomes.setdefault(cause, outcome) != outcome
        if steps.first.any():
            found.see(steps.observations)
        if not steps.terminal.any():  # the network never sees a terminal observation
            found.see(steps.next_observations)
            found.truncates |= bool(steps.episode_over.any())
        found.rewards += steps.learning_rewards.tolist()
        found.terminal += steps.terminal.tolist()
        found.episode_over += steps.episode_over.tolist()
        found.returns += [episode.total_reward for episode in episodes]
        found.lengths += [episode.length for episode in episodes]
        found.info_keys.update(info_by_key(episodes))
    found.seconds_per_step = stepping / len(found.rewards)
    found.aliasing = find_aliasing(ring)
    if not (found.aliasing.is_settled or found.is_a_game):
        for _ in range(capacity - len(found.rewards)):
            if perf_counter() - started > MOST_SECONDS:
                break
            ring.add(rollout.step()[0])
        found.aliasing = find_aliasing(ring)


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
    rollout = random_rollout(env, 0)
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
    rollout = random_rollout(env, seed)
    start = checksums(env.observe(_ONE_ENVIRONMENT).observations)
    return [start, *(fingerprint(rollout.step()[0]) for _ in range(steps))]
