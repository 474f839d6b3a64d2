"""Imports a user's file as if it were run in its own folder."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from qtool.errors import InputError

ROOT_VARIABLE = "QTOOL_FILES_ROOT"
"""On a cluster's worker, the folder that stands for the root of the user's disk."""

imported: dict[Path, ModuleType] = {}
"""The user's files that have been imported, oldest first."""
_roots: set[Path] = set()


def below(root: Path, path: Path) -> Path:
    return root.joinpath(*path.parts[1:])


def on_this_machine(path: Path) -> Path:
    """Map a path on the user's machine, as recipes store it, to its copy on a cluster's worker."""
    root = os.environ.get(ROOT_VARIABLE)
    return below(Path(root), path) if root else path


def packages_and_root(path: Path) -> tuple[list[Path], Path]:
    """Return the packages that enclose a file, innermost first, and the folder above them."""
    packages = list(takewhile(lambda up: (up / "__init__.py").is_file(), path.parents))
    return packages, (packages[-1] if packages else path).parent


def import_file(path: Path) -> ModuleType:
    path = on_this_machine(path)
    if path not in imported:
        if not path.is_file():
            raise InputError(
                f"There is no file {path}. A path in a recipe is relative to the recipe. "
                "If the file has moved, give its new place with --set."
            )
        packages, root = packages_and_root(path)
        parts = path.with_suffix("").relative_to(root).parts
        with _first_on_sys_path(path.parent), _first_on_sys_path(root):
            if packages and all(map(str.isidentifier, parts)) and _folder_of(parts[0]) == root:
                imported[path] = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            else:
                imported[path] = _import_standalone(path)
    return imported[path]


def is_installed(module: str) -> bool:
    """Return whether a module is installed, and not merely beside one of the user's files."""
    return _folder_of(module) not in {None, *_roots}


def _folder_of(module: str) -> Path | None:
    """Return the folder in which Python finds a top-level module or package."""
    if not (spec := importlib.util.find_spec(module)):
        return None
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).resolve().parent


def _import_standalone(path: Path) -> ModuleType:
    # Named by its whole path, so that a file called `random.py` replaces no other module.
    name = f"_qtool_user_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _first_on_sys_path(folder: Path) -> Iterator[None]:
    """Put a folder first on `sys.path`, and afterwards last, where it hides no library."""
    _unload_clashing_modules(folder)
    _roots.add(folder)
    for place in (str(folder), str(Path.cwd())):
        if place not in sys.path:
            sys.path.append(place)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _unload_clashing_modules(folder: Path) -> None:
    """Unload other projects' modules, such as `config`, whose names this folder also uses."""
    for name, module in list(sys.modules.items()) if _roots - {folder} else ():
        top = name.partition(".")[0]
        if (folder / f"{top}.py").is_file() or (folder / top).is_dir():
            file = Path(getattr(module, "__file__", None) or "")
            places = (root / own for root in _roots - {folder} for own in (top, f"{top}.py"))
            if any(map(file.is_relative_to, places)):
                del sys.modules[name]
