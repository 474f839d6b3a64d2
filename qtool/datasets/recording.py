"""`qtool record`: playing episodes by a function, a checkpoint or a person, and storing them."""

import inspect
import os
import string
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import count
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from qtool import seeds
from qtool.acting.environments import make_environment
from qtool.backend import choose_backend, prepare_for_keras
from qtool.datasets.as_gymnasium import ACTION_TAKEN, IS_OVER, Abandoned, as_gymnasium
from qtool.datasets.episodes import EpisodeChecker, Fault
from qtool.datasets.files import (
    LEARNING_REWARD,
    DatasetWriter,
    StoredEpisode,
    check_can_add_to,
    settings_of,
)
from qtool.datasets.keyboard import Keyboard, Quit, open_the_display
from qtool.errors import InputError, RunError
from qtool.experience.gymnasium_spaces import is_text
from qtool.experience.spaces import MASK_KEY, stacked
from qtool.plugin import Environment, Spaces, import_reference
from qtool.plugin.references import anchor
from qtool.recipe.recipe import Recipe
from qtool.runs import checkpoint
from qtool.runs.loading import Consent, import_own_layers
from qtool.runs.trained import TrainedAgent
from qtool.signals import StopRequest

Player = Callable[[Any, Mapping[str, Any], float | None], Any]
"""Chooses an action from an observation, its `info`, and its reward: None at an episode's start."""

WATCHING = "watching"
"""The feature of an environment that a person plays directly, and that reports their actions."""
EPISODES_OF_A_POLICY = 20
_GIVEN_BY_NAME = ("env", "info", "mask")
_LONGEST_TEXT = 100_000


@dataclass
class Recording:
    returns: list[float] = field(default_factory=list)
    steps: int = 0
    earlier_episodes: int = 0
    """Those that the dataset had before."""
    dropped_steps: int = 0
    """Those of an episode that was unfinished when recording stopped."""
    stop_reason: str | None = None
    """"interrupted" or "terminated", if a signal stopped it."""


def record(
    recipe: Recipe,
    out: Path,
    *,
    episodes: int | None,
    policy: str | None,
    keys: str | None,
    fps: float | None,
    consent: Consent,
    say: Callable[[str], None],
    show_progress: Callable[[Recording], None],
) -> Recording:
    """Add episodes to a dataset. However it ends, the finished ones are kept."""
    check_can_add_to(out)
    prepare_for_keras(choose_backend(recipe.backend))
    is_watched = not policy and WATCHING in recipe.env.kind.plugin.supported_features
    has_a_window = not (policy or is_watched)
    if (keys or fps) and not has_a_window:
        raise InputError("--keys and --fps are for playing in an environment's window. Omit them.")
    if has_a_window:
        open_the_display()
    choice, result = recipe.env.with_core(count=1, workers=0), Recording()
    purpose = WATCHING if is_watched else "evaluation"
    with ExitStack() as stack:
        stack.enter_context(seeds.globals_set_aside(recipe.seed))
        opened = make_environment(choice, "rgb_array" if has_a_window else None, purpose)
        environment, stop = stack.enter_context(closing(opened)), StopRequest()

        def heed_a_signal() -> None:
            if stop.reason:
                raise Quit

        env = as_gymnasium(environment, heed_a_signal)
        spaces = _storable(env.observation_space), env.action_space
        writer = DatasetWriter(
            out, spaces, settings=settings_of(choice), history=choice.core.history
        )
        result.earlier_episodes = writer.earlier_episodes
        player: Player
        if has_a_window:
            player = keyboard = Keyboard(environment, env, keys, fps, heed_a_signal)
            say(f"{keyboard.help} Esc or Ctrl-C stops, and keeps the finished episodes.")
        elif policy:
            player = _player_from(policy, env, environment.spaces, recipe.backend, consent)
        else:
            player = lambda *_: env.action_space.sample()  # noqa: E731  # it is ignored
            say("Play the game. Ctrl-C here stops, and keeps the finished games.")
        stack.enter_context(stop)
        stack.callback(writer.flush)
        recorder = _Recorder(environment, env, player, recipe.eval.cap_steps, heed_a_signal)
        with suppress(Quit):
            for index in count(writer.earlier_episodes):
                (seed,) = seeds.integers(recipe.seed, "recording", 1, index)
                seeds.seed_globals(seed)
                try:
                    episode = recorder.play(seed, f"Episode {index:,}")
                except (Exception, SystemExit) as error:
                    if kept := len(result.returns):
                        error.add_note(f"The {kept:,} episodes before it are in {out}.")
                    raise
                writer.add(episode)
                result.returns.append(float(episode.rewards.sum()))
                result.steps += len(episode.rewards)
                show_progress(result)
                if len(result.returns) == episodes:
                    break
        result.dropped_steps, result.stop_reason = len(recorder.rows), stop.reason
    return result


class _Recorder:
    """Plays one episode after another, and copies what it sees, as environments reuse arrays."""

    def __init__(
        self,
        environment: Environment,
        env: Any,
        player: Player,
        cap_steps: int,
        before_a_step: Callable[[], None],
    ) -> None:
        self._env, self._player, self._before_a_step = env, player, before_a_step
        self._spaces, self._checker = environment.spaces, EpisodeChecker(environment.spaces)
        self._cap = environment.max_episode_steps or cap_steps
        self.rows: list[tuple[Any, float, bool, bool]] = []
        """The action, the reward and the two flags of each step of the open episode."""

    def play(self, seed: int, place: str) -> StoredEpisode:
        try:
            while not self.rows:
                observations, infos = self._play(seed)
            actions, rewards, terminal, truncated = map(stacked, zip(*self.rows, strict=True))
            truncated[-1] |= not terminal[-1]
            kept = _numeric_infos(infos)
            if np.array_equal(kept.get(LEARNING_REWARD, rewards)[1:], rewards):
                del kept[LEARNING_REWARD]
            episode = StoredEpisode(
                stacked(observations), actions, rewards, terminal, truncated, kept
            )
            self._checker.check(episode, place)
        except Fault as fault:
            raise RunError(f"{place}, step {fault.step:,}: {fault}") from None
        self.rows = []
        return episode

    def _play(self, seed: int) -> tuple[list[Any], list[dict[str, Any]]]:
        (observation, info), reward, is_over = self._env.reset(seed=seed), None, False
        observations, infos = [self._copy(observation)], [_numbers_in(info)]
        while not (is_over or len(self.rows) >= self._cap):
            self._before_a_step()
            action = self._checked(self._player(observation, info, reward), info.get(MASK_KEY))
            try:
                observation, reward, terminal, truncated, info = self._env.step(
                    _copied(self._env.action_space, action)
                )
            except Abandoned:
                break
            info, reward = dict(info), float(np.reshape(reward, ()))
            action, is_over = (
                info.pop(ACTION_TAKEN, action),
                info.pop(IS_OVER, terminal or truncated),
            )
            observations.append(self._copy(observation, observations[-1] if terminal else None))
            infos.append(_numbers_in(info))
            self.rows.append((action, reward, bool(terminal), bool(truncated)))
        return observations, infos

    def _checked(self, action: Any, mask: Any) -> Any:
        space, actions, step = self._env.action_space, self._spaces.actions, len(self.rows)
        try:
            choice = self._checker.choices(stacked([_copied(space, action, as_given=True)]), 1)
        except (Fault, LookupError, TypeError, ValueError):
            given = f"the policy gave {repr(action)[:80]}"
            raise Fault(step, f"{given}. Return an action of {str(space)[:200]}.") from None
        if mask is not None and not mask[actions.columns(choice)].all():
            raise Fault(
                step,
                f"the policy gave the illegal action {action}. Add a parameter called `mask` to "
                "the function, to get the legal ones.",
            )
        return _copied(space, action)

    def _copy(self, observation: Any, if_faulty: Any = None) -> Any:
        """Nothing is learned from a terminal observation, so `if_faulty` may stand for it."""
        try:
            leaves = self._spaces.read(observation)
        except RunError as error:
            if if_faulty is None:
                raise Fault(len(self.rows), str(error)) from None
            return if_faulty
        if if_faulty is not None and not all(np.isfinite(leaf).all() for leaf in leaves):
            return if_faulty
        is_beside_a_mask = isinstance(observation, dict) and not self._spaces.leaves[0].path
        return _copied(self._env.observation_space, leaves[0] if is_beside_a_mask else observation)


def _copied(space: Any, value: Any, *, as_given: bool = False) -> Any:
    """Copy a member of a space, in the space's own shapes and, unless `as_given`, its dtypes."""
    if isinstance(space, gym_spaces.Dict):
        return {k: _copied(part, value[k], as_given=as_given) for k, part in space.spaces.items()}
    if isinstance(space, gym_spaces.Tuple):
        pairs = zip(space.spaces, value, strict=True)
        return tuple(_copied(*pair, as_given=as_given) for pair in pairs)
    if is_text(space):
        return str(value)
    array = np.array(value, None if as_given else space.dtype).reshape(space.shape)
    return array.item() if isinstance(space, gym_spaces.Discrete) else array


def _storable(space: Any) -> Any:
    """Replace each space of strings with a Text, the only such space that Minari knows."""
    if isinstance(space, gym_spaces.Dict):
        return gym_spaces.Dict([(key, _storable(part)) for key, part in space.spaces.items()])
    if isinstance(space, gym_spaces.Tuple):
        return gym_spaces.Tuple(map(_storable, space.spaces))
    if is_text(space) and not isinstance(space, gym_spaces.Text):
        return gym_spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    return space


def _numbers_in(info: Mapping[Any, Any]) -> dict[str, Any]:
    kinds = int | float | np.generic | np.ndarray
    arrays = {str(key): np.array(value) for key, value in info.items() if isinstance(value, kinds)}
    return {k: a for k, a in arrays.items() if a.dtype.kind in "biuf" and a.size and k.strip(".")}


def _numeric_infos(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack the numbers that every step had. Where the reset lacked one, it gets 0."""
    reset, *steps = infos
    return {
        key: np.array([reset.get(key, 0 * value), *(own[key] for own in steps)])
        for key, value in steps[0].items()
        if all(key in own and own[key].shape == value.shape for own in steps)
        and reset.get(key, value).shape == value.shape
    }


def _player_from(
    policy: str, env: Any, spaces: Spaces, backend: str | None, consent: Consent
) -> Player:
    is_code = ":" in policy[2:] and not os.path.lexists(expanduser(policy))
    if is_code or policy.endswith(".py"):
        try:
            return _function(import_reference(anchor(policy, Path())), env)
        except ValueError:
            raise InputError(f"--policy must also name the function: {policy}:NAME") from None
    path = checkpoint.locate(policy)
    stored = checkpoint.read_description(path)
    if (trained_on := stored.spaces.describe()) != spaces.describe():
        raise InputError(
            f"{path} was trained on {trained_on}, but this environment has {spaces.describe()}. "
            "Record with the recipe that it was trained by."
        )
    import_own_layers(path, stored.recipe, consent, moved={})
    agent = TrainedAgent(path, backend, trust=True)

    def act(observation: Any, info: Mapping[str, Any], reward: float | None) -> Any:
        if reward is None:
            agent.reset()
        return agent.act(observation, info.get(MASK_KEY), reward=reward)

    return act


def _function(function: Any, env: Any) -> Player:
    """Call a user's function with the observation, and with whatever else it asks for by name."""
    is_a_function = callable(function) and not inspect.isclass(function)
    parameters = inspect.signature(function).parameters if is_a_function else {}
    others = [own for name, own in parameters.items() if name not in _GIVEN_BY_NAME]
    needed = [p for p in others[1:] if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    if needed or not parameters:
        raise InputError(
            "--policy must name a function of the observation, which returns an action. It may "
            "also have parameters called `info`, `mask` and `env`."
        )
    named = [name for name in parameters if name in _GIVEN_BY_NAME]
    is_first = bool(others) and others[0].name == next(iter(parameters))

    def act(observation: Any, info: Mapping[str, Any], reward: float | None) -> Any:
        mask = info[MASK_KEY].astype(bool) if MASK_KEY in info else None
        given = {"env": env.unwrapped, "info": info, "mask": mask}
        keywords = {name: given[name] for name in named}
        if is_first:
            return function(observation, **keywords)
        return function(**keywords, **{own.name: observation for own in others[:1]})

    return act
