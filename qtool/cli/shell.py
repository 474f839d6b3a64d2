"""Commands for the user to type next."""

import os
import shutil
import sys
from pathlib import Path

from qtool.extras import shell_line


def command_line(name: str, path: Path, *flags: str) -> str:
    """A qtool command on a path, quoted for this system's shell."""
    place = f".{os.sep}{path}" if str(path)[0] == "-" else str(path)
    return shell_line(*_program(), *name.split(), place, *flags)


def _program() -> list[str]:
    """How this user can start qtool: a virtual environment that is not active is not on PATH."""
    started_as, on_path = Path(sys.argv[0]), shutil.which("qtool")
    if started_as.stem == "qtool":
        is_on_path = on_path and Path(on_path).resolve().parent == started_as.resolve().parent
        return ["qtool" if is_on_path else sys.argv[0]]
    return ["qtool"] if on_path else [sys.executable, "-m", "qtool"]
