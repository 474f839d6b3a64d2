"""Finds the keys in which two resolved recipes differ."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import PurePath
from typing import Any

from qtool.plugin.options import Options, describe
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS, without_our_name
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.sources import Key, value_at

Identity = Callable[[str], str]
"""Reduces a "file.py:Name" to the part that is compared."""


def by_name(reference: str) -> str:
    """Compare only the name, so that the file may move or be renamed."""
    return reference.rpartition(":")[2]


def by_file_and_name(reference: str) -> str:
    return PurePath(reference).name


def differences(old: dict[str, Any], new: dict[str, Any], identity: Identity = str) -> list[str]:
    """List the dotted keys whose values differ. A missing key counts as false."""
    found = []
    for key in {**old, **new}:
        before, after = old.get(key, False), new.get(key, False)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [f"{key}.{inner}" for inner in differences(before, after, identity)]
        elif _comparable(before, identity) != _comparable(after, identity):
            found.append(key)
    return found


def changes_since(
    stored: dict[str, Any], recipe: Recipe, identity: Identity = by_name
) -> list[str]:
    """List the keys that differ from a stored recipe, except new keys at their defaults."""
    choices: dict[Key, Choice[Any]] = {(name,): getattr(recipe, name) for name in SLOTS}
    choices |= {("callbacks", name): choice for name, choice in recipe.callbacks.items()}
    declared: dict[Key, list[Options]] = {("train",): [recipe.train], ("eval",): [recipe.eval]}
    declared |= {key: [choice.core, choice.options] for key, choice in choices.items()}
    old, new = {"callbacks": {}} | deepcopy(stored), {"callbacks": {}} | recipe.to_tables()
    for key, parts in declared.items():
        defaults = {k: about["default"] for p in parts for k, about in describe(type(p)).items()}
        if isinstance(table := value_at(old, key), dict):
            table |= {k: v for k, v in value_at(new, key).items() if v == defaults.get(k)} | table
    return differences(old, new, identity)


def _comparable(value: Any, identity: Identity) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item, identity) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item, identity) for item in value]
    return identity(value) if names_a_file(value) else without_our_name(value)
