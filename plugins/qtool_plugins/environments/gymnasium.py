"""Gymnasium environments, stepped one copy after another."""

import warnings
import zlib
from collections.abc import Sequence
from itertools import starmap

import numpy as np

from qtool.plugin import (
    Array,
    Environment,
    EnvironmentSetup,
    Observations,
    QtoolWarning,
    RunError,
    Spaces,
    State,
    Steps,
    View,
)
from qtool_plugins.environments.gymnasium_copy import Copy
from qtool_plugins.environments.gymnasium_options import GymnasiumOptions


class Gymnasium(Environment):
    """Any Gymnasium environment with a finite set of actions."""

    Options = GymnasiumOptions
    examples = ({"id": "CartPole-v1"}, {"id": "Taxi-v4", "max_episode_steps": 20})

    @classmethod
    def preprocessing(cls, options: GymnasiumOptions) -> list[str]:
        return [f"the wrapper {wrapper.id.rpartition(':')[2]}" for wrapper in options.wrappers]

    @classmethod
    def risks(cls, options: GymnasiumOptions) -> list[str]:
        named = [options.id, *(w.id for w in options.wrappers if not _is_harmless(w.id))]
        return [f"import and run {reference}" for reference in named if ":" in reference]

    def __init__(self, options: GymnasiumOptions, setup: EnvironmentSetup) -> None:
        from qtool_plugins.environments.gymnasium_make import grid_shape, make, time_limit

        super().__init__(options, setup)
        env = make(options, setup.render_mode)
        self.spaces = Spaces.from_gymnasium(env.observation_space, env.action_space)
        self.max_episode_steps, self.grid_shape = time_limit(env), grid_shape(env)
        self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
        self.solved_return = getattr(env.spec, "reward_threshold", None)
        envs = [env, *(make(options, None) for _ in range(setup.count - 1))]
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
        outcomes = starmap(Copy.step, zip(self._observed, actions.tolist(), strict=True))
        rewards, terminal, over, infos = zip(*outcomes, strict=True)
        # Equal flags share one array, as nobody may write to what a record holds.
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
            terminal=episode_over if terminal == over else np.array(terminal),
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

    def render(self) -> Array | None:
        try:
            return self._copies[0].env.render()
        except NotImplementedError:
            return None

    def get_state(self) -> State:
        return {"copies": [copy.get_state() for copy in self._copies]}

    def set_state(self, state: State) -> None:
        self._next_view = None
        failures = 0
        for index, (copy, saved) in enumerate(zip(self._copies, state["copies"], strict=True)):
            spare_seed = zlib.crc32(repr((index, saved)).encode()) >> 1
            failures += not copy.restore(saved, spare_seed=spare_seed)
        if failures:
            warnings.warn(
                f"{failures} of the environment's copies did not come back to their saved "
                "state when their actions were played again, so they begin a new episode. To "
                "resume exactly, draw all random numbers from `self.np_random`, and keep nothing "
                "from one episode to the next.",
                QtoolWarning,
                stacklevel=1,
            )

    def close(self) -> None:
        for copy in self._copies:
            copy.env.close()


def _is_harmless(wrapper: str) -> bool:
    """Gymnasium's own wrappers only compute, but for those that record to files."""
    from gymnasium import wrappers

    place, _, name = wrapper.rpartition(":")
    return place == "gymnasium.wrappers" and name in wrappers.__all__ and "Record" not in name
