"""Checking for optional packages, and naming the command that installs them."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from qtool.errors import MissingPackage


def require_packages(needed_by: str, packages: Mapping[str, str]) -> None:
    """Raise an `InputError` with the command that installs the missing packages.

    `packages` gives each module's name for pip, as in {"ale_py": "ale-py"}.
    """
    if missing := [package for module, package in packages.items() if not find_spec(module)]:
        extra = _extra_with(missing[0])
        raise MissingPackage(
            f"{needed_by} needs {', '.join(missing)}"
            + (f", from the `{extra}` extra" if extra else "")
            + f". Run: {pip('install', *missing)}"
        )


def release_of(version: object) -> list[int]:
    """Return a version's major and minor number."""
    return [int(number) for number in re.findall(r"\d{1,9}", str(version))[:2]]


def pip(*words: str) -> str:
    """Write a pip command for this Python, whose pip is on PATH only if its venv is active."""
    found = shutil.which("pip")
    is_ours = found and Path(found).parent == Path(sys.executable).parent
    return shell_line(*(["pip"] if is_ours else [sys.executable, "-m", "pip"]), *words)


def command_line(name: str, path: Path, *flags: str) -> str:
    """Return a qtool command that takes a path, quoted for this system's shell."""
    place = f".{os.sep}{path}" if str(path)[0] == "-" else str(path)
    return shell_line(*_program(), *name.split(), place, *flags)


def _program() -> list[str]:
    """Return the words that start qtool. An inactive virtual environment is not on PATH."""
    started_as, on_path = Path(sys.argv[0]), shutil.which("qtool")
    if started_as.stem == "qtool":
        is_on_path = on_path and Path(on_path).resolve().parent == started_as.resolve().parent
        return ["qtool" if is_on_path else sys.argv[0]]
    return ["qtool"] if on_path else [sys.executable, "-m", "qtool"]


def shell_line(*words: str) -> str:
    return powershell_line(*words) if os.name == "nt" else shlex.join(words)


def powershell_line(*words: str) -> str:
    """Quote a command for PowerShell. With double quotes, the arguments suit cmd too."""

    def quoted(word: str) -> str:
        if re.fullmatch(r"[\w.:=/\\+-]+", word):
            return word
        if re.search(r'["$`]|\\$|^$', word):
            return "'" + word.replace("'", "''") + "'"
        return f'"{word}"'

    return "& " * (quoted(words[0]) != words[0]) + " ".join(map(quoted, words))


def _extra_with(package: str) -> str | None:
    for requirement in requires("qtool") or ():
        found = re.fullmatch(r"([\w.\[\]-]+).*extra == .(\w+).", requirement)
        if found and found[1].lower() == package.lower() and found[2] not in ("all", "dev"):
            return found[2]
    return None
