"""Options that name a user's code: `file.py:Name` or `package.module:name`."""

import importlib
from os.path import expanduser
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator, ValidationInfo

from qtool.errors import InputError, suggest
from qtool.plugin.options import ValidationContext
from qtool.plugin.user_files import import_file, is_installed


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
    module = import_file(Path(place)) if place.endswith(".py") else _import_module(place)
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
