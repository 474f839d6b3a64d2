"""How two resolved recipes differ."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from qtool.plugin.options import Options, describe
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS, without_our_name
from qtool.recipe.recipe import Recipe

Identity = Callable[[str], str]
"""What of a `file.py:Name` must stay for it to be the same."""


def by_name(reference: str) -> str:
    """The same name from another file is no difference: the file has moved."""
    return reference.rpartition(":")[2]


def by_file_and_name(reference: str) -> str:
    return PurePath(reference).name


def differences(old: dict[str, Any], new: dict[str, Any], identity: Identity = str) -> list[str]:
    """Dotted keys."""
    found = []
    for key in {**old, **new}:
        before, after = old.get(key, False), new.get(key, False)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [f"{key}.{inner}" for inner in differences(before, after, identity)]
        elif _identified(before, identity) != _identified(after, identity):
            found.append(key)
    return found


def changes_since(
    stored: dict[str, Any], recipe: Recipe, identity: Identity = by_name
) -> list[str]:
    """A key that qtool or a plugin has gained since is no change, if it is at its default."""
    declared: dict[str, list[Options]] = {"train": [recipe.train], "eval": [recipe.eval]}
    for name in SLOTS:
        declared[name] = [getattr(recipe, name).core, getattr(recipe, name).options]
    written, filled = recipe.to_tables(), dict(stored)
    for name, parts in declared.items():
        defaults = {
            key: about["default"] for part in parts for key, about in describe(type(part)).items()
        }
        gained = {key: value for key, value in written[name].items() if value == defaults.get(key)}
        filled[name] = gained | dict(stored.get(name, {}))
    return differences(filled, written, identity)


def _identified(value: Any, identity: Identity) -> Any:
    if isinstance(value, dict):
        return {key: _identified(item, identity) for key, item in value.items()}
    if isinstance(value, list):
        return [_identified(item, identity) for item in value]
    return identity(value) if names_a_file(value) else without_our_name(value)
