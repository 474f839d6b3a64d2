"""The user's files that a job needs on another machine."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.plugin.references import names_a_file
from qtool.runs import checkpoint

MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000


def code_of(tables: dict[str, Any]) -> list[Path]:
    """The files that a recipe names, and the modules beside them that they import."""
    files = set()
    for reference in filter(names_a_file, _texts(tables)):
        path = Path(reference.rpartition(":")[0])
        if path.is_absolute() and path.is_file():
            files |= _with_imports(path)
    return sorted(files)


def pack(tables: dict[str, Any], more: Sequence[Path]) -> dict[str, bytes]:
    """Contents by absolute path: the code, a checkpoint to start from, and `more`."""
    files, size = dict[str, bytes](), 0
    if start := tables["train"].get("init_from"):
        more = [*more, checkpoint.locate(start)]
    for path in (file for place in [*code_of(tables), *more] for file in _files_in(place)):
        size += path.stat().st_size
        if size > MAX_BYTES or len(files) >= MAX_FILES:
            raise InputError(
                f"With {path}, the files to send pass the limit of {MAX_BYTES >> 20} MiB or "
                f"{MAX_FILES:,} files. Put large data on the workers, and name its path there."
            )
        files[str(path)] = path.read_bytes()
    return files


def _files_in(place: Path) -> Iterator[Path]:
    if not place.exists():
        raise InputError(f"--send {place}: there is no such file or folder.")
    place = place.resolve()
    return (
        (path for path in place.rglob("*") if path.is_file()) if place.is_dir() else iter([place])
    )


def _with_imports(path: Path) -> set[Path]:
    packages = list(takewhile(lambda up: (up / "__init__.py").is_file(), path.parents))
    root = (packages[-1] if packages else path).parent
    finder = ModuleFinder([str(path.parent), str(root)])
    with suppress(ImportError, SyntaxError):  # running it will show the fault
        if packages:
            finder.import_hook(".".join(path.with_suffix("").relative_to(root).parts))
        else:
            finder.run_script(str(path))
    found = (getattr(module, "__file__", None) for module in finder.modules.values())
    return {path, *map(Path, filter(None, found))}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
