"""Finding the user's files after a project was copied or moved together with its runs.

A run stores absolute paths, and its origin: the folder that it was in. If it is elsewhere now, and
a file is in the same place relative to it, the project was copied, and that file is used. Otherwise
the run was moved alone, and the stored path stays.
"""

import filecmp
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from qtool.errors import warn
from qtool.plugin.references import ROOT_VARIABLE, names_a_file
from qtool.recipe.sources import Source, strings_in

Warnings = dict[str, str]
"""By a path or a "file.py:Name" of the relocated tables, what to say if it is used."""


class _Stored(NamedTuple):
    """An absolute path in a stored recipe, which may be from another operating system."""

    path: PurePath
    name: str
    """What a "file.py:Name" takes from the file. Empty for any other path."""

    def at(self, place: PurePath) -> str:
        return f"{place}:{self.name}" if self.name else str(place)


def has_paths(tables: dict[str, Any]) -> bool:
    return any(map(_parse, strings_in(tables)))


def relocate(tables: dict[str, Any], folder: Path, origin: Any) -> tuple[dict[str, Any], Warnings]:
    """Point the paths of tables that were stored in `origin` to the copies near `folder`.

    `origin` is None if it was not stored. It is then inferred from where the user's code is.
    """
    folder, known = folder.resolve(), _absolute(origin) if isinstance(origin, str) else None
    if known == folder or os.environ.get(ROOT_VARIABLE):  # a cluster's worker maps paths itself
        return tables, {}
    paths = {text: stored for text in strings_in(tables) if (stored := _parse(text))}
    origins, warnings = [known] if known else [], Warnings()
    for text, stored in paths.items():
        is_lost = stored.name and not _find(stored, folder, origins)
        if is_lost and (found := _nearest_namesake(stored, folder)):
            namesake, guess = found
            if not os.path.isfile(stored.path) or _has_the_run(guess, folder):
                origins.append(guess)
            warnings[text] = (  # unused if the path is replaced below
                f"{stored.path} is used, as the run names it, and not {namesake}. "
                f"If the project was copied, give {stored.at(namesake)} with --set."
            )
    moved = {}
    for text, stored in paths.items():
        if (copy := _find(stored, folder, origins)) and copy != stored.path:
            moved[text] = stored.at(copy)
            if os.path.isfile(stored.path) and not _are_equal(stored.path, copy):
                warnings[moved[text]] = (
                    f"The run was copied or moved, so {copy} is used. "
                    f"It differs from {stored.path}, which the run had used."
                )
    return _with_strings(tables, lambda text: moved.get(text, text)), warnings


def relocate_source(source: Source) -> tuple[Source, Warnings]:
    """Relocate a run folder's recipe.toml. Any other source stays as it is."""
    folder, origin = source.folder, None
    is_a_run = any(os.path.isfile(folder / name) for name in ("run.json", "last.keras"))
    if not (is_a_run and source.label == str(folder / "recipe.toml")):
        return source, {}
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        origin = json.loads((folder / "run.json").read_bytes())["origin"]
    tables, warnings = relocate(source.tables, folder, origin)
    return replace(source, tables=tables), warnings


def warn_of_those_in(used: Any, warnings: Warnings) -> None:
    """Issue the warnings about the paths that occur in `used`, a value or nested tables."""
    for message in {warnings[text]: None for text in strings_in(used) if text in warnings}:
        warn(message)


def _parse(text: str) -> _Stored | None:
    place, _, name = text.rpartition(":") if names_a_file(text) else (text, "", "")
    return _Stored(path, name) if (path := _absolute(place)) else None


def _absolute(text: str) -> PurePath | None:
    paths = PurePosixPath(text), PureWindowsPath(text)
    return next((path for path in paths if path.is_absolute()), None)


def _find(stored: _Stored, folder: Path, origins: list[PurePath]) -> Path | None:
    """Return the copy that is placed relative to `folder` as the stored path was to an origin."""
    for origin in origins:
        for then, now in zip((origin, *origin.parents), (folder, *folder.parents), strict=False):
            if stored.path.is_relative_to(then):
                copy = now.joinpath(*stored.path.relative_to(then).parts)
                if _may_be_a_copy(copy, stored):
                    return copy
                break
    return None


def _may_be_a_copy(copy: Path, stored: _Stored) -> bool:
    """Rule out what is missing, and what has only the path in common with the original."""
    original = Path(stored.path)
    with suppress(OSError, ValueError):
        if not (copy.exists() and original.exists()) or copy == original:
            return copy.exists()
        if original.is_dir():
            files = [file.name for file in original.iterdir() if file.is_file()]
            return 2 * sum((copy / name).exists() for name in files) > len(files)
        if not (copy.is_file() and original.is_file()):
            return False
        name = stored.name.encode()
        return not name or name in copy.read_bytes() or name not in original.read_bytes()
    return False


def _nearest_namesake(stored: _Stored, folder: Path) -> tuple[Path, PurePath] | None:
    """Find another file of this name from `folder` upwards, and the origin that it implies."""
    for now, then in product((folder, *folder.parents), reversed(stored.path.parents)):
        if os.path.isfile(file := now.joinpath(*stored.path.relative_to(then).parts)):
            origin = then.joinpath(*folder.relative_to(now).parts)
            return None if file == stored.path else (file, origin)
    return None


def _has_the_run(origin: PurePath, folder: Path) -> bool:
    """Return whether `origin` holds the run that `folder` is a copy of."""
    names = "recipe.toml", "best.keras", "last.keras"
    return origin != folder and any(_are_equal(origin / name, folder / name) for name in names)


def _are_equal(first: PurePath, second: PurePath) -> bool:
    with suppress(OSError, ValueError):
        return filecmp.cmp(first, second, shallow=False)
    return False


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
