"""Sets attributes on a user's Gymnasium environment, and stores their values in a run's state."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from qtool.plugin import InputError, suggest

_MISSING = object()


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
            if not is_same(current := self.get(name), value):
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


def is_same(a: Any, b: Any) -> bool:
    """Compare two values and their types. NaN equals NaN."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if isinstance(a, dict):
        return is_same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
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
