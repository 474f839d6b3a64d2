"""Finds and imports the user's code that a recipe names as `file.py:Name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from os.path import expanduser
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from qtool.errors import InputError, suggest
from qtool.plugin.options import ValidationContext

ROOT_VARIABLE = "QTOOL_FILES_ROOT"
"""The environment variable that names the folder where a cluster's worker has the user's files."""

imported: dict[Path, ModuleType] = {}
"""The user's files that have been imported, oldest first."""
_roots: set[Path] = set()


class _Given(dict[str, Any]):
    """The objects that were passed from Python, and have no name to be imported by."""

    PLACE = "__given__"

    def add(self, name: str, value: Any) -> str:
        """Keep an object for the life of the process, and return a reference to it."""
        # Random, so that another process's reference cannot find a different object here.
        self[reference := f"{self.PLACE}.x{secrets.token_hex(4)}:{name}"] = value
        return reference


GIVEN = _Given()


def is_in_this_process_only(reference: str) -> bool:
    return reference.startswith(("__main__:", GIVEN.PLACE))


def below(root: Path, path: Path) -> Path:
    """Move an absolute path under `root`: /a/b becomes root/a/b."""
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
    """Import a user's file once, as if it were run in its own folder."""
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


def names_a_file(reference: Any) -> bool:
    return isinstance(reference, str) and reference.rpartition(":")[0].endswith(".py")


def anchor(reference: str, folder: Path) -> str:
    """Make the path in a "file.py:Name" absolute, taking it as relative to the folder."""
    if reference.endswith(".py"):
        raise ValueError(f'must also name what to use from the file, as in "{reference}:MyClass"')
    place, _, name = reference.rpartition(":")
    if names_a_file(reference):
        return f"{(folder / expanduser(place)).resolve()}:{name}"
    parts = place.split(".")
    if all(map(str.isidentifier, parts)):  # a module that is not installed may be in the folder
        module = folder.joinpath(*parts)
        for file in (module.with_suffix(".py"), module / "__init__.py"):
            if file.is_file() and not is_installed(parts[0]):
                return f"{file.resolve()}:{name}"
    return reference


def _anchor(reference: str, info: ValidationInfo) -> str:
    return anchor(reference, (info.context or ValidationContext()).folder_of(reference))


Reference = Annotated[str, AfterValidator(_anchor)]
"""A string that may be a "file.py:Name", whose path is relative to the recipe that wrote it."""


def _absolute(path: str, info: ValidationInfo) -> str:
    folder = (info.context or ValidationContext()).folder_of(path)
    return str((folder / expanduser(path)).resolve())


FilePath = Annotated[str, AfterValidator(_absolute)]
"""A path that is relative to the recipe that wrote it."""


def import_reference(reference: str) -> Any:
    """Import and return the object that a "file.py:Name" or a "module:name" refers to."""
    place, _, name = reference.rpartition(":")
    if place.startswith(GIVEN.PLACE):
        if reference not in GIVEN:
            raise InputError(
                f"`{name}` was passed to qtool.train as an object, which only that process had. "
                'Make it in a function in a file, and set env.id to "my_file.py:my_function".'
            )
        return GIVEN[reference]
    module = import_file(Path(place)) if names_a_file(reference) else _import_module(place)
    if place == "__main__" and not hasattr(module, name):
        raise InputError(
            f"`{name}` was defined in the script or notebook that began the run. "
            f'Define it here too, or put it in a file and write "my_file.py:{name}".'
        )
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if key[0] != "_" and callable(value)]
        raise InputError(f"{place} has no `{name}`. {suggest(name, public)}")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(
            f"The module `{name}` cannot be imported ({error}). "
            'Install it, or name its file, as in "my_file.py:Name".'
        ) from error
