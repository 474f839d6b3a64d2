"""Makes a Gymnasium environment from a recipe's options, adapting old-style ones and MinAtar."""

import inspect
import math
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator

from qtool.plugin import (
    InputError,
    OtherKind,
    RunError,
    import_reference,
    require_packages,
    suggest,
    warn,
)
from qtool_plugins.environments.gymnasium import GymnasiumOptions, WrapperOptions
from qtool_plugins.environments.gymnasium_ids import A_PETTINGZOO_GAME, find_spec
from qtool_plugins.environments.gymnasium_masks import MaskReader

_PACKAGES = {"Box2D": "gymnasium[box2d]", "mujoco": "gymnasium[mujoco]", "pygame": "pygame-ce"}
_WITH_STATISTICS = {
    "gymnasium.wrappers:NormalizeObservation": "network.normalize_inputs",
    "gymnasium.wrappers:NormalizeReward": "env.reward_scale",
}
_KEEP_THE_RETURNS = {"_OldApiAdapter", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}
_KEEP_THE_RETURNS |= {"RecordEpisodeStatistics", "FrameStackObservation", "TimeAwareObservation"}
_A_VECTOR_ENVIRONMENT = 'It is a vector environment. Set env.kind = "vector".'
_NO_LIMIT = -1  # what gymnasium.make takes for no time limit
_MINATAR_PIXELS_PER_CELL = 32


def make(options: GymnasiumOptions, render_mode: str | None) -> Any:
    """Make one environment, and wrap it in its time limit and then in the recipe's wrappers."""
    limit = options.max_episode_steps
    if limit is None and "max_episode_steps" in options.model_fields_set:
        limit = _NO_LIMIT
    prepare_to_draw(render_mode)
    place, _, name = options.id.rpartition(":")
    if place == "envpool":
        raise OtherKind(_A_VECTOR_ENVIRONMENT, "vector")
    with naming_missing_packages(options.id):
        if place and name.isidentifier():
            env = _from_code(import_reference(options.id), options.kwargs, limit, render_mode)
        else:
            env = _from_registry(spec_of(options.id), options.kwargs, limit, render_mode)
            if name.startswith("MinAtar/"):
                env = _MinAtarAdapter(env)
        for wrapper in options.wrappers:
            env = wrap(env, wrapper, gymnasium.Env)
    return env


def prepare_to_draw(render_mode: str | None) -> None:
    if render_mode == "rgb_array":  # pygame would look for a screen, and complain without one
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def spec_of(env_id: str) -> EnvSpec:
    """Look up "Name-v0" or "module:Name-v0"."""
    place, _, name = env_id.rpartition(":")
    if place:
        import_reference(f"{place}:__name__")  # importing it registers its environments
    return _in_its_own_file(find_spec(name), place)


@contextmanager
def naming_missing_packages(env_id: str) -> Iterator[None]:
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        named = {module: package for module, package in _PACKAGES.items() if module in str(error)}
        require_packages(f"`{env_id}`", named)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"`{env_id}` needs something that is missing: {error} ({frame.filename}, line "
            f"{frame.lineno}). Install it, or put it beside the file."
        ) from error


class MaskInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts the legal actions in info["action_mask"] as [A], from wherever they are."""

    def __init__(self, env: Any, masks: MaskReader, actions: int) -> None:
        super().__init__(env)
        self._masks, self._anything = masks, np.ones(actions, bool)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed)
        self._mask = self._masks.read(observation, info)
        return observation, self._with_the_mask(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            self._mask = self._masks.read(observation, info, is_last=bool(truncated))
        elif self._mask is not None:
            self._mask = self._anything
        return observation, reward, terminated, truncated, self._with_the_mask(info)

    def _with_the_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        others = {key: value for key, value in info.items() if key != "action_mask"}
        if self._mask is None:
            return others
        dtype = getattr(info.get("action_mask"), "dtype", bool)  # `Space.sample` needs int8
        return {**others, "action_mask": self._mask.astype(dtype)}


def time_limit(env: Any) -> int | None:
    limits = [wrapper._max_episode_steps for wrapper in _time_limits(env)]
    return min((limit for limit in limits if limit != math.inf), default=None)


def vector_form(spec: Any) -> Any:
    """Return the entry point of a registered environment's native vector form, if it has one."""
    native = getattr(spec, "vector_entry_point", None)
    # In Gymnasium 1.4 these leave all other environments as they were whenever one is reset.
    return None if str(native).startswith("gymnasium.envs.phys2d.") else native


def refuse_a_vector_environment(env: Any) -> None:
    """A vector environment of one can be stepped as a single one, but a new recipe should not."""
    if isinstance(getattr(env.unwrapped, "foreign", None), gymnasium.vector.VectorEnv):
        raise OtherKind(_A_VECTOR_ENVIRONMENT, "vector")


def grid_shape(env: Any) -> tuple[int, int] | None:
    """Read a grid world's rows and columns from the attributes that Gymnasium's own ones use."""
    base, space = env.unwrapped, env.observation_space
    shape = getattr(base, "shape", (getattr(base, "nrow", 0), getattr(base, "ncol", 0)))
    match shape, space:
        case (int(rows), int(columns)), spaces.Discrete(n=cells) if rows * columns == cells:
            return rows, columns
    return None


def solved_return(env: Any) -> float | None:
    """Return the registry's threshold, unless a wrapper, argument or time limit may void it."""
    *wrappers, base = _layers(env)
    if not isinstance(spec := base.spec, EnvSpec):
        return None
    registered = gymnasium.registry.get(spec.id, spec)
    is_as_registered = (
        repr(_without_rendering(spec.kwargs)) == repr(_without_rendering(registered.kwargs))
        and time_limit(env) == registered.max_episode_steps
        and all(map(_keeps_the_returns, wrappers))
    )
    return spec.reward_threshold if is_as_registered else None


def _without_rendering(kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted((key, value) for key, value in kwargs.items() if key != "render_mode")


def _keeps_the_returns(wrapper: Any) -> bool:
    steps_as_is = type(wrapper).step in (gymnasium.Wrapper.step, gymnasium.ObservationWrapper.step)
    return steps_as_is or type(wrapper).__name__ in _KEEP_THE_RETURNS


def _layers(env: Any) -> list[Any]:
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def _time_limits(env: Any) -> list[Any]:
    return [layer for layer in _layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]


def _from_code(factory: Any, kwargs: dict[str, Any], limit: int | None, mode: str | None) -> Any:
    env = _create(factory, kwargs, mode)
    if limit is None:
        return env
    for inner in _time_limits(env):  # as when a function calls gymnasium.make
        inner._max_episode_steps = math.inf if limit == _NO_LIMIT else limit
    return env if limit == _NO_LIMIT else gymnasium.wrappers.TimeLimit(env, limit)


def _create(factory: Any, kwargs: dict[str, Any], render_mode: str | None) -> Any:
    if not callable(factory):
        raise InputError(
            "It must name a subclass of `gymnasium.Env` or a function, so that qtool can make "
            f"several environments, but is a {type(factory).__name__}."
        )
    number = inspect.signature(factory).parameters.get("num_envs")
    if number and number.default is number.empty and "num_envs" not in kwargs:
        raise OtherKind(_A_VECTOR_ENVIRONMENT, "vector")
    check_kwargs(factory, kwargs, "env.kwargs")
    if render_mode and takes(factory, "render_mode"):
        kwargs = kwargs | {"render_mode": render_mode}
    env = factory(**deepcopy(kwargs))
    space = getattr(env, "observation_space", None)
    if hasattr(env, "possible_agents") and (space is None or callable(space)):
        if hasattr(env, "close"):
            env.close()
        raise OtherKind(A_PETTINGZOO_GAME, "pettingzoo")
    if isinstance(env, gymnasium.vector.VectorEnv) and (env.num_envs != 1 or space is None):
        env.close()
        raise OtherKind(_A_VECTOR_ENVIRONMENT, "vector")
    if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
        raise InputError(
            "It must name a subclass of `gymnasium.Env`, or a function that returns an "
            f"instance of one, but gives {type(env).__name__}."
        )
    return _OldApiAdapter(env, render_mode)


def _in_its_own_file(spec: EnvSpec, file: str) -> EnvSpec:
    """Keep a file that registers its own class from being imported again, under its own name."""
    module, _, name = str(spec.entry_point).partition(":")
    is_own = file.endswith(".py") and Path(file).stem == module
    return replace(spec, entry_point=import_reference(f"{file}:{name}")) if is_own else spec


def _from_registry(
    spec: EnvSpec, kwargs: dict[str, Any], limit: int | None, mode: str | None
) -> Any:
    creator: Any
    if not (creator := spec.entry_point) and spec.vector_entry_point:
        raise OtherKind(_A_VECTOR_ENVIRONMENT, "vector")
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    if not getattr(creator, "__module__", "").startswith(("gymnasium.", "ale_py.")):
        spec = replace(spec, entry_point=lambda **given: _create(creator, given, mode))
        return gymnasium.make(spec, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    check_kwargs(creator, spec.kwargs | kwargs, "env.kwargs")
    if mode and creator.__module__.startswith("gymnasium."):
        require_packages(f"Drawing `{spec.id}`", {"pygame": "pygame-ce"})
    given = deepcopy(kwargs) | ({"render_mode": mode} if mode else {})
    spec = replace(spec, order_enforce=False)  # saves a check at every step
    try:
        return gymnasium.make(spec, max_episode_steps=limit, disable_env_checker=True, **given)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise InputError(f"`{spec.id}` refuses env.kwargs = {kwargs}: {error!r}") from error


def wrap(env: Any, options: WrapperOptions, kind: type) -> Any:
    """Apply a wrapper, whose result must be of this class."""
    if instead := _WITH_STATISTICS.get(options.id.replace(".vector:", ":")):
        warn(
            f"The statistics of {options.id} are not saved, so evaluation, a resumed run and the "
            f"checkpoint would each get other numbers. Use {instead} instead."
        )
    try:
        wrapper = import_reference(options.id)
        if not callable(wrapper):
            raise InputError("It must be a class or a function.")
        check_kwargs(wrapper, options.kwargs, "its kwargs", given_first=1)
        wrapped = wrapper(env, **deepcopy(options.kwargs))
        if not isinstance(wrapped, kind):
            raise InputError(f"It must return an environment, not {type(wrapped).__name__}.")
    except InputError as error:
        raise InputError(f"the wrapper `{options.id}`: {error}") from error
    except (TypeError, ValueError, AssertionError, AttributeError) as error:
        if not options.id.startswith("gymnasium."):
            raise  # in the user's own code, the file and line say more than a message
        raise InputError(
            f"the wrapper `{options.id}` does not fit this environment or its kwargs: {error!r}"
        ) from error
    return wrapped


def check_kwargs(
    creator: Callable[..., Any], kwargs: dict[str, Any], place: str, given_first: int = 0
) -> None:
    parameters = list(inspect.signature(creator).parameters.values())[given_first:]
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    names = [parameter.name for parameter in named]
    for key in kwargs:
        if not takes(creator, key):
            advice = suggest(key, names) if names else "It takes none."
            raise InputError(f"It has no argument `{key}` ({place}). {advice}")
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in kwargs:
            raise InputError(f"It needs the argument `{parameter.name}`. Add that to {place}.")


def takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class _Foreign(gymnasium.Env[Any, Any]):
    """Holds an object that is not a `gymnasium.Env`, which Gymnasium's wrappers would refuse."""

    def __init__(self, env: Any) -> None:
        self.foreign = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("foreign"), name)


class _OldApiAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes a Gymnasium environment of any object with `reset`, `step` and the two spaces.

    Its `reset` may lack a seed or an `info`, and its `step` may return 4 or 5 values.
    """

    def __init__(self, env: Any, render_mode: str | None) -> None:
        super().__init__(env if isinstance(env, gymnasium.Env) else _Foreign(env))
        self._env, self._takes_a_seed = env, takes(env.reset, "seed")
        options = inspect.signature(env.reset).parameters.get("options")
        self._needs_options = options is not None and options.default is options.empty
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
            result = self._env.reset(
                seed=seed, **({"options": None} if self._needs_options else {})
            )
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


class _MinAtarAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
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
