"""Testing whether two instances of an environment can exist, and leave each other alone."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from qtool import seeds
from qtool.acting.environments import make_environment
from qtool.acting.rollout import random_rollout
from qtool.plugin import Environment, Observations, Steps
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable

_FEWEST_STEPS, _SECONDS = 4, 0.5
_CONFIRMATIONS = 4
_ENDINGS, _MOST_STEPS = 16, 30_000
_ONE_ENVIRONMENT = np.zeros(1, int)
_SHARED = "its instances are not independent: playing one changes what happens in another"


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    """Why only one instance can be used, as a clause about the environment."""
    is_known: bool = True
    """False if the environment does not repeat itself, and no other test could decide."""


def needs_the_test(choice: Choice[EnvTable]) -> bool:
    is_undecided = choice.core.single_instance is None
    return is_undecided and choice.kind.plugin.may_share_state(choice.options)


def one_instance(choice: Choice[EnvTable]) -> Choice[EnvTable]:
    """Return the choice of one instance, in a process of its own if each would have one."""
    return choice.with_core(count=1, workers=int(choice.core.workers >= choice.core.count))


def try_a_second_instance(
    first: Environment,
    choice: Choice[EnvTable],
    stack: ExitStack,
    *,
    steps: int,
    is_thorough: bool = False,
) -> Verdict:
    """Open another instance, and see whether it changes this many steps of the first.

    It is closed with `stack`, as closing one instance may close what all of them use.
    """
    first.reset([0])
    first.observe(_ONE_ENVIRONMENT)
    with warnings.catch_warnings(), seeds.globals_set_aside(0):
        warnings.simplefilter("ignore")
        try:
            second = stack.enter_context(closing(make_environment(choice)))
            second.reset([1])
            second.observe(_ONE_ENVIRONMENT)
        except (Exception, SystemExit) as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            return Verdict(f"a second instance of it cannot be opened ({reason})")
        try:
            verdict = _compare(first, second, steps) if steps else Verdict()
            return (
                verdict if verdict.is_known or not is_thorough else _compare_endings(first, second)
            )
        except (Exception, SystemExit):  # a fault of its own, which playing it will report
            return Verdict()


def _compare(first: Environment, second: Environment, most_steps: int) -> Verdict:
    """Replay the same steps with and without the second instance stepping in between."""
    first.reset([0])
    first.observe(_ONE_ENVIRONMENT)
    start, other = first.get_state(), random_rollout(second, 1)

    def replay(disturb: Callable[[], Any] | None = None) -> Iterator[Any]:
        seeds.seed_globals(0)
        first.set_state(start)
        return map(fingerprint, _play(first, disturb))

    def differs_if_disturbed() -> bool:
        try:
            return list(islice(replay(other.step), len(alone))) != alone
        except (Exception, SystemExit):  # such as a step after the end of the shared game
            return True

    alone, deadline = [], perf_counter() + _SECONDS
    for step in islice(replay(), most_steps):
        alone.append(step)
        if len(alone) >= _FEWEST_STEPS and perf_counter() > deadline:
            break
    for attempt in range(_CONFIRMATIONS if len(alone) == most_steps else 2):
        if not differs_if_disturbed():
            return Verdict()
        # Twice at first, or levels that come in turn could keep step with the test.
        if any(list(islice(replay(), len(alone))) != alone for _ in range(1 if attempt else 2)):
            return Verdict(is_known=False)
    return Verdict(_SHARED)


def _compare_endings(first: Environment, second: Environment) -> Verdict:
    """For an environment that does not repeat: see whether resetting another keeps it going."""

    def reset_the_second() -> None:
        second.reset([1])
        second.observe(_ONE_ENVIRONMENT)

    first.reset([0])
    alone: list[tuple[bool, bool]] = []
    endings, deadline = 0, perf_counter() + 4 * _SECONDS
    for steps in _play(first, None):
        alone.append((steps.episode_over[0], steps.terminal[0]))
        if (endings := endings + steps.episode_over[0]) == _ENDINGS:
            break
        if perf_counter() > deadline or len(alone) == _MOST_STEPS:
            return Verdict(is_known=False)
    disturbed, deadline = [], perf_counter() + 8 * _SECONDS
    for steps in islice(_play(first, reset_the_second), len(alone)):
        disturbed.append((steps.episode_over[0], steps.terminal[0]))
        if perf_counter() > deadline:
            return Verdict(is_known=False)
    # Terminations are also counted by themselves, as a time limit is each instance's own.
    have_ceased = (np.sum(alone, axis=0) >= 0.75 * _ENDINGS) & (np.sum(disturbed, axis=0) <= 1)
    return Verdict(_SHARED if have_ceased.any() else None)


def _play(environment: Environment, disturb: Callable[[], Any] | None) -> Iterator[Steps]:
    rollout = random_rollout(environment, 0)
    while True:
        actions = rollout.choose_actions()
        if disturb:
            before = seeds.get_globals()  # sharing the global generators does no harm
            disturb()
            seeds.set_globals(before)
        yield rollout.take_actions(actions)[0]


def fingerprint(steps: Steps) -> Any:
    """Reduce steps to something small that is equal if they are."""
    observed = checksums(steps.observations), checksums(steps.next_observations)
    return observed, steps.rewards.tolist(), steps.episode_over.tolist()


def checksums(observations: Observations) -> list[int]:
    return [zlib.crc32(frames.tobytes()) for frames in observations.frames.values()]
