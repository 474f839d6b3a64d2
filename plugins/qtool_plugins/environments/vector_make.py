"""Makes and seeds a Gymnasium vector environment from a recipe's options."""

import inspect
import warnings
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from qtool.plugin import (
    InputError,
    OtherKind,
    RunError,
    import_reference,
    require_packages,
    suggest,
)
from qtool_plugins.environments import gymnasium_make as plain
from qtool_plugins.environments.vector import ENVPOOL, VectorOptions

_NO_LIMIT = 2**31 - 1
_MODES = {mode.name.lower(): mode for mode in AutoresetMode}


class VectorMaker:
    """Makes the environment. One that takes its seed only when it is made is made for each seed."""

    def __init__(self, options: VectorOptions, count: int, render_mode: str | None) -> None:
        self._options, self._count, self._render_mode = options, count, render_mode
        self._limit, self._spec = options.max_episode_steps, None
        if self._limit is None and "max_episode_steps" in options.model_fields_set:
            self._limit = _NO_LIMIT
        if "num_envs" in options.kwargs:
            raise InputError("`num_envs` comes from env.count. Set that, and not env.kwargs.")
        plain.prepare_to_draw(render_mode)
        place, _, name = options.id.rpartition(":")
        with plain.naming_missing_packages(options.id):
            if options.id.startswith(ENVPOOL):
                self._factory = _envpool_factory(options.id.removeprefix(ENVPOOL))
            elif place and name.isidentifier():
                self._factory = import_reference(options.id)
            else:
                self._spec = plain.spec_of(options.id)
                self._factory = self._registered_factory(self._spec)
        if not callable(self._factory):
            raise InputError(_WHAT_IT_MUST_BE)
        self._is_seeded_when_made = "seed" in inspect.signature(self._factory).parameters

    def _registered_factory(self, spec: EnvSpec) -> Callable[..., Any]:
        """Prefer the native form. Without one, or to watch it, loop over single environments."""
        native: Any = spec.vector_entry_point
        native = load_env_creator(native) if isinstance(native, str) else native
        modes = getattr(native, "metadata", {}).get("render_modes")
        cannot_draw = modes and self._render_mode and self._render_mode not in modes
        if native and not (cannot_draw and spec.entry_point):
            if self._limit is None and plain.takes(native, "max_episode_steps"):
                self._limit = self._options.kwargs.get("max_episode_steps", spec.max_episode_steps)
            return partial(native, **spec.kwargs)

        def one_by_one(num_envs: int, **kwargs: Any) -> Any:
            single = self._options.model_copy(update={"wrappers": []})
            modes = [self._render_mode, *[None] * (num_envs - 1)]
            mode = _MODES[self._options.autoreset or "next_step"]
            env = SyncVectorEnv(
                [partial(plain.make, single, own) for own in modes], False, "same", mode
            )
            self._limit = plain.time_limit(env.envs[0])
            return env

        return one_by_one

    def make(self, seed: int) -> Any:
        options, factory = self._options, self._factory
        kwargs = deepcopy(options.kwargs) | {"num_envs": self._count}
        if not plain.takes(factory, "num_envs"):
            if isinstance(factory, type) and not issubclass(factory, VectorEnv):
                raise OtherKind(
                    'It is a single environment. Set env.kind = "gymnasium".', "gymnasium"
                )
            raise InputError(_WHAT_IT_MUST_BE)
        if self._limit and not plain.takes(factory, "max_episode_steps"):
            if self._limit != _NO_LIMIT:
                raise InputError(
                    "It has no argument `max_episode_steps`, and only a vector environment itself "
                    "can truncate one episode. Add that argument, or remove env.max_episode_steps."
                )
        elif self._limit:
            kwargs["max_episode_steps"] = self._limit
        if self._render_mode and plain.takes(factory, "render_mode"):
            kwargs["render_mode"] = self._render_mode
        if self._is_seeded_when_made:
            kwargs["seed"] = seed
        plain.check_kwargs(factory, kwargs, "env.kwargs")
        with plain.naming_missing_packages(options.id):
            env = factory(**kwargs)
            if not all(hasattr(env, name) for name in _ATTRIBUTES):
                raise InputError(f"{_WHAT_IT_MUST_BE} That has {', '.join(_ATTRIBUTES)}.")
            if env.num_envs != self._count:
                env.close()
                raise InputError(
                    f"Asked for {self._count:,} environments, it made {env.num_envs:,}. Let it use "
                    "`num_envs`, since an evaluation needs another number than training."
                )
            if _is_envpool(env) and not self._is_seeded_when_made:
                raise InputError(
                    "EnvPool is seeded only when it is made. Give the function an argument `seed`, "
                    "and pass that on."
                )
            for wrapper in options.wrappers:
                env = plain.wrap(env, wrapper, VectorEnv)
        return env

    def reset(self, env: Any, seeds: list[int]) -> tuple[Any, Any, Any]:
        """Begin from the seeds. Return the environment to go on with, and what its reset gave."""
        given: Any = (
            seeds if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else seeds[0]
        )
        if self._is_seeded_when_made:
            env.close()
            env = self.make(seeds[0])
        result = env.reset() if _is_envpool(env) else env.reset(seed=given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise RunError("The vector environment's `reset` must return (observations, info).")
        return env, *result

    def autoreset_of(self, env: Any) -> str:
        # Gymnasium's own loops write their mode into a dict that all their instances share.
        declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        found = next(
            (name for name, mode in _MODES.items() if declared in (mode, mode.value)), None
        )
        if not (chosen := self._options.autoreset or found):
            raise InputError(
                'Its `metadata` has no "autoreset_mode", and a wrong guess would give false '
                'transitions. Set env.autoreset: "same_step" if `step` resets an environment as '
                'soon as it ends, "next_step" if the following `step` does, or else "disabled".'
            )
        if chosen != found and isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            raise InputError(f'Its autoreset mode is "{found}". Remove env.autoreset.')
        return chosen

    def limit_and_goal(self, env: Any) -> tuple[int | None, float | None]:
        """Return the time limit, and the registry's threshold unless something may void it."""
        base, options = env.unwrapped, self._options
        limit = self._limit or getattr(base, "max_episode_steps", None)
        if _is_envpool(env):
            limit = base.config["max_episode_steps"]
        elif isinstance(base, SyncVectorEnv):
            limit = plain.time_limit(base.envs[0])
        limit = limit if isinstance(limit, int) and 0 < limit < _NO_LIMIT else None
        is_unchanged = not (options.kwargs or options.wrappers)
        if self._spec and is_unchanged and limit == self._spec.max_episode_steps:
            return limit, self._spec.reward_threshold
        return limit, None


_ATTRIBUTES = ("num_envs", "single_observation_space", "single_action_space", "unwrapped")
_WHAT_IT_MUST_BE = (
    "It must name a class or a function that takes `num_envs`, and makes a "
    "`gymnasium.vector.VectorEnv` of so many environments."
)


def _is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env.unwrapped).__mro__)


def _envpool_factory(task: str) -> Callable[..., Any]:
    require_packages(f"`{ENVPOOL}{task}`", {"envpool": "envpool"})
    import envpool

    if task not in (tasks := envpool.list_all_envs()):
        raise InputError(f"EnvPool has no environment `{task}`. {suggest(task, tasks)}")

    def make(num_envs: int, seed: int, **kwargs: Any) -> Any:
        try:
            # EnvPool adds each environment's index to the seed, which must then fit in 31 bits.
            env = envpool.make_gymnasium(task, num_envs=num_envs, seed=seed >> 1, **kwargs)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"`{task}` refuses env.kwargs = {kwargs}: {error}") from error
        with warnings.catch_warnings(action="ignore"):  # of its bounds' being rounded to float32
            _ = env.single_observation_space, env.single_action_space
        return env

    return make
