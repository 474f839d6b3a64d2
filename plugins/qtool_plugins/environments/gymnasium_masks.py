"""Finds and reads a Gymnasium environment's action mask, by the conventions of other libraries."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from qtool.plugin import Array, InputError, Spaces, suggest, warn

_OWN_NAME = "action_mask"
_MAY_BE_A_MASK = re.compile(r"(get_)?((legal|valid)_)?(actions?_?|moves?_)?masks?", re.IGNORECASE)


class _Source(NamedTuple):
    """A place that may hold the mask."""

    name: str
    label: str
    get: Callable[[Any, Mapping[str, Any]], Any]
    """Takes the observation and the `info`."""
    is_usual: bool
    """Some library's convention says that it is the action mask."""
    is_method: bool = False
    has_other_actions: bool = False
    """A wrapper above it changes the actions."""


class MaskReader:
    """Reads the legal actions. Where they are is settled at the first reset."""

    def __init__(self, env: Any, spaces: Spaces, setting: bool | str) -> None:
        """`setting` is the recipe's env.action_mask."""
        self._spaces, self._setting = spaces, setting
        self._layers = _layers(env)
        self._taps = {
            depth: _Tap.insert(outer)
            for depth, (outer, inner) in enumerate(pairwise(self._layers), 1)
            if setting and self._hides_a_mask(outer, inner)
        }
        self._source: _Source | None = None
        self._has_looked = self._has_warned = False
        self.unused: str | None = None
        """The name of what looks like a mask, and is not known to be one."""
        self.is_over_combinations = False
        """The mask has an entry for each combination of several dimensions."""
        self.needs_reading = bool(setting)
        """If false, only an `info` with an "action_mask" can have a mask."""

    def read(self, observation: Any, info: Any, *, is_last: bool = False) -> Array | None:
        """Return the legal actions as [A] bool, or None if there is no mask."""
        if not self._setting:
            return None
        if is_first := not self._has_looked:
            self._source, self._has_looked = self._choose(observation, info), True
            self.needs_reading = bool(self._source) or self._spaces.mask_in_observation
        if (source := self._source) is None:  # one that comes later, or does not fit, is reported
            return self._spaces.read_mask(observation, info)
        mask = self._read(source, observation, info)
        if mask is None or (source.name == _OWN_NAME and is_first):
            return mask
        heads = self._spaces.actions.heads
        if (has_a_choice := mask.take(heads).any(axis=1)).all():
            return mask
        if not (is_last or self._has_warned):
            self._has_warned = True
            warn(
                f"The mask from {source.label} allowed no action"
                f"{' in a dimension' * (len(heads) > 1)}, so all are allowed in that "
                "state. Terminate the episode there, or set env.action_mask = false."
            )
        mask[heads[~has_a_choice]] = True
        return mask

    def _read(self, source: _Source, observation: Any, info: Any) -> Array | None:
        mask, actions = source.get(observation, info), self._spaces.actions
        if mask is None:
            return None
        combinations, choices = math.prod(actions.sizes), sum(actions.sizes)
        if not self._has_looked and combinations != choices:
            self.is_over_combinations |= _entries(mask).size == combinations
        if source.is_method and actions.shape and combinations == choices and np.ndim(mask[0]) == 0:
            mask = np.split(np.ravel(mask), np.cumsum(actions.sizes)[:-1])
        return actions.read_mask(mask)

    def _choose(self, observation: Any, info: Any) -> _Source | None:
        sources = list(self._sources(observation, info))
        if isinstance(name := self._setting, str):
            if named := [source for source in sources if source.name == name]:
                return next((s for s in named if self._fits(s, observation, info)), named[0])
            raise InputError(
                f"env.action_mask = `{name}` is no method of the environment that takes no "
                "arguments, and no key of the observation or the `info` from `reset`. "
                + suggest(name, {source.name for source in sources})
            )
        sources.sort(key=lambda source: (not source.is_usual, source.name != _OWN_NAME))
        for source in sources:
            if not source.has_other_actions and self._fits(source, observation, info):
                if source.is_usual:
                    return source
                self.unused = source.name
                warn(
                    f"There may be an action mask in {source.label}, and it is not used. To use "
                    f'it, set env.action_mask = "{source.name}". If it is none, set that to false.'
                )
                return None
        if usual := [source for source in sources if source.is_usual]:
            actions = self._spaces.actions
            if actions.is_factored and self.is_over_combinations:
                raise InputError(
                    f"The action mask from {usual[0].label} is over the combinations, and factored "
                    "heads need one for each dimension. Give such a mask, or set env.factored = "
                    "false, which allows up to 4,096 combinations."
                )
            what = "choices in the dimensions of the actions" if actions.is_factored else "actions"
            warn(
                f"The action mask from {usual[0].label} is not used, as it does not give a 0 or 1 "
                f"for each of the {actions.count} {what} that the outermost wrapper "
                "or the environment takes. Give that an `action_masks()` method that does, or set "
                "env.action_mask = false."
            )
        return None

    def _fits(self, source: _Source, observation: Any, info: Any) -> bool:
        try:
            if self._read(source, observation, info) is None:
                return False
            entries = _entries(source.get(observation, info))
            return source.name == _OWN_NAME or bool(np.isin(entries, (0, 1)).all())
        except Exception:
            if source.is_usual and source.is_method and _raises(source):
                raise  # a fault in the user's own method
            return False

    def _sources(self, observation: Any, info: Any) -> Iterator[_Source]:
        """Yield each place with a name that a mask may have, from the outside in."""
        yield from self._keys(observation, "the observation", lambda given, _: given)
        yield from self._keys(info, "`info`", lambda _, given: given)
        has_other_actions = False
        for depth, layer in enumerate(self._layers):
            has_other_actions |= depth > 0 and _changes_actions(self._layers[depth - 1], layer)
            found = [self._method(layer, name) for name in dir(layer) if self._is_candidate(name)]
            if tap := self._taps.get(depth):
                found += self._keys(tap.latest(), "the unwrapped observation", tap.latest)
            for source in filter(None, found):
                yield source._replace(has_other_actions=has_other_actions)

    def _keys(self, values: Any, label: str, get: Callable[..., Any]) -> Iterator[_Source]:
        def getter(name: str) -> Callable[..., Any]:
            return lambda observation, info: get(observation, info).get(name)

        for name in filter(self._is_candidate, values if isinstance(values, Mapping) else ()):
            is_usual = name in (_OWN_NAME, "action_masks") or (name == "mask" and "obs" in values)
            yield _Source(name, f"the key `{name}` of {label}", getter(name), is_usual)

    def _method(self, layer: Any, name: str) -> _Source | None:
        """Take a method without arguments, or any attribute of the name that is expected."""

        def get(*_: Any) -> Any:
            return value() if callable(value := getattr(layer, name)) else value

        is_named = name in ("action_masks", self._setting)
        if inspect.isroutine(inspect.getattr_static(layer, name, None)):
            parameters = inspect.signature(getattr(layer, name)).parameters.values()
            if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
                return None
        elif not is_named:
            return None
        return _Source(name, f"`{type(layer).__name__}.{name}`", get, is_named, is_method=True)

    def _is_candidate(self, name: Any) -> bool:
        return name == self._setting or bool(_MAY_BE_A_MASK.fullmatch(str(name)))

    def _hides_a_mask(self, outer: Any, inner: Any) -> bool:
        """Whether a wrapper, such as FlattenObservation, changes a Dict that may hold a mask."""
        space = getattr(inner, "observation_space", None)
        keys = getattr(space, "spaces", None)
        has_mask = isinstance(keys, Mapping) and any(map(self._is_candidate, keys))
        return has_mask and not _is_ours(outer) and outer.observation_space != space


def _entries(mask: Any) -> Array:
    """Return all the entries of a mask, however it is nested, in one flat array."""
    if isinstance(mask, Mapping | tuple | list):
        parts = mask.values() if isinstance(mask, Mapping) else mask
        return np.concatenate([np.zeros(0), *map(_entries, parts)])
    return np.zeros(0) if mask is None else np.ravel(mask)


def _raises(source: _Source) -> bool:
    try:
        source.get(None, {})
    except Exception:
        return True
    return False


def _layers(env: Any) -> list[Any]:
    """List the wrappers of Gymnasium or of the old Gym, outermost first, and the environment."""
    layers = [env]
    while True:
        members = getattr(layers[-1], "__dict__", {})
        is_wrapper = any(base.__name__ == "Wrapper" for base in type(layers[-1]).__mro__)
        if (inner := members.get("env" if is_wrapper else "foreign")) is None:
            return layers
        layers.append(inner)


def _is_ours(layer: Any) -> bool:
    return type(layer).__module__.startswith("qtool_plugins.")


def _changes_actions(outer: Any, inner: Any) -> bool:
    if _is_ours(outer) or type(outer).__name__ == "StickyAction":
        return False
    is_action_wrapper = any(base.__name__ == "ActionWrapper" for base in type(outer).__mro__)
    return is_action_wrapper or outer.action_space != inner.action_space


class _Tap:
    """Stands in for a wrapper's environment, and keeps the latest observation that it gave."""

    env: Any

    @classmethod
    def insert(cls, wrapper: Any) -> "_Tap":
        tap = cls()
        vars(tap).update(env=wrapper.env, _observation=None)
        wrapper.env = tap
        return tap

    def latest(self, *_: Any) -> Any:
        return self._observation

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self._keep(self.env.reset(*arguments, **keywords))

    def step(self, action: Any) -> Any:
        return self._keep(self.env.step(action))

    def _keep(self, result: Any) -> Any:
        observation = result if isinstance(result, Mapping) else result[0]  # the old `reset`
        is_a_dict = isinstance(observation, Mapping)
        vars(self)["_observation"] = dict(observation) if is_a_dict else {}  # wrappers may pop keys
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or copying it would copy only the environment
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)
