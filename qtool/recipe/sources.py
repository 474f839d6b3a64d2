"""Reads the sources of a recipe: its file, the files that it extends, and overrides."""

import re
import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np

from qtool.errors import InputError, nearest
from qtool.plugin.callback import Callback
from qtool.recipe.syntax import MAX_NESTING, TooDeep, check_backslashes, parse_toml

Key = tuple[str | int, ...]
"""A path into nested tables, such as ("train", "steps"). A number is an index into a list."""

MAX_BYTES = 1_000_000
MAX_EXTENDS = 16

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the recipes inside the package. A checkout has them beside it.
_IN_WHEEL = _PACKAGE / "shipped_recipes"
SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "recipes"


@dataclass(frozen=True)
class Source:
    """The tables from one file, or from one set of overrides."""

    label: str
    """How messages name the source, such as "my.toml" or "--set"."""
    folder: Path
    """The folder that paths in the tables are relative to."""
    tables: dict[str, Any]
    is_stored: bool = False
    """Whether the tables are from a run folder or a checkpoint, so that a run has used them."""

    def has(self, key: Key) -> bool:
        return value_at(self.tables, key) is not None


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]


def value_at(tables: Any, key: str | Key, default: Any = None) -> Any:
    """Return the value of a key such as "train.steps" in nested tables, or else `default`."""
    for part in key.split(".") if isinstance(key, str) else key:
        if not (isinstance(tables, dict) and part in tables):
            return default
        tables = tables[part]
    return tables


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string in nested tables and lists."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
    elif isinstance(value, str):
        yield value


def shipped_recipes() -> dict[str, Path]:
    return dict(sorted((file.stem, file) for file in SHIPPED.glob("*.toml")))


def locate(recipe: str | Path, folder: Path = Path()) -> Path:
    """Find a recipe's file, given its path or the name of a shipped recipe."""
    path = folder / expanduser(recipe)
    shipped = shipped_recipes()
    try:
        if path.exists() and not path.is_dir():
            return path
        if str(recipe) in shipped:
            return shipped[str(recipe)]
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a recipe's .toml file.")
    except (OSError, ValueError) as error:
        raise InputError(f"The recipe {str(path)[:200]!r} cannot be read: {error}") from error
    beside = [str(Path(recipe).parent / file.name) for file in path.parent.glob("*.toml")]
    if match := nearest(str(recipe), [*beside, *shipped]):
        raise InputError(f"There is no recipe {path}. Did you mean `{match}`?")
    raise InputError(
        f"There is no recipe {path}. Name a .toml file, or a shipped recipe: {', '.join(shipped)}."
    )


def read_files(path: Path) -> list[Source]:
    """Read a recipe file and the files that it extends. The base of them all comes first."""
    sources: list[Source] = []
    seen = set()
    while True:
        seen.add(path.resolve())
        tables = read_toml(path)
        check_backslashes(tables, str(path), path.parent)
        parent = tables.pop("extends", False)
        sources.insert(0, Source(str(path), path.parent, tables))
        if parent is False:
            return sources
        try:
            if not isinstance(parent, str):
                raise InputError('It must be text, such as "cartpole" or "base.toml".')
            following = locate(parent, path.parent)
            if following.resolve() in seen or len(sources) > MAX_EXTENDS:
                raise InputError(
                    f"Recipes must not extend one another in a circle, or over {MAX_EXTENDS} deep."
                )
        except InputError as error:
            raise InputError(f"{path}: extends: {error}") from error
        path = following


def read_toml(path: Path) -> dict[str, Any]:
    """Read one file's tables, within the limits on a recipe's size and nesting."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is too large: a recipe may have at most {MAX_BYTES:,} bytes.")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from error
    try:
        return _plain(parse_toml(text), str(path))
    except TooDeep:
        raise _too_deep(str(path)) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {_explain(error, text)}") from error


def _explain(error: ValueError, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()[:120]
    if "overwrite" in str(error) or "twice" in str(error):
        advice = "Write each key and each [table] only once."
    elif "\\" in line:
        advice = "Write a path with forward slashes, or in 'single quotes'."
    else:
        advice = (
            'Write `key = value`, with text in "straight quotes" and true or false in lower case.'
        )
    return f"{error}\n    {line}\n{advice}"


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Parse `--set KEY=VALUE`. A value that is not valid TOML is taken as a string."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals and text):
        raise InputError(f"--set {assignment}: write KEY=VALUE, as in --set train.steps=50000.")
    try:
        (value,) = parse_toml(f"value = {text}").values()
    except ValueError as error:
        if text[0] in "[{":
            if isinstance(error, TooDeep):
                raise _too_deep(f"--set {key}") from None
            raise InputError(
                f"--set {assignment}: this is not a TOML list or table. Write it as [64, 64] or "
                '{ name = "text" }, and put the whole argument in quotes for the shell.'
            ) from error
        if re.fullmatch(r"-?(\.\d+|\d+\.)(e-?\d+)?", text):  # TOML wants digits on both sides
            return key, float(text)
        value = {"True": True, "False": False}.get(text, text)
    return key, value


def from_overrides(overrides: Mapping[str, Any], label: str) -> Source:
    """Make a source from dotted keys and their values."""
    tables: dict[str, Any] = {}
    for key, value in overrides.items():
        *parents, name = key.split(".")
        if len(parents) >= MAX_NESTING:
            raise _too_deep(label)
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                hint = f", such as `{parent}.kind`" if parent == parents[0] else ""
                raise InputError(
                    f"{label}: `{parent}` is given both a value and the key `{key}`. "
                    f"Set either the whole of it, or only its keys{hint}."
                )
        merge(table, {name: _plain(value, label)})
    check_backslashes(tables, label, Path())
    return Source(label, Path(), tables)


def from_tables(tables: Mapping[str, Any]) -> list[Source]:
    """Make the sources of a recipe given as a dict, preceded by the files that it extends."""
    source = from_overrides(tables, "the recipe")
    parent = source.tables.pop("extends", False)
    return [*(read_files(locate(str(parent))) if parent else []), source]


def merge(base: dict[str, Any], changes: dict[str, Any]) -> None:
    """Merge `changes` into `base`. Tables merge key by key, and other values are replaced."""
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merge(base[key], value)
        else:
            base[key] = deepcopy(value)


def _plain(value: Any, label: str, depth: int = 0) -> Any:
    """Copy a value, converting it to types that both TOML and JSON can hold."""
    if depth > MAX_NESTING:
        raise _too_deep(label)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, label, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, label, depth + 1) for item in value]
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Path):
        return str(value)
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    if callable(value) and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"  # such as a class in a notebook
    fix = "Use text in quotes, a number, a list, a table, true, or false to turn a setting off."
    if isinstance(value, Callback) or (isinstance(value, type) and issubclass(value, Callback)):
        fix = "Pass an instance of the callback in `qtool.train(..., callbacks=[...])`."
    elif callable(value):
        fix = "A class or a function must be defined at the top level of a module."
    raise InputError(f"{label}: a recipe cannot hold {value!r}. {fix}")


def _too_deep(label: str) -> InputError:
    return InputError(f"{label} nests tables or lists deeper than the limit of {MAX_NESTING}.")
