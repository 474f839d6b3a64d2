"""Commands for the user to type next."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


def command_line(name: str, path: Path, *flags: str) -> str:
    """A qtool command on a path, quoted for this system's shell."""
    words = [
        *_program(),
        *name.split(),
        f".{os.sep}{path}" if str(path)[0] == "-" else str(path),
        *flags,
    ]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _program() -> list[str]:
    """How this user can start qtool: a virtual environment that is not active is not on PATH."""
    started_as, on_path = Path(sys.argv[0]), shutil.which("qtool")
    if started_as.stem == "qtool":
        is_on_path = on_path and Path(on_path).resolve().parent == started_as.resolve().parent
        return ["qtool" if is_on_path else sys.argv[0]]
    return ["qtool"] if on_path else [sys.executable, "-m", "qtool"]
