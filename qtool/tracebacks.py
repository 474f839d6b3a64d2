"""Describing an unexpected exception by its origin, without a whole traceback."""

import sysconfig
import traceback
from pathlib import Path

from qtool.errors import QtoolError

_LIBRARIES = [
    Path(__file__).resolve().parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")),
]


def describe(error: BaseException) -> str:
    """Return the message and, unless it is qtool's own, the last line of user code that ran."""
    if isinstance(error, QtoolError):
        return str(error)
    lines = [f"{type(error).__name__}: {error}"]
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if _is_the_users(frame.filename)]
    if isinstance(error, OSError) and not theirs:
        return f"{lines[0]}. Check that the disk has room and that the folder can be written."
    if not isinstance(error, SyntaxError):  # its own text has the place
        frame = (theirs or frames)[-1]
        lines += [f"  in {frame.filename}, line {frame.lineno}", f"    {frame.line}"]
    return "\n".join([*lines, "Set QTOOL_TRACEBACK=1 to see the whole traceback."])


def is_from_the_user(error: BaseException) -> bool:
    return any(_is_the_users(f.filename) for f in traceback.extract_tb(error.__traceback__))


def _is_the_users(filename: str) -> bool:
    path = Path(filename)
    is_library = any(path.is_relative_to(folder) for folder in _LIBRARIES)
    return path.is_file() and not is_library and "qtool_plugins" not in path.parts
