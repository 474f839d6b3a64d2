"""The `gymnasium` environment kind. Gymnasium itself is imported only when one is made."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from pydantic import Field, field_validator, model_validator

from qtool.plugin import (
    Actions,
    Array,
    Count,
    Environment,
    EnvironmentSetup,
    InputError,
    Observations,
    Options,
    Reference,
    RunError,
    Spaces,
    State,
    Steps,
    View,
    warn,
)
from qtool_plugins.environments.gymnasium_masks import MaskReader
from qtool_plugins.environments.gymnasium_resumable import (
    ResumableEnv,
    checked_copy,
    decode,
    encode,
)

_MAX_BINS, _FEW_COMBINATIONS = 1024, 64


class WrapperOptions(Options):
    id: Reference
    """The wrapper's class or function, such as "gymnasium.wrappers:FlattenObservation" or
    "my_file.py:Name"."""
    kwargs: dict[str, Any] = Field(default={})
    """Keyword arguments for the wrapper, which gets the environment as its first argument."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_id(cls, value: Any) -> Any:
        if not isinstance(value, str | dict):
            raise ValueError('must be a table such as { id = "my_file.py:Name", kwargs = {} }')
        return {"id": value} if isinstance(value, str) else value

    @field_validator("id")
    @classmethod
    def _require_a_module(cls, reference: str) -> str:
        if ":" not in reference:
            place, _, name = reference.rpartition(".")
            raise ValueError(f'must be written "{place or "gymnasium.wrappers"}:{name}"')
        return reference


class GymnasiumOptions(Options):
    id: Reference
    """The environment: a registered id such as "CartPole-v1" or "module:Env-v0", or a class or
    function such as "my_env.py:MyEnv" or "package.module:factory"."""
    max_episode_steps: Count | None = None
    """Truncate an episode after this many steps. By default the environment's own time limit
    applies; false removes it."""
    kwargs: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment's constructor."""
    wrappers: list[WrapperOptions] = Field(default=[], max_length=64)
    """Gymnasium wrappers, applied in order outside the time limit, such as
    [{ id = "gymnasium.wrappers:TimeAwareObservation", kwargs = {} }]."""
    action_mask: bool | str = True
    """The name of the method, or of the key in the observation or in `info`, that gives the legal
    actions. true: find it by the usual names. false: use no mask."""
    bins: int | list[int] | None = None
    """The number of values that each dimension of a Box action can take, or a list with a number
    for each. Left out: 5, or all the values of an integer dimension that has at most 32."""
    action_range: list[float] | list[list[float]] | None = None
    """Keep the bins of a Box action within [low, high], or give such a pair for each dimension.
    An unbounded Box needs it."""
    factored: bool | None = None
    """Learn a head for each dimension of the actions, instead of one for all their combinations.
    Left out: if there are more than 4,096, or with a Box more than 64."""

    @field_validator("bins", mode="plain")
    @classmethod
    def _check_bins(cls, bins: Any) -> Any:
        counts = bins if isinstance(bins, list) else [bins]
        if bins is None or bins is False:
            return None
        if counts and all(type(count) is int and 2 <= count <= _MAX_BINS for count in counts):
            return bins
        raise ValueError(f"must be a whole number from 2 to {_MAX_BINS:,}, or a list of them")

    @field_validator("action_range", mode="plain")
    @classmethod
    def _check_action_range(cls, ranges: Any) -> Any:
        def is_a_range(pair: Any) -> bool:
            is_a_pair = isinstance(pair, list | tuple) and len(pair) == 2
            are_numbers = is_a_pair and all(type(bound) in (int, float) for bound in pair)
            return are_numbers and -1e30 <= pair[0] <= pair[1] <= 1e30

        is_a_list = isinstance(ranges, list) and ranges and all(map(is_a_range, ranges))
        if ranges is None or ranges is False or is_a_range(ranges) or is_a_list:
            return ranges or None
        raise ValueError("must be two finite numbers [low, high], or a list of such pairs")


class Gymnasium(Environment):
    """Any Gymnasium environment."""

    Options = GymnasiumOptions
    examples = ({"id": "CartPole-v1"}, {"id": "Taxi-v4", "max_episode_steps": 20})
    supported_features = ("factored_actions", "set_attributes")

    @classmethod
    def preprocessing(cls, options: GymnasiumOptions) -> list[str]:
        return [f"the wrapper {wrapper.id.rpartition(':')[2]}" for wrapper in options.wrappers]

    @classmethod
    def risks(cls, options: GymnasiumOptions) -> list[str]:
        named = [options.id, *(w.id for w in options.wrappers if not _is_harmless(w.id))]
        return [f"import and run {reference}" for reference in named if ":" in reference]

    @classmethod
    def may_share_state(cls, options: GymnasiumOptions) -> bool:
        from qtool_plugins.environments.gymnasium_ids import is_built_in

        return not (is_built_in(options.id) and all(_is_harmless(w.id) for w in options.wrappers))

    def __init__(self, options: GymnasiumOptions, setup: EnvironmentSetup) -> None:
        from qtool_plugins.environments import gymnasium_make as making

        super().__init__(options, setup)
        if not options.id:
            raise InputError(
                "It is empty, as for an agent that learned from a dataset alone. Name an "
                "environment, as in --set env.id=CartPole-v1."
            )
        with ExitStack() as on_failure:  # an instance that stayed open could block the next attempt
            env = on_failure.enter_context(closing(making.make(options, setup.render_mode)))
            self.spaces = spaces_of(env.observation_space, env.action_space, options)
            others = (making.make(options, None) for _ in range(setup.count - 1))
            envs = [env, *(on_failure.enter_context(closing(other)) for other in others)]
            on_failure.pop_all()
        self.max_episode_steps, self.grid_shape = making.time_limit(env), making.grid_shape(env)
        self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
        self.solved_return = making.solved_return(env)
        if making.vector_form(env.unwrapped.spec) and not options.wrappers:
            self.faster_kind = "vector"
        self._envs = [
            ResumableEnv(env, self.spaces, MaskReader(env, self.spaces, options.action_mask))
            for env in envs
        ]
        self._attributes: dict[str, Any] = {}
        """The latest values given to `set_attributes`."""
        self._masked: bool | None = None
        self._next_view: View | None = None
        """The view after the last step, kept for `observe` unless an environment needs a reset."""

    def reset(self, seeds: Sequence[int]) -> None:
        self._next_view = None
        for env, seed in zip(self._envs, seeds, strict=True):
            env.end_episode(next_seed=seed)

    def observe(self, copies: Array) -> View:
        if self._next_view is not None and self._next_view.copies is copies:
            self._view = self._next_view
            return self._view
        self._next_view = None
        self._observed = [self._envs[index] for index in copies.tolist()]
        for env in self._observed:
            if env.is_over:
                env.begin_episode(self._attributes)
        first = np.array([not env.actions for env in self._observed])
        self._all_false = np.zeros(len(copies), bool)
        self._view = View(copies=copies, observations=self._observations(), first=first)
        return self._view

    def step(self, actions: Array) -> Steps:
        observed, view = self._observed, self._view
        if len(actions) != len(observed):
            raise ValueError(f"{len(actions)} actions were chosen for {len(observed)} environments")
        rewards, terminal, over, infos = [], [], [], []
        for index, action in enumerate(actions.tolist()):
            reward, is_terminal, is_over, info = observed[index].step(action)
            rewards.append(reward)
            infos.append(info)
            if is_over:
                over.append(index)
                terminal += [index] * is_terminal
        # Equal fields share one array, which is safe because records are read-only.
        true_rewards, following = np.array(rewards), self._observations()
        episode_over = terminated = self._all_false
        if over:
            episode_over, terminated, self._next_view = terminated.copy(), terminated.copy(), None
            episode_over.put(over, True)
            terminated.put(terminal, True)
        else:
            self._next_view = View(copies=view.copies, observations=following, first=episode_over)
        return Steps(
            copies=view.copies,
            first=view.first,
            observations=view.observations,
            actions=actions,
            rewards=true_rewards,
            learning_rewards=true_rewards,
            next_observations=following,
            terminal=terminated,
            episode_over=episode_over,
            infos=infos,
        )

    def _observations(self) -> Observations:
        leaves, masks = [], []
        for env in self._observed:
            leaves.append(env.leaves)
            if env.mask is not None:
                masks.append(env.mask)
        if self._masked is None:
            self._masked = bool(masks)
        if len(masks) != self._masked * len(leaves):
            raise RunError(
                "The environment gives an `action_mask` at some times and not at others. "
                "Put one in the `info` of `reset` and of every step that is not terminal."
            )
        frames = self.spaces.stack(leaves)
        return Observations(frames=frames, masks=np.array(masks) if masks else None)

    def suggested_options(self) -> dict[str, Any]:
        from qtool_plugins.environments.gymnasium_make import refuse_a_vector_environment

        refuse_a_vector_environment(self._envs[0].env)
        masks = self._envs[0].masks
        if masks.unused:
            return {"action_mask": masks.unused}
        return factored_if_it_pays(self.options, self.spaces.actions, masks.is_over_combinations)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Make every later episode begin with these values, and any episode without a step yet."""
        for name in attributes:
            self._envs[0].setter.check(name)
        values = {name: checked_copy(name, value) for name, value in attributes.items()}
        self._attributes = self._attributes | values  # a new dict: open episodes keep the old one
        for env in self._envs:
            env.restart_if_unplayed(self._attributes)

    def render(self) -> Array | None:
        try:
            return self._envs[0].env.render()
        except NotImplementedError:
            return None

    def as_gymnasium(self) -> Any:
        from qtool_plugins.environments.gymnasium_make import MaskInInfo

        return MaskInInfo(self._envs[0].env, self._envs[0].masks, self.spaces.actions.count)

    def get_state(self) -> State:
        state = {"copies": [env.get_state() for env in self._envs]}
        return state | ({"attributes": encode(self._attributes)} if self._attributes else {})

    def set_state(self, state: State) -> None:
        self._next_view = None
        self._attributes = decode(state.get("attributes", {}))
        failures = 0
        for index, (env, saved) in enumerate(zip(self._envs, state["copies"], strict=True)):
            seed = zlib.crc32(repr((index, saved)).encode()) >> 1
            failures += not env.restore(saved, fallback_seed=seed)
        if failures:
            warn(
                f"{failures} of the parallel environments did not come back to their saved "
                "state when their actions were replayed, so they begin a new episode. To "
                "resume exactly, draw all random numbers from `self.np_random`, and keep nothing "
                "from one episode to the next."
            )

    def close(self) -> None:
        for env in self._envs:
            env.env.close()


def spaces_of(observations: Any, actions: Any, options: GymnasiumOptions) -> Spaces:
    return Spaces.from_gymnasium(
        observations,
        actions,
        bins=options.bins,
        action_range=options.action_range,
        factored=options.factored,
    )


def factored_if_it_pays(
    options: GymnasiumOptions, actions: Actions, has_a_mask_over_combinations: bool
) -> dict[str, Any]:
    is_open = options.factored is None and not actions.is_factored
    has_many = len(actions.sizes) > 1 and actions.count > _FEW_COMBINATIONS
    return {"factored": True} if is_open and has_many and not has_a_mask_over_combinations else {}


def _is_harmless(wrapper: str) -> bool:
    """Whether the wrapper is one of Gymnasium's own, other than those that record to files."""
    from gymnasium import wrappers

    place, _, name = wrapper.rpartition(":")
    own = {"gymnasium.wrappers": wrappers, "gymnasium.wrappers.vector": wrappers.vector}.get(place)
    return own is not None and name in own.__all__ and "Record" not in name
