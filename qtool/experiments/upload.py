"""Find the user's files that a job needs on another machine."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.plugin.references import names_a_file, packages_and_root
from qtool.recipe.sources import strings_in
from qtool.runs import checkpoint

MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000


def code_of(tables: dict[str, Any]) -> list[Path]:
    """Return the Python files that a recipe names, and the local modules that they import."""
    files = set()
    for reference in filter(names_a_file, strings_in(tables)):
        path = Path(reference.rpartition(":")[0])
        if path.is_absolute() and path.is_file():
            files |= _with_imports(path)
    return sorted(files)


def pack(tables: dict[str, Any], more: Sequence[Path]) -> dict[str, bytes]:
    """Read the recipe's code, checkpoint and dataset, and the paths in `more`, by absolute path."""
    files, size = dict[str, bytes](), 0
    if start := tables["train"].get("init_from"):
        more = [*more, checkpoint.locate(start)]
    if dataset := tables["train"].get("demonstrations"):
        more = [*more, Path(dataset)]
    for path in (file for place in [*code_of(tables), *more] for file in _files_in(place)):
        size += path.stat().st_size
        if size > MAX_BYTES or len(files) >= MAX_FILES:
            raise InputError(
                f"With {path}, the files to send exceed the limit of {MAX_BYTES >> 20} MiB or "
                f"{MAX_FILES:,} files. Put large data on the workers, and name its path there."
            )
        files[str(path)] = path.read_bytes()
    return files


def _files_in(place: Path) -> Iterator[Path]:
    if not place.exists():
        raise InputError(f"--send {place}: there is no such file or folder.")
    place = Path(os.path.normpath(place.absolute()))  # a symlink is sent as its target's contents
    yield from filter(Path.is_file, place.rglob("*")) if place.is_dir() else [place]


def _with_imports(path: Path) -> set[Path]:
    packages, root = packages_and_root(path)
    roots = {path.parent, root}
    found, waiting = set(), [path, *(package / "__init__.py" for package in packages)]
    while waiting:
        if (file := waiting.pop()) in found or not file.is_file():
            continue
        found.add(file)
        for level, name in _modules_named_in(file):
            for place in file.parents[level - 1 : level] if level else roots:
                for part in filter(None, name.split(".")):
                    waiting += [place / f"{part}.py", (place := place / part) / "__init__.py"]
    return found


def _modules_named_in(file: Path) -> Iterator[tuple[int, str]]:
    """Yield (relative level, name) of each import, and of each entry point such as "a.b:Name"."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # importing the file will report the error
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module or ''}.{alias.name}") for alias in names)
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]{1,200}:\w+", text):
                yield 0, text.partition(":")[0]
