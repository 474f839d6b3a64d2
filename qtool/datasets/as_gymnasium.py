"""Any environment plugin as one Gymnasium environment, whose spaces a dataset can state."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces as gym_spaces

from qtool.datasets.episodes import EpisodeChecker
from qtool.datasets.files import LEARNING_REWARD
from qtool.experience.actions import Actions
from qtool.experience.spaces import MASK_KEY, Leaf, stacked
from qtool.plugin import Environment, Observations, View

ACTION_TAKEN, IS_OVER = "qtool_action_taken", "qtool_is_over"
"""Keys of `info`: a person may have chosen the action, and a lost life terminates no episode."""
_ONE_ENVIRONMENT = np.zeros(1, int)


class Abandoned(Exception):
    """The environment has begun a new episode without ending the last, as after a crash."""


def as_gymnasium(environment: Environment, while_waiting: Callable[[], None] = lambda: None) -> Any:
    return environment.as_gymnasium() or _Adapter(environment, while_waiting)


class _Adapter(gymnasium.Env[Any, Any]):
    def __init__(self, environment: Environment, while_waiting: Callable[[], None]) -> None:
        self._environment, self._while_waiting = environment, while_waiting
        self._leaves, self._actions = environment.spaces.leaves, environment.spaces.actions
        self._checker = EpisodeChecker(environment.spaces)
        parts = {leaf.path: _space_of(leaf) for leaf in self._leaves}
        self.observation_space = _nested(parts, gym_spaces.Dict, gym_spaces.Tuple)
        self.action_space = _action_space(self._actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        environment = self._environment
        if not environment.is_real_time:  # where a reset would close the game
            environment.reset([seed or 0])
        while not len((view := environment.observe(_ONE_ENVIRONMENT)).copies):
            environment.step(view.copies)
            self._while_waiting()
        return self._read(view.observations, {LEARNING_REWARD: 0.0})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        environment, actions = self._environment, self._checker.choices(stacked([action]), 1)
        view: View = environment.observe(_ONE_ENVIRONMENT)
        while not len((steps := environment.step(actions[: len(view.copies)])).copies):
            self._while_waiting()
            if (view := environment.observe(_ONE_ENVIRONMENT)).first.any():
                raise Abandoned
        observation, info = self._read(steps.next_observations, steps.infos[0])
        is_over, is_terminal = bool(steps.episode_over[0]), bool(steps.terminal[0])
        info[LEARNING_REWARD], info[IS_OVER] = float(steps.learning_rewards[0]), is_over
        info[ACTION_TAKEN] = self._actions.decode(steps.actions[0].tolist())
        return observation, float(steps.rewards[0]), is_terminal, is_over and not is_terminal, info

    def _read(self, seen: Observations, info: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        parts = {leaf.path: seen.frames[leaf.name][0] for leaf in self._leaves}
        mask = {} if seen.masks is None else {MASK_KEY: seen.masks[0]}
        return _nested(parts, dict, tuple), {**info, **mask}

    def render(self) -> Any:
        return self._environment.render()


def _nested(parts: dict[tuple[Any, ...], Any], as_dict: Any, as_tuple: Any) -> Any:
    """Nest values by their paths."""
    if () in parts:
        return parts[()]
    inner = {
        key: _nested({p[1:]: v for p, v in parts.items() if p[0] == key}, as_dict, as_tuple)
        for key, *_ in parts
    }
    return as_tuple(inner.values()) if list(inner) == list(range(len(inner))) else as_dict(inner)


def _space_of(leaf: Leaf) -> gym_spaces.Space[Any]:
    low, high = (bound.reshape(leaf.shape).astype(leaf.dtype) for bound in leaf.bounds)
    if not leaf.categorical:
        return gym_spaces.Box(low, high, leaf.shape, np.dtype(leaf.dtype).type)
    return _choices(high - low + 1, low)


def _action_space(actions: Actions) -> gym_spaces.Space[Any]:
    if parts := list(map(_action_space, actions.parts)):
        named = dict(zip(map(str, actions.keys or ()), parts, strict=False))
        return gym_spaces.Dict(named) if named else gym_spaces.Tuple(parts)
    if actions.bins:
        ends = np.array([(own[0], own[-1]) for own in actions.bins], actions.dtype)
        low, high = ends.T.reshape(2, *actions.shape)
        return gym_spaces.Box(low, high, actions.shape, np.dtype(actions.dtype).type)
    return _choices(*np.reshape([actions.sizes, actions.starts], (2, *actions.shape)))


def _choices(sizes: Any, starts: Any) -> gym_spaces.Space[Any]:
    if np.ndim(sizes):
        return gym_spaces.MultiDiscrete(sizes, start=starts)
    return gym_spaces.Discrete(int(sizes), start=int(starts))
