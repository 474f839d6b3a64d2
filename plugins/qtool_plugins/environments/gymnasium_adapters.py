"""Adapters that make old-style Gym environments and MinAtar behave as Gymnasium specifies."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qtool.plugin import InputError, RunError

_MINATAR_PIXELS_PER_CELL = 32


def takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def adapt(env: Any, render_mode: str | None) -> gymnasium.Env[Any, Any]:
    """Turn any object with `reset`, `step` and the two spaces into a Gymnasium environment."""
    if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
        raise InputError(
            "It must name a subclass of `gymnasium.Env`, or a function that returns an "
            f"instance of one, but gives {type(env).__name__}."
        )
    return _OldApiAdapter(
        env if isinstance(env, gymnasium.Env) else _Foreign(env), env, render_mode
    )


class _Foreign(gymnasium.Env[Any, Any]):
    """Holds an object that is no `gymnasium.Env`, which Gymnasium's wrappers would refuse."""

    def __init__(self, env: Any) -> None:
        self.foreign = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("foreign"), name)


class _OldApiAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Accepts a `reset` without a seed or an `info`, and a `step` that returns 4 or 5 values."""

    def __init__(self, base: gymnasium.Env[Any, Any], env: Any, render_mode: str | None) -> None:
        super().__init__(base)
        self._env, self._takes_a_seed = env, takes(env.reset, "seed")
        options = inspect.signature(env.reset).parameters.get("options")
        self._other_arguments = (
            {"options": None} if options and options.default is options.empty else {}
        )
        self.observation_space = _space(env, "observation_space")
        self.action_space = _space(env, "action_space")
        # An environment whose constructor took no render mode gets the mode here and in `render`.
        self._late_mode = None if getattr(env, "render_mode", None) else render_mode
        if self._late_mode:
            getattr(env, "unwrapped", env).render_mode = render_mode
        self._is_watched, self._has_rendered = render_mode == "human", False
        if self._is_watched:
            self._track_rendering(getattr(env, "unwrapped", env))

    def _track_rendering(self, env: Any) -> None:
        """Note each call of `render`: some environments call it in `step`, and others do not."""
        draw = getattr(env, "render", None)
        if draw is None or getattr(draw, "__func__", None) is gymnasium.Env.render:
            raise InputError("It has no `render` method, so there is nothing to watch.")

        @wraps(draw)
        def tracked(*arguments: Any, **keywords: Any) -> Any:
            self._has_rendered = True
            return draw(*arguments, **keywords)

        env.render = tracked

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._takes_a_seed:
            result = self._env.reset(seed=seed, **self._other_arguments)
        else:
            if seed is not None and callable(getattr(self._env, "seed", None)):
                self._env.seed(seed)
            elif seed is not None:
                gymnasium.Env.reset(self.env.unwrapped, seed=seed)  # seeds its `np_random`
            result = self._env.reset()
        if isinstance(result, tuple) and len(result) == 2 and result[1] is None:
            return result[0], {}
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space  # such a pair may be an observation itself
        last = space.spaces[-1] if isinstance(space, spaces.Tuple) else None
        return not (isinstance(last, spaces.Dict) and set(last.spaces) <= set(result[1]))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._has_rendered = False
        result = self._env.step(action)
        if not (isinstance(result, tuple | list) and len(result) in (4, 5)):
            raise RunError(
                f"The environment's `step` returned {repr(result)[:80]}. It must return "
                "(observation, reward, terminated, truncated, info)."
            )
        if self._is_watched and not self._has_rendered:
            self.render()
        info = result[-1] or {}
        if not isinstance(info, Mapping):
            raise RunError(
                f"The last value of the environment's `step` is {repr(info)[:80]}. "
                "It must be `info`, a dict, which may be empty."
            )
        if len(result) == 5:
            return result[0], result[1], result[2], result[3], dict(info)
        truncated = bool(result[2] and info.get("TimeLimit.truncated"))
        return result[0], result[1], bool(result[2]) and not truncated, truncated, dict(info)

    def render(self) -> Any:
        draw = getattr(self._env, "render", None)
        if draw and self._late_mode and takes(draw, "mode"):
            return draw(mode=self._late_mode)
        return draw() if draw else None

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _space(env: Any, name: str) -> gymnasium.Space[Any]:
    space = _converted(getattr(env, name, None))
    if not isinstance(space, gymnasium.Space):
        raise InputError(
            f"The environment has no `{name}`. Set one from `gymnasium.spaces` in its constructor."
        )
    return space


def _converted(space: Any) -> Any:
    """Convert a space of the old `gym` package to Gymnasium's."""
    match "" if isinstance(space, gymnasium.Space) else type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple(map(_converted, space.spaces))
        case "Dict":
            return spaces.Dict({key: _converted(part) for key, part in space.spaces.items()})
    return space


class MinAtarAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes a MinAtar game resume exactly, and enlarges its image for videos.

    The game's own random number generator is private, so it is seeded from `np_random` at every
    reset. Its last action is cleared, or a sticky action would carry over into the next episode.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        base: Any = self.unwrapped
        gymnasium.Env.reset(base, seed=seed)
        base.game.last_action = 0
        return self.env.reset(seed=int(base.np_random.integers(2**31)))

    def render(self) -> Any:
        cells = self.env.render()
        if cells is None:
            return None
        image = (255 * np.asarray(cells)).astype(np.uint8)
        return image.repeat(_MINATAR_PIXELS_PER_CELL, 0).repeat(_MINATAR_PIXELS_PER_CELL, 1)
