"""From an id to a Gymnasium environment, or to a message that says why not."""

import difflib
import inspect
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from qtool.plugin import InputError, import_reference, suggest

_PACKAGES = {"Box2D": '"gymnasium[box2d]"', "mujoco": '"gymnasium[mujoco]"', "pygame": "pygame-ce"}


def make(env_id: str, kwargs: dict[str, Any], max_episode_steps: int | None) -> Any:
    """A new environment. A limit of None keeps its own, and -1 removes it."""
    place, _, name = env_id.rpartition(":")
    try:
        if place and name.isidentifier():
            return _call(import_reference(env_id), kwargs, max_episode_steps)
        if place:
            import_reference(f"{place}:__name__")  # importing it registers its environments
        spec = _spec(name)
        creator = spec.entry_point
        _check_kwargs(load_env_creator(creator) if isinstance(creator, str) else creator, kwargs)
        return gymnasium.make(
            spec, max_episode_steps=max_episode_steps, disable_env_checker=True, **deepcopy(kwargs)
        )
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        package = next((pip for word, pip in _PACKAGES.items() if word in str(error)), None)
        if package:
            raise InputError(f"`{env_id}` needs a package. Run: pip install {package}") from error
        raise InputError(f"`{env_id}` needs a package that is missing: {error}") from error
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        if place or not kwargs:
            raise  # the user's own code, where the file and the line say more
        raise InputError(f"`{env_id}` refuses env.kwargs = {kwargs}: {error!r}") from error


def time_limit(env: Any) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None


def _call(factory: Callable[..., Any], kwargs: dict[str, Any], limit: int | None) -> Any:
    _check_kwargs(factory, kwargs)
    env = factory(**deepcopy(kwargs)) if callable(factory) else factory
    if not (callable(factory) and isinstance(env, gymnasium.Env)):
        raise InputError(
            "It must name a subclass of `gymnasium.Env`, or a function that returns an "
            f"instance of one, but gives {type(env).__name__}."
        )
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gymnasium.Space):
            raise InputError(f"The environment has no `{space}`. Set one in its constructor.")
    if limit is None:
        return env
    if isinstance(env, gymnasium.wrappers.TimeLimit):  # as when a function calls gymnasium.make
        env = env.env
    return env if limit == -1 else gymnasium.wrappers.TimeLimit(env, limit)


def _spec(env_id: str) -> EnvSpec:
    if env_id.startswith("ALE/"):
        try:
            import ale_py  # noqa: F401  (registers the games)
        except ImportError as error:
            raise InputError(f"`{env_id}` needs a package. Run: pip install ale-py") from error
    registry = gymnasium.registry
    if env_id in registry:
        return registry[env_id]
    stem = re.sub(r"-v\d+$", "", env_id).lower()
    versions = [spec for spec in registry.values() if spec.name.lower() == stem]
    newest = max(versions, key=lambda spec: (not spec.namespace, spec.version or 0), default=None)
    near = [newest.id] if newest else difflib.get_close_matches(env_id[:100], registry, n=1)
    raise InputError(
        f"Gymnasium has no environment `{env_id}`. "
        + (f"Did you mean `{near[0]}`?" if near else 'Your own is named as "my_env.py:MyEnv".')
    )


def _check_kwargs(creator: Any, kwargs: dict[str, Any]) -> None:
    parameters = inspect.signature(creator).parameters if callable(creator) else {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for key in kwargs:
        if key not in parameters:
            advice = suggest(key, parameters) if parameters else "It takes none."
            raise InputError(f"The environment has no argument `{key}` (env.kwargs). {advice}")
