"""Options that name a user's code: `file.py:Name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from qtool.errors import InputError, suggest
from qtool.plugin.options import Surroundings

_PREFIX = "_qtool_user_"


def names_a_file(reference: Any) -> bool:
    return isinstance(reference, str) and reference.rpartition(":")[0].endswith(".py")


def anchor(reference: str, folder: Path) -> str:
    """With the path of its file, if it has one, made absolute."""
    if reference.endswith(".py"):
        raise ValueError(f'must also name what to use from the file, as in "{reference}:MyClass"')
    if not names_a_file(reference):
        return reference
    file, _, name = reference.rpartition(":")
    return f"{(folder / Path(file).expanduser()).resolve()}:{name}"


def _anchor(reference: str, info: ValidationInfo) -> str:
    return anchor(reference, (info.context or Surroundings()).folder_of(reference))


Reference = Annotated[str, AfterValidator(_anchor)]
"""Text in which the path of a `file.py:Name` is relative to the recipe that wrote it."""


def _absolute(path: str, info: ValidationInfo) -> str:
    folder = (info.context or Surroundings()).folder_of(path)
    return str((folder / Path(path).expanduser()).resolve())


FilePath = Annotated[str, AfterValidator(_absolute)]
"""A path that is relative to the recipe that wrote it."""


def import_reference(reference: str) -> Any:
    """The object that a reference names."""
    place, _, name = reference.rpartition(":")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not hasattr(module, name):
        public = [attribute for attribute in vars(module) if not attribute.startswith("_")]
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


def is_imported(reference: str) -> bool:
    """Whether the file of a `file.py:Name` has run already."""
    return _module_name(Path(reference.rpartition(":")[0])) in sys.modules


def users_modules() -> list[ModuleType]:
    """The files that have been imported, oldest first."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]


def _module_name(path: Path) -> str:
    # From its whole path, so that a file called `random.py` replaces no other module.
    return _PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:16]


def _import_file(path: Path) -> ModuleType:
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(
            f"There is no file {path}. A path in a recipe is relative to the recipe. "
            "If the file has moved, give its new place with --set."
        )
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
