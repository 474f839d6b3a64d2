"""The rollout: an actor stepping an environment. Training, evaluation and the checks all use it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qtool.acting.actor import Actor
from qtool.errors import RunError
from qtool.experience.actions import Actions, without_a_legal_choice
from qtool.experience.episodes import NO_EPISODES, Episodes, infos_of_endings
from qtool.plugin import Array, Environment, Observations, Progress, State, Steps

_FEW_NUMBERS = 32  # Python sums this many in less time than one NumPy call takes


class Rollout:
    """Steps the parallel environments, checks what they return, and adds up their episodes.

    `1 in flags.tobytes()` stands for `flags.any()`, which takes ten times as long for a few.
    """

    def __init__(
        self,
        environment: Environment,
        actor: Actor,
        success_return: float | None = None,
        lap: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self.environment, self.actor = environment, actor
        self.lengths = np.zeros(actor.count, np.int64)
        """The length so far of each environment's current episode."""
        self._returns = np.zeros(actor.count)
        self._as_numbers: Any = self._returns.data, self.lengths.data
        self._success_return, self._lap = success_return, lap
        self._all, self._actions = np.arange(actor.count), actor.spaces.actions

    def step(self, copies: Array | None = None) -> tuple[Steps, Episodes]:
        """Step these environments, or all. Return the steps and the episodes that they finish."""
        return self.take_actions(self.choose_actions(copies))

    def choose_actions(self, copies: Array | None = None) -> Array:
        """The first half of `step`: observe, and ask the actor."""
        view = self.environment.observe(self._all if copies is None else copies)
        if 1 in view.first.tobytes():  # any other was checked as a step's next observation
            _check_observations(view.observations, None, self._actions)
        self._lap("environment")
        actions = self.actor.act(view) if len(view.copies) else view.copies
        self._lap("acting")
        return actions

    def take_actions(self, actions: Array) -> tuple[Steps, Episodes]:
        """The second half of `step`, which does not use the network."""
        steps = self.environment.step(actions)
        _check_observations(steps.next_observations, steps.terminal, self._actions)
        if self.actor.hidden_states:
            steps = self.actor.hidden_states.complete(steps)
        copies, rewards = steps.copies, steps.rewards
        if 1 in steps.first.tobytes():
            beginning = copies[steps.first]
            self._returns[beginning], self.lengths[beginning] = 0, 0
        # One row is handled as Python's numbers, at a fraction of the cost of arrays.
        if len(copies) == 1 and math.isfinite(reward := rewards.item()):
            (returns, lengths), index = self._as_numbers, copies.item()
            returns[index] += reward
            lengths[index] += 1
        else:
            _check_finite(rewards, "reward")
            rows = slice(None) if copies is self._all else copies
            self._returns[rows] += rewards
            self.lengths[rows] += 1
        if 1 not in steps.episode_over.tobytes():
            return steps, NO_EPISODES
        (ended,) = steps.episode_over.nonzero()
        return steps, self.episodes(copies.take(ended), infos_of_endings(steps.infos, ended))

    def episodes(self, copies: Array, infos: Sequence[dict[str, Any]]) -> Episodes:
        """Return the episodes so far of these environments, taking `infos` as their last."""
        returns, lengths = self._returns.take(copies).tolist(), self.lengths.take(copies).tolist()
        return Episodes.judged(copies.tolist(), returns, lengths, infos, self._success_return)

    def get_state(self) -> State:
        return {
            "environment": self.environment.get_state(),
            **self.actor.get_state(),
            "returns": self._returns.copy(),
            "lengths": self.lengths.copy(),
        }

    def set_state(self, state: State) -> None:
        self.environment.set_state(state["environment"])
        self.actor.set_state(state)
        self._returns[:], self.lengths[:] = state["returns"], state["lengths"]


def random_rollout(environment: Environment, seed: int, count: int = 1) -> Rollout:
    rng = np.random.default_rng(seed)
    return Rollout(environment, Actor.random(environment.spaces, rng, count=count))


def count_steps(progress: Progress, steps: Steps, episodes: Episodes) -> Steps:
    """Advance the counters, and return the steps with their `successes` filled in."""
    failures, steps.successes = steps.terminal, None
    if episodes is not NO_EPISODES:
        progress.episodes += len(episodes)
        if winners := sum(episodes.successes):
            successes = steps.episode_over.astype(bool)
            successes[successes] = episodes.successes
            steps.successes, failures = successes, failures > successes
            progress.successes += winners
    progress.steps += len(steps.copies)
    progress.failures += failures.tobytes().count(1)
    return steps


def _check_observations(
    observations: Observations, terminal: Array | None, actions: Actions
) -> None:
    for name, frames in observations.frames.items():
        if frames.size > _FEW_NUMBERS or not math.isfinite(sum(frames.ravel().tolist())):
            _check_finite(frames, name)
    if observations.masks is not None:
        can_go_on = ~without_a_legal_choice(actions, observations.masks).any(axis=1)
        if not (can_go_on if terminal is None else can_go_on | terminal).all():
            raise RunError(
                "The environment's `action_mask` allows no action"
                f"{' in some dimension' * actions.is_factored}, but the episode has not "
                "terminated. Allow an action that waits, or terminate the episode."
            )


def _check_finite(values: Array, field: str) -> None:
    if values.dtype.kind != "f":
        return
    is_finite = np.isfinite(values)
    if 0 in is_finite.tobytes():
        raise RunError(
            f"The environment gave {values[~is_finite][0]} in `{field}`. "
            "Make it give finite numbers only; look for a division by zero or an overflow."
        )
