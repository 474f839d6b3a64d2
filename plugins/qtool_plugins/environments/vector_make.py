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
from qtool_plugins.environments.gymnasium import spaces_of
from qtool_plugins.environments.gymnasium_masks import MaskReader
from qtool_plugins.environments.vector import ENVPOOL, VectorOptions

_NO_LIMIT = 2**31 - 1
_MODES = {mode.name.lower(): mode for mode in AutoresetMode}


class VectorMaker:
    """Makes the environment. EnvPool takes a seed only when it is made, so it is made for each."""

    def __init__(self, options: VectorOptions, count: int, render_mode: str | None) -> None:
        self._options, self._count, self._render_mode = options, count, render_mode
        self.mask_setting, self.draws_by_itself = options.action_mask, False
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
        self._seed = inspect.signature(self._factory).parameters.get("seed")

    def _registered_factory(self, spec: EnvSpec) -> Callable[..., Any]:
        """Prefer the native form. Without one, or to watch it, loop over single environments."""
        native: Any = plain.vector_form(spec)
        native = load_env_creator(native) if isinstance(native, str) else native
        modes = getattr(native, "metadata", {}).get("render_modes")
        cannot_draw = modes and self._render_mode and self._render_mode not in modes
        if not native or (cannot_draw and spec.entry_point):
            self.mask_setting = bool(self.mask_setting)  # it is put in `info`
            self.draws_by_itself = True
            return self._one_by_one
        if self._limit is None and plain.takes(native, "max_episode_steps"):
            self._limit = self._options.kwargs.get("max_episode_steps", spec.max_episode_steps)
        is_atari = getattr(native, "__module__", "").startswith("ale_py.")
        # Its scores must be the game's. env.reward_clip clips for learning alone.
        return partial(native, **spec.kwargs | ({"reward_clipping": False} if is_atari else {}))

    def _one_by_one(self, num_envs: int, **_: Any) -> Any:
        options = self._options.model_copy(update={"wrappers": []})

        def single(render_mode: str | None) -> Any:
            env = plain.make(options, render_mode)
            spaces = spaces_of(env.observation_space, env.action_space, options)
            masks = MaskReader(env, spaces, options.action_mask)
            return plain.MaskInInfo(env, masks, spaces.actions.count)

        makers = [
            partial(single, None if index else self._render_mode) for index in range(num_envs)
        ]
        return SyncVectorEnv(
            makers, copy=False, autoreset_mode=_MODES[options.autoreset or "next_step"]
        )

    def make(self, seed: int | None = None) -> Any:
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
        if seed is not None or (self._seed and self._seed.default is self._seed.empty):
            kwargs.setdefault("seed", seed or 0)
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
            if _is_envpool(env) and ("seed" in options.kwargs or not self._seed):
                raise InputError(
                    "EnvPool is seeded only when it is made, and qtool gives that seed. A function "
                    "needs an argument `seed` to pass on, and env.kwargs must not have one."
                )
            for wrapper in options.wrappers:
                env = plain.wrap(env, wrapper, VectorEnv)
        return env

    def reset(self, env: Any, seeds: list[int]) -> tuple[Any, Any, Any]:
        """Begin from the seeds. Return the environment to go on with, and what its reset gave."""
        given: Any = (
            seeds if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv) else seeds[0]
        )
        if _is_envpool(env):
            env.close()
            env = self.make(seeds[0])
        result = env.reset() if _is_envpool(env) else env.reset(seed=given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise RunError("The vector environment's `reset` must return (observations, info).")
        return env, *result

    def autoreset_of(self, env: Any) -> str:
        base, declared = env.unwrapped, env.metadata.get("autoreset_mode")
        if is_inherited := declared == base.metadata.get("autoreset_mode"):
            # Gymnasium's own loops write their mode into a dict that all their instances share.
            declared = getattr(base, "autoreset_mode", declared)
        names = (name for name, mode in _MODES.items() if declared in (name, mode, mode.value))
        found = next(names, None)
        if not (chosen := self._options.autoreset or found):
            raise InputError(
                'Its `metadata` has no "autoreset_mode", and a wrong guess would give false '
                'transitions. Set env.autoreset: "same_step" if `step` resets an environment as '
                'soon as it ends, "next_step" if the following `step` does, or else "disabled".'
            )
        is_a_loop = isinstance(base, SyncVectorEnv | AsyncVectorEnv) and is_inherited
        is_trusted = (is_a_loop or self._spec or _is_envpool(env)) and not self._options.wrappers
        if found and chosen != found and is_trusted:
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
