"""Tell a changed recipe from one whose files were copied or moved with the project's folder."""

import os
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.recipe.recipe import Recipe, changes_since
from qtool.recipe.relocation import relocate
from qtool.recipe.sources import value_at


def check_is_unchanged(
    recipe: Recipe, stored: dict[str, Any], folder: Path, origin: str | None
) -> None:
    """Refuse a recipe that differs from the one that was stored when `folder` was at `origin`."""
    tables, changes = recipe.to_tables(), changes_since(stored, recipe, os.path.basename)
    for key in list(changes):
        old, new = value_at(stored, key), value_at(tables, key)
        then = origin or _implied_origin(old, new, folder.resolve())
        if key not in changes_since(relocate(stored, folder, then)[0], recipe, os.path.basename):
            changes.remove(key)
    if changes:
        raise InputError(
            f"{folder} has runs of `{recipe.name}` with another {', '.join(changes)}, and they "
            "must not be mixed with new ones. Undo the change, or choose another --out."
        )


def _implied_origin(old: Any, new: Any, folder: Path) -> str | None:
    """Infer a folder's origin from a path that may have moved with it, from `old` to `new`."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return None
    for then, now in zip(Path(old).parents, Path(new).parents, strict=False):
        if folder.is_relative_to(now):
            origin = then / folder.relative_to(now)
            return str(origin) if origin.is_dir() or not Path(old).exists() else None
    return None


def with_places_of(current: Any, stored: Any) -> Any:
    """Return stored tables with the current absolute paths of the files of the same names."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return {key: with_places_of(current.get(key), value) for key, value in stored.items()}
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return list(map(with_places_of, current, stored))
    if isinstance(stored, str) and isinstance(current, str) and Path(current).is_absolute():
        return current if Path(current).name == Path(stored).name else stored
    return stored
