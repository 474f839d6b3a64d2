"""Gymnasium environments, stepped one copy after another."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from qtool.plugin import (
    Array,
    Count,
    Environment,
    EnvironmentSetup,
    Observations,
    Options,
    QtoolWarning,
    Reference,
    RunError,
    Spaces,
    State,
    Steps,
    View,
)
from qtool_plugins.environments.gymnasium_copy import Copy


class GymnasiumOptions(Options):
    id: Reference
    """A registered id such as "CartPole-v1", "module:Env-v0", or a class or function as
    "my_env.py:MyEnv" or "package.module:factory"."""
    max_episode_steps: Count | None = None
    """The time limit. Left out: the environment's own. false: none."""
    kwargs: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment's constructor."""


class Gymnasium(Environment):
    """Any Gymnasium environment with a finite set of actions."""

    Options = GymnasiumOptions

    @classmethod
    def risks(cls, options: GymnasiumOptions) -> list[str]:
        place, colon, _ = options.id.rpartition(":")
        return [f"import and run {place} (env.id = {options.id})"] if colon else []

    def __init__(self, options: GymnasiumOptions, setup: EnvironmentSetup) -> None:
        from qtool_plugins.environments.gymnasium_make import make, time_limit

        super().__init__(options, setup)
        limit = options.max_episode_steps
        if limit is None and "max_episode_steps" in options.model_fields_set:
            limit = -1  # Gymnasium's word for none
        env = make(options.id, options.kwargs, limit)
        self.spaces = Spaces.from_gymnasium(env.observation_space, env.action_space)
        self.max_episode_steps = time_limit(env)
        envs = [env, *(make(options.id, options.kwargs, limit) for _ in range(setup.count - 1))]
        self._copies = [Copy(env, self.spaces) for env in envs]
        self._masked: bool | None = None
        self._next_view: View | None = None
        """What the copies of the last step show now, unless one of them needs a reset."""

    def reset(self, seeds: Sequence[int]) -> None:
        self._next_view = None
        for copy, seed in zip(self._copies, seeds, strict=True):
            copy.end_episode(next_seed=seed)

    def observe(self, copies: Array) -> View:
        if self._next_view is not None and self._next_view.copies is copies:
            self._view = self._next_view
            return self._view
        self._next_view = None
        self._observed = [self._copies[index] for index in copies.tolist()]
        for copy in self._observed:
            if copy.is_over:
                copy.begin_episode()
        first = np.array([not copy.actions for copy in self._observed])
        self._view = View(copies=copies, observations=self._observations(), first=first)
        return self._view

    def step(self, actions: Array) -> Steps:
        pairs = zip(self._observed, actions.tolist(), strict=True)
        rewards, terminal, over, infos = zip(*[copy.step(a) for copy, a in pairs], strict=True)
        true_rewards, episode_over = np.array(rewards), np.array(over)
        following = self._observations()
        self._next_view = None
        if not any(over):
            self._next_view = View(
                copies=self._view.copies, observations=following, first=episode_over
            )
        return Steps(
            copies=self._view.copies,
            first=self._view.first,
            observations=self._view.observations,
            actions=actions,
            rewards=true_rewards,
            learning_rewards=true_rewards,
            next_observations=following,
            terminal=np.array(terminal),
            episode_over=episode_over,
            infos=list(infos),
        )

    def _observations(self) -> Observations:
        masks = [copy.mask for copy in self._observed if copy.mask is not None]
        if self._masked is None:
            self._masked = bool(masks)
        if len(masks) != self._masked * len(self._observed):
            raise RunError(
                "The environment gives an `action_mask` at some times and not at others. "
                "Put one in the `info` of `reset` and of every step that is not terminal."
            )
        frames = self.spaces.stack([copy.leaves for copy in self._observed])
        return Observations(frames=frames, masks=np.array(masks) if masks else None)

    def get_state(self) -> State:
        return {"copies": [copy.get_state() for copy in self._copies]}

    def set_state(self, state: State) -> None:
        self._next_view = None
        pairs = zip(self._copies, state["copies"], strict=True)
        if failures := sum(not copy.restore(saved) for copy, saved in pairs):
            warnings.warn(
                f"{failures} of the environment's copies did not come back to their saved "
                "state when their actions were played again, so they begin a new episode.",
                QtoolWarning,
                stacklevel=1,
            )

    def close(self) -> None:
        for copy in self._copies:
            copy.env.close()
