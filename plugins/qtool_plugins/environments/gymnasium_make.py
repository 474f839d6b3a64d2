"""Makes a Gymnasium environment from a recipe's options, or explains why that fails."""

import difflib
import inspect
import math
import os
import re
import traceback
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from qtool.plugin import InputError, import_reference, require_packages, suggest, warn
from qtool_plugins.environments.gymnasium import GymnasiumOptions, WrapperOptions
from qtool_plugins.environments.gymnasium_adapters import MinAtarAdapter, adapt, takes

_PACKAGES = {"Box2D": "gymnasium[box2d]", "mujoco": "gymnasium[mujoco]", "pygame": "pygame-ce"}
_WITH_STATISTICS = {
    "gymnasium.wrappers:NormalizeObservation": "network.normalize_inputs",
    "gymnasium.wrappers:NormalizeReward": "env.reward_scale",
}
_NO_LIMIT = -1  # what gymnasium.make takes for no time limit


def make(options: GymnasiumOptions, render_mode: str | None) -> Any:
    """Make one environment, and wrap it in its time limit and then in the recipe's wrappers."""
    limit = options.max_episode_steps
    if limit is None and "max_episode_steps" in options.model_fields_set:
        limit = _NO_LIMIT
    if render_mode == "rgb_array":  # pygame would look for a screen, and complain without one
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    place, _, name = options.id.rpartition(":")
    try:
        if place and name.isidentifier():
            env = _from_code(import_reference(options.id), options.kwargs, limit, render_mode)
        else:
            if place:
                import_reference(f"{place}:__name__")  # importing it registers its environments
            env = _from_registry(_spec(name), options.kwargs, limit, render_mode)
            if name.startswith("MinAtar/"):
                env = MinAtarAdapter(env)
        for wrapper in options.wrappers:
            env = _wrap(env, wrapper)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        named = {module: package for module, package in _PACKAGES.items() if module in str(error)}
        require_packages(f"`{options.id}`", named)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"`{options.id}` needs something that is missing: {error} ({frame.filename}, line "
            f"{frame.lineno}). Install it, or put it beside the file."
        ) from error
    return env


def time_limit(env: Any) -> int | None:
    limits = [wrapper._max_episode_steps for wrapper in _time_limits(env)]
    return min((limit for limit in limits if limit != math.inf), default=None)


def grid_shape(env: Any) -> tuple[int, int] | None:
    """Read a grid world's rows and columns from the attributes that Gymnasium's own ones use."""
    base, space = env.unwrapped, env.observation_space
    shape = getattr(base, "shape", (getattr(base, "nrow", 0), getattr(base, "ncol", 0)))
    match shape, space:
        case (int(rows), int(columns)), gymnasium.spaces.Discrete(n=cells) if (
            rows * columns == cells
        ):
            return rows, columns
    return None


def _time_limits(env: Any) -> list[Any]:
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return [layer for layer in layers if isinstance(layer, gymnasium.wrappers.TimeLimit)]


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
    _check_kwargs(factory, kwargs, "env.kwargs")
    if render_mode and takes(factory, "render_mode"):
        kwargs = kwargs | {"render_mode": render_mode}
    return adapt(factory(**deepcopy(kwargs)), render_mode)


def _from_registry(
    spec: EnvSpec, kwargs: dict[str, Any], limit: int | None, mode: str | None
) -> Any:
    creator: Any = spec.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    if not getattr(creator, "__module__", "").startswith(("gymnasium.", "ale_py.")):
        spec = replace(spec, entry_point=lambda **given: _create(creator, given, mode))
        return gymnasium.make(spec, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    _check_kwargs(creator, spec.kwargs | kwargs, "env.kwargs")
    if mode and creator.__module__.startswith("gymnasium."):
        require_packages(f"Drawing `{spec.id}`", {"pygame": "pygame-ce"})
    given = deepcopy(kwargs) | ({"render_mode": mode} if mode else {})
    spec = replace(spec, order_enforce=False)  # saves a check at every step
    try:
        return gymnasium.make(spec, max_episode_steps=limit, disable_env_checker=True, **given)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise InputError(f"`{spec.id}` refuses env.kwargs = {kwargs}: {error!r}") from error


def _wrap(env: Any, options: WrapperOptions) -> Any:
    if instead := _WITH_STATISTICS.get(options.id):
        warn(
            f"The statistics of {options.id} are not saved, so evaluation, a resumed run and the "
            f"checkpoint would each get other numbers. Use {instead} instead."
        )
    try:
        wrapper = import_reference(options.id)
        if not callable(wrapper):
            raise InputError("It must be a class or a function.")
        _check_kwargs(wrapper, options.kwargs, "its kwargs", given_first=1)
        wrapped = wrapper(env, **deepcopy(options.kwargs))
        if not isinstance(wrapped, gymnasium.Env):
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


def _spec(env_id: str) -> EnvSpec:
    if env_id.startswith("ALE/"):
        require_packages(f"`{env_id}`", {"ale_py": "ale-py"})
        import ale_py  # noqa: F401  (registers the games)
    if env_id.lower().startswith("minatar"):
        require_packages("MinAtar", {"minatar": "minatar"})
        from minatar.gym import register_envs

        if "MinAtar/Breakout-v1" not in gymnasium.registry:
            register_envs()
    registry = gymnasium.registry
    if env_id in registry:
        return registry[env_id]
    stem = re.sub(r"-v\d+$", "", env_id).lower()
    versions = [spec for spec in registry.values() if spec.name.lower() == stem]
    newest = max(versions, key=lambda spec: (not spec.namespace, spec.version or 0), default=None)
    near = [newest.id] if newest else difflib.get_close_matches(env_id[:100], registry, n=1)
    raise InputError(
        f"Gymnasium has no environment `{env_id}`. "
        + (f"Did you mean `{near[0]}`?" if near else 'Name your own as "my_env.py:MyEnv".')
    )


def _check_kwargs(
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
