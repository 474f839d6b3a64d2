"""The `vector` environment kind: a Gymnasium `VectorEnv`, stepped and read as whole arrays."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Literal

import numpy as np
from pydantic import Field
from xxhash import xxh3_64_intdigest

from qtool.plugin import (
    Array,
    Count,
    Environment,
    EnvironmentSetup,
    InputError,
    Observations,
    Reference,
    RunError,
    State,
    Steps,
    VectorInfos,
    View,
    warn,
)
from qtool_plugins.environments.gymnasium import (
    Gymnasium,
    GymnasiumOptions,
    WrapperOptions,
    factored_if_it_pays,
    spaces_of,
)
from qtool_plugins.environments.vector_arrays import (
    BatchReader,
    copy_of_arrays,
    decode_actions,
    merged,
)

ENVPOOL = "envpool:"
MOST_REPLAYED_BYTES, MOST_REPLAYED_SECONDS = 2**26, 60.0


class VectorOptions(GymnasiumOptions):
    id: Reference
    """The environment: a registered id such as "CartPole-v1", one of EnvPool's such as
    "envpool:CartPole-v1", or a class or function that takes `num_envs`, as "my_env.py:MyEnv"."""
    max_episode_steps: Count | None = None
    """The time limit, which the environment gets as its argument of that name. By default its own
    limit applies; false removes it."""
    wrappers: list[WrapperOptions] = Field(default=[], max_length=64)
    """Gymnasium's vector wrappers, applied in order, such as
    [{ id = "gymnasium.wrappers.vector:FlattenObservation", kwargs = {} }]."""
    autoreset: Literal["next_step", "same_step", "disabled"] | None = None
    """When it begins a new episode: in the step after the last one, in that last step itself, or
    only in `reset`. Left out: as its `metadata["autoreset_mode"]` says."""


class Vector(Environment):
    """A Gymnasium vector environment, which steps all the parallel environments in one call.

    An environment that spends a step on its reset is left out of that step's view. Its state
    cannot be read, so it is saved as its seeds and all the actions since.
    """

    Options = VectorOptions
    examples = (
        {"id": "CartPole-v1"},
        {"id": "Taxi-v4", "max_episode_steps": 20, "autoreset": "same_step"},
        {"id": "Taxi-v4", "max_episode_steps": 20, "autoreset": "disabled"},
    )
    supported_features = ("factored_actions",)

    @classmethod
    def preprocessing(cls, options: VectorOptions) -> list[str]:
        has_its_own = options.id.startswith((ENVPOOL, "ALE/"))  # as for Atari's frames
        own = ["any preprocessing inside the vector environment"] if has_its_own else []
        return own + Gymnasium.preprocessing(options)

    @classmethod
    def risks(cls, options: VectorOptions) -> list[str]:
        return Gymnasium.risks(options)

    @classmethod
    def may_share_state(cls, options: VectorOptions) -> bool:
        return not options.id.startswith(ENVPOOL) and Gymnasium.may_share_state(options)

    def __init__(self, options: VectorOptions, setup: EnvironmentSetup) -> None:
        from qtool_plugins.environments.vector_make import VectorMaker

        super().__init__(options, setup)
        self._maker = maker = VectorMaker(options, setup.count, setup.render_mode)
        self._env = env = maker.make()
        try:
            self.spaces = spaces_of(env.single_observation_space, env.single_action_space, options)
            self._autoreset = maker.autoreset_of(env)
        except InputError:
            self.close()
            raise
        self.max_episode_steps, self.solved_return = maker.limit_and_goal(env)
        self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
        self._reader = BatchReader(self.spaces, maker.mask_setting)
        self._all, self._none = np.arange(setup.count), np.zeros(setup.count, bool)
        self._log_dtype = np.min_scalar_type(self.spaces.actions.count - 1)
        self._has_warned = False
        self.reset([0] * setup.count)

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds, self._has_begun = list(seeds), False
        self._log: bytearray | None = bytearray()
        """The actions of every step since the seeds, unless they are too many to replay."""
        self._steps, self._seconds = 0, 0.0

    def _begin(self) -> None:
        self._env, observations, info = self._maker.reset(self._env, self._seeds)
        self._current = self._read(observations, info, "reset")
        self._first, self._resetting, self._has_begun = ~self._none, self._none, True

    def observe(self, copies: Array) -> View:
        if not self._has_begun:
            self._begin()
        ready = copies
        if self._resetting is not self._none:
            ready = copies[~self._resetting.take(copies)]
            if not len(ready):
                self._advance(self._idle_actions(), ready)
                ready = copies
        observations, first = _rows(self._current, ready), self._first.take(ready)
        self._view = View(copies=ready, observations=observations, first=first)
        return self._view

    def step(self, actions: Array) -> Steps:
        view, pressed = self._view, self._idle_actions()
        pressed[view.copies] = actions
        following, rewards, terminal, is_over, info = self._advance(pressed, view.copies)
        if self.setup.render_mode == "human" and not self._maker.draws_by_itself:
            self.render()
        own_rewards = rewards.take(view.copies)
        return Steps(
            copies=view.copies,
            first=view.first,
            observations=view.observations,
            actions=actions,
            rewards=own_rewards,
            learning_rewards=own_rewards,
            next_observations=_rows(following, view.copies),
            terminal=terminal.take(view.copies),
            episode_over=is_over.take(view.copies),
            infos=VectorInfos(info, view.copies, self.setup.count),
        )

    def _idle_actions(self) -> Array:
        """Return a legal action for each environment, as those outside the view step too."""
        actions, masks = self.spaces.actions, self._current.masks
        if masks is None:
            return np.zeros((self.setup.count, *actions.choice_shape), np.int64)
        return actions.greedy(np.zeros(masks.shape), masks)

    def _advance(self, actions: Array, playing: Array) -> tuple[Any, ...]:
        """Step all environments. Return their next or final observations, and the other results."""
        began = perf_counter()
        result = self._env.step(decode_actions(self.spaces.actions, actions))
        observations, rewards, terminal, is_over, info = self._unpack(result)
        ended = is_over if 1 in is_over.tobytes() else self._none
        if self._resetting is not self._none:
            self._check_the_resets(rewards, is_over)
        if self._autoreset == "same_step":
            current = following = self._read(observations, info, "step")
            if ended is not self._none:
                following = self._final(current, info, terminal, is_over & ~terminal)
        else:
            if self._steps == 0 or ended is not self._none:
                self._check_for_final_observations(info)
            current = following = self._read(observations, info, "step", terminal)
            if self._autoreset == "disabled" and ended is not self._none:
                info = copy_of_arrays(info)  # the reset may overwrite them
                current = self._reset_only(ended, following)
        # An environment that took an idle action has lost its episode so far.
        self._first = ~self._none
        self._first[playing] = False
        self._first |= ended
        self._resetting = ended if self._autoreset == "next_step" else self._none
        self._current = current
        self._record(actions, perf_counter() - began)
        return following, rewards, terminal, is_over, info

    def _unpack(self, result: Any) -> tuple[Any, Array, Array, Array, Mapping[str, Any]]:
        count = self.setup.count
        try:
            observations, rewards, terminated, truncated, info = result
            terminal = np.asarray(terminated).astype(bool).reshape(count)
            is_over = terminal | np.asarray(truncated, bool).reshape(count)
            rewards = np.asarray(rewards).astype(float).reshape(count)
            return observations, rewards, terminal, is_over, {**(info or {})}
        except (TypeError, ValueError) as error:
            given = result[1:] if isinstance(result, tuple) else result
            raise RunError(
                "The vector environment's `step` must return (observations, rewards, terminated, "
                f"truncated, info), with {count:,} values in each of the three arrays and one dict "
                f"as `info`, but gave {repr(given)[:200]}."
            ) from error

    def _read(
        self, observations: Any, info: Any, method: str, terminal: Array | None = None
    ) -> Observations:
        earlier = None if terminal is None else (terminal, self._current)
        try:
            return self._reader.read(self._env, observations, info or {}, earlier)
        except RunError as error:
            raise RunError(f"In `{method}`: {error}") from error

    def _final(
        self, current: Observations, info: Any, terminal: Array, truncated: Array
    ) -> Observations:
        """Put the final observations in place of the next episodes' first ones."""
        final = info.get("final_obs", info.get("final_observation"))
        if final is not None:
            return self._reader.read_final(final, info, current, terminal, truncated)
        if truncated.any():
            raise RunError(
                "An episode was truncated, so the value of its final observation is needed, but "
                'the environment has already reset it. Put that observation in info["final_obs"].'
            )
        return current  # nothing is learned from a terminal observation

    def _reset_only(self, ended: Array, following: Observations) -> Observations:
        observations, info = self._env.reset(options={"reset_mask": ended.copy()})
        fresh = self._read(observations, info, "reset")
        pairs = zip(fresh.frames.values(), following.frames.values(), strict=True)
        if any((new[~ended] != old[~ended]).any() for new, old in pairs):
            raise RunError(
                'A `reset` with options["reset_mask"] changed the observations of environments '
                "outside the mask. Let it reset only those in the mask, and return the others' "
                "observations as they were."
            )
        return merged(following, ended, fresh)

    def _check_the_resets(self, rewards: Array, is_over: Array) -> None:
        """In a step that resets it, an environment earns nothing and does not end."""
        (resetting,) = self._resetting.nonzero()
        claim = 'The environment\'s autoreset mode is "next_step", but the step after an episode'
        fix = 'If it resets in the step that ends one, set env.autoreset = "same_step".'
        if np.count_nonzero(is_over.take(resetting)):
            raise RunError(
                f'{claim} ended one again. {fix} If it never resets by itself, set "disabled".'
            )
        if np.count_nonzero(rewards.take(resetting)) and self._env is self._env.unwrapped:
            if not self._has_warned:
                warn(f"{claim} gave a reward, which is left out. {fix}")
            self._has_warned = True

    def _check_for_final_observations(self, info: Mapping[str, Any]) -> None:
        if "final_obs" in info or "final_observation" in info:
            raise RunError(
                f'The environment\'s autoreset mode is "{self._autoreset}", but its `info` has a '
                'final observation. Set env.autoreset = "same_step".'
            )

    def _record(self, actions: Array, seconds: float) -> None:
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
        if self._log is not None:
            self._log += actions.astype(self._log_dtype).tobytes()
            if len(self._log) > MOST_REPLAYED_BYTES or self._seconds > MOST_REPLAYED_SECONDS:
                self._log = None

    def suggested_options(self) -> dict[str, Any]:
        return factored_if_it_pays(self.options, self.spaces.actions, self._reader.is_over_all)

    def render(self) -> Array | None:
        try:
            images = self._env.render()
        except NotImplementedError:
            return None
        is_one_image = getattr(images, "ndim", 0) == 3
        image = images if images is None or is_one_image else images[0]
        return None if image is None else np.asarray(image)

    def get_state(self) -> State:
        state: State = {"seeds": np.array(self._seeds), "steps": self._steps}
        if self._steps and self._log is not None:
            state["actions"] = np.frombuffer(bytes(self._log), self._log_dtype)
            state |= {"first": self._first, "checksum": self._checksum()}
        return state

    def _checksum(self) -> int:
        return xxh3_64_intdigest(b"".join(a.tobytes() for a in self._current.frames.values()))

    def set_state(self, state: State) -> None:
        self.reset(state["seeds"].tolist())
        if not state["steps"]:
            return
        reason = "Its steps so far are too many to replay, so"
        if "actions" in state:
            self._begin()
            shape = (-1, self.setup.count, *self.spaces.actions.choice_shape)
            for actions in state["actions"].reshape(shape):
                if not self._allows(actions := actions.astype(np.int64)):
                    break
                self._advance(actions, self._all)
            if (self._steps, self._checksum()) == (state["steps"], state["checksum"]):
                self._first = np.array(state["first"])
                return
            reason = "It did not come back to its saved state when its actions were replayed, so"
        warn(f"{reason} the vector environment begins new episodes. All else resumes as it was.")
        rng = np.random.default_rng([state["steps"], *self._seeds])
        self.reset(rng.integers(2**31, size=self.setup.count).tolist())

    def _allows(self, actions: Array) -> bool:
        """Whether the actions are legal, which they need not be once a replay has gone astray."""
        if (masks := self._current.masks) is None:
            return True
        is_legal = np.take_along_axis(masks, self.spaces.actions.columns(actions), 1).all(axis=1)
        return bool((is_legal | self._resetting).all())

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _rows(observations: Observations, rows: Array) -> Observations:
    frames = {name: array.take(rows, 0) for name, array in observations.frames.items()}
    masks = observations.masks
    return Observations(frames=frames, masks=None if masks is None else masks.take(rows, 0))
