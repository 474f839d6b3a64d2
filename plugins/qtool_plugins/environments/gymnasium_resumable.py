"""One Gymnasium environment, with the record of its episode that lets a resumed run replay it."""

import inspect
import random
from array import array
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from qtool.plugin import Array, InputError, RunError, Spaces, State, suggest
from qtool_plugins.environments.gymnasium_masks import MaskReader

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MISSING = object()
_SEVERAL_REWARDS = (
    " To learn from several rewards, add them up in a wrapper, such as "
    "TransformReward(env, numpy.sum)."
)
_TRUNCATED = (
    " This step was truncated, so the value of its observation is needed. If the task itself is "
    "over there, return terminated=True instead, and the observation may be anything."
)


class ResumableEnv:
    """An environment and the record of its latest episode.

    An environment cannot be saved without pickle, but an episode can: the seed, the attributes and
    the states of the random number generators at its reset, and the actions taken since.
    """

    def __init__(self, env: Any, spaces: Spaces, masks: MaskReader) -> None:
        self.env, self.masks = env, masks
        self.setter = AttributeSetter(env)
        self.is_over = True
        self.actions = array("i")
        """The latest episode's actions, with all the choices of a factored one in turn."""
        self.leaves: list[Array] = []
        self.mask: Array | None = None
        self._spaces, own = spaces, spaces.actions
        self._is_plain = not (own.shape or own.bins or own.parts or own.starts[0])
        """An action is a number, which the environment takes as it is."""
        self._next_seed: int | None = None
        self._origin: State = {}
        self._attributes: dict[str, Any] = {}
        """The values from `set_attributes` with which the latest episode began."""
        self._total_reward = 0.0

    def end_episode(self, next_seed: int | None) -> None:
        self.is_over = True
        self._next_seed = next_seed

    def begin_episode(self, attributes: dict[str, Any]) -> None:
        if attributes:
            self.setter.apply(attributes)
        self._attributes, seed = attributes, self._next_seed
        generators = {name: _state_of(rng) for name, rng in _generators(self.env).items()}
        self._origin = {"seed": seed, "generators": generators}
        observation, info = self.env.reset(seed=seed)
        try:
            self.leaves = self._spaces.read(observation)
            self.mask = self.masks.read(observation, info)
        except RunError as error:
            raise RunError(f"In `reset`: {error}") from error
        self.is_over, self._next_seed = False, None
        self.actions, self._total_reward = array("i"), 0.0

    def restart_if_unplayed(self, attributes: dict[str, Any]) -> None:
        """Repeat the reset of an episode that has no step yet, if it began with other values."""
        if self.is_over or self.actions:
            return
        used = {name: self._attributes.get(name, self.setter.get(name)) for name in attributes}
        if not _is_same(used, attributes):
            self._rewind(self._origin, attributes)
            self.begin_episode(attributes)

    def _rewind(self, origin: State, attributes: dict[str, Any]) -> None:
        self.setter.apply(attributes)  # first, because a property's setter may draw random numbers
        _set_generators(self.env, origin["generators"])
        self.end_episode(origin["seed"])

    def step(self, action: Any) -> tuple[float, bool, bool, dict[str, Any]]:
        """Return the reward, `terminated`, `terminated or truncated`, and the `info`."""
        if self._is_plain:
            result = self.env.step(action)
            self.actions.append(action)
        else:
            result = self.env.step(self._spaces.actions.decode(action))
            self.actions.extend(action if isinstance(action, list) else (action,))
        observation, reward, terminated, truncated, info = result
        try:
            if type(reward) is not float:
                reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
            self.is_over = is_over = bool(terminated or truncated)
        except (TypeError, ValueError) as error:
            raise RunError(
                "The environment's `step` must give one number as the reward and two booleans "
                f"after it, but gave {repr(result[1:4])[:200]}."
                + _SEVERAL_REWARDS
                * (isinstance(reward, np.ndarray) and reward.size > 1)
            ) from error
        self._total_reward += reward
        if terminated:
            self._keep_if_readable(observation)
            return reward, True, True, info
        try:
            self.leaves = self._spaces.read(observation)
            if self.masks.needs_reading or self.mask is not None or "action_mask" in info:
                self.mask = self.masks.read(observation, info, is_last=is_over)
        except RunError as error:
            place = f"At step {len(self.actions) // np.size(action):,} of an episode"
            raise RunError(f"{place}: {error}{_TRUNCATED * is_over}") from error
        return reward, False, is_over, info

    def _keep_if_readable(self, observation: Any) -> None:
        """Nothing is learned from a terminal observation, so a faulty one is replaced."""
        with suppress(RunError):
            leaves = self._spaces.read(observation)
            if all(leaf.dtype.kind != "f" or np.isfinite(leaf).all() for leaf in leaves):
                self.leaves = leaves

    def get_state(self) -> State:
        if self._next_seed is not None:
            return {"next_seed": self._next_seed}
        return {
            "origin": self._origin,
            "actions": np.array(self.actions),
            "leaves": self.leaves,
            "total_reward": self._total_reward,
            "is_over": self.is_over,
        } | ({"attributes": encode(self._attributes)} if self._attributes else {})

    def restore(self, state: State, *, fallback_seed: int) -> bool:
        """Replay the saved episode, and return whether it ended up in the saved state.

        If it did not, the next episode begins from `fallback_seed`. A finished episode is replayed
        too, because that shows whether the environment is reproducible.
        """
        attributes = decode(state.get("attributes", {}))
        if "next_seed" in state:
            self.setter.apply(attributes)
            self.end_episode(state["next_seed"])
            return True
        self._rewind(state["origin"], attributes)
        globals_before = _global_generator_states()
        self.begin_episode(attributes)
        actions = self._spaces.actions
        for action in state["actions"].reshape(-1, *actions.choice_shape):
            if self.is_over or not (self.mask is None or self.mask[actions.columns(action)].all()):
                break
            self.step(action.tolist())
        outcome = len(self.actions), self._total_reward, self.is_over
        matches = outcome == (len(state["actions"]), state["total_reward"], state["is_over"])
        # A draw from a global generator cannot be repeated, even if its effect has not shown yet.
        matches = matches and _global_generator_states() == globals_before
        if matches and all(map(np.array_equal, self.leaves, state["leaves"])):
            return True
        self.end_episode(fallback_seed)
        return False


def _generators(env: Any) -> dict[str, Any]:
    """Find `np_random` and any other random number generator among the environment's attributes."""
    owner = vars(env.unwrapped).get("foreign", env.unwrapped)
    return {name: rng for name, rng in vars(owner).items() if isinstance(rng, _GENERATORS)}


def _state_of(rng: Any) -> Any:
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.get_state(legacy=False) if isinstance(rng, np.random.RandomState) else rng.getstate()


def _set_generators(env: Any, states: State) -> None:
    for name, rng in _generators(env).items():
        if name not in states:
            continue
        if isinstance(rng, np.random.Generator):
            rng.bit_generator.state = states[name]
        elif isinstance(rng, np.random.RandomState):
            rng.set_state(states[name])
        else:
            version, words, spare_normal = states[name]
            rng.setstate((version, tuple(words), spare_normal))


def _global_generator_states() -> object:
    _, words, *rest = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(words).tobytes(), rest


class AttributeSetter:
    """Sets each attribute on the outermost wrapper or environment that has it."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._originals: dict[str, tuple[Any, Any]] = {}
        """By name: the object that has the attribute, and the value that it had at first."""

    def check(self, name: Any) -> None:
        """Raise an InputError unless an attribute of this name can be set."""
        layers = _layers(self._env)
        if not any(isinstance(name, str) and _is_settable(layer, name) for layer in layers):
            names = {n for layer in layers for n in dir(layer) if _is_settable(layer, n)}
            advice = suggest(str(name), (n for n in names if not n.startswith("_")))
            raise InputError(f"The environment has no attribute `{name}` that can be set. {advice}")

    def get(self, name: str) -> Any:
        return getattr(self._owner(name), name, _MISSING)

    def apply(self, attributes: Mapping[str, Any]) -> None:
        """Set copies of these values, and put back the original value of any other attribute."""
        for name in self._originals.keys() - attributes.keys():
            owner, original = self._originals.pop(name)
            if original is not _MISSING:
                setattr(owner, name, original)
        for name, value in attributes.items():
            if not _is_same(current := self.get(name), value):
                owner, _ = self._originals.setdefault(name, (self._owner(name), current))
                setattr(owner, name, deepcopy(value))

    def _owner(self, name: str) -> Any:
        layers = _layers(self._env)
        # On a resume, an attribute that the environment creates in play may not exist yet.
        return next((layer for layer in layers if _is_settable(layer, name)), layers[-1])


def _layers(env: Any) -> list[Any]:
    """List the wrappers and the environment, outermost first, without qtool's own adapters."""
    layers: list[Any] = []
    while hasattr(env, "reset") and not any(env is layer for layer in layers):
        layers.append(env)
        is_minatar = type(env).__module__ == "minatar.gym"
        members = getattr(env, "__dict__", {})
        env = members.get("foreign", members.get("game" if is_minatar else "env"))
    return [layer for layer in layers if not type(layer).__module__.startswith("qtool_plugins.")]


def _is_settable(layer: Any, name: str) -> bool:
    # A static look-up, because old Gym's wrappers forward reading an attribute but not setting it.
    found = inspect.getattr_static(layer, name, _MISSING)
    if isinstance(found, property):
        return found.fset is not None
    return found is not _MISSING and not inspect.isroutine(found)


def _is_same(a: Any, b: Any) -> bool:
    """Compare two values and their types. NaN equals NaN."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict):
        return _is_same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return repr(a) == repr(b)


def checked_copy(name: str, value: Any) -> Any:
    """Copy an attribute's value, or raise an InputError if a run's state cannot hold it."""
    try:
        return decode(encode(value))
    except (TypeError, RecursionError):
        raise InputError(
            f"The attribute `{name}` cannot be set to {repr(value)[:80]}, because that cannot be "
            "saved with the run. Use numbers, text, booleans, None, NumPy arrays, or lists, tuples "
            "and dicts of those. A dict's keys must be text."
        ) from None


def encode(value: Any) -> Any:
    """Copy a value into a form that keeps its types when it is saved as JSON and arrays."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return {kind.__name__: list(map(encode, value))}
    if kind is dict and all(type(key) is str for key in value):
        return {"dict": [[key, encode(item)] for key, item in value.items()]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        return {"array" if kind is np.ndarray else "scalar": np.array(value)}
    raise TypeError(kind)


def decode(saved: Any) -> Any:
    match saved:
        case {"list": items}:
            return list(map(decode, items))
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"dict": pairs}:
            return {key: decode(item) for key, item in pairs}
        case {"array": array}:
            return array.copy()
        case {"scalar": array}:
            return array[()]
    return saved
