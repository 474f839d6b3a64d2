"""qtool's errors and warnings, and putting any exception into a short message."""

import errno
import re
import sysconfig
import traceback
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_LIBRARIES = [
    Path(__file__).resolve().parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")),
]
# C0 and C1 controls except the tab and the line break, and those that set the text's direction
CONTROLS = re.compile(
    r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"
)
_FIXES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Check that the disk has room."),
    errno.EFBIG: "The disk, or a limit on this process, allows no file so large.",
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM), "Check its permissions, and that no other program has it open."
    ),
    errno.EROFS: "Choose a folder that can be written.",
}


class QtoolError(Exception):
    """A failure whose message gives the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(QtoolError):
    """A recipe, flag or file is wrong. The command line exits with status 2."""


class MissingPackage(InputError):
    """An optional package is needed."""


class RunError(QtoolError):
    """A run that had started cannot go on. The command line exits with status 1."""


class Diverged(RunError):
    """The loss or a weight is not finite, so the weights are not worth saving."""


class QtoolWarning(UserWarning):
    """Something that the user should know, and that does not stop the work."""


def warn(message: str) -> None:
    """Issue a `QtoolWarning`, which the command line shows as one line."""
    warnings.warn(printable(message), QtoolWarning, stacklevel=2)


def printable(text: str) -> str:
    """Write the characters that a terminal would obey as escapes, such as `\\x1b`."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write a sentence that offers the nearest choice, or else all of them."""
    names = sorted(choices)
    if match := nearest(word, names):
        return f"Did you mean `{match}`?"
    return f"Choose from: {', '.join(names)}." if names else ""


def describe_error(error: BaseException) -> str:
    """Return the message and, unless it is qtool's own, the last line of user code that ran."""
    if isinstance(error, QtoolError):
        return str(error)
    lines = [f"{type(error).__name__}: {error}"]
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if _is_the_users(frame.filename)]
    if isinstance(error, OSError) and error.errno in _FIXES and not theirs:
        return f"{lines[0]}. {_FIXES[error.errno]}"
    if frames and not isinstance(error, SyntaxError):  # its own text has the place
        frame = (theirs or frames)[-1]
        lines += [f"  in {frame.filename}, line {frame.lineno}", f"    {frame.line}"]
    return "\n".join([*lines, "Set QTOOL_TRACEBACK=1 to see the whole traceback."])


def _is_the_users(filename: str) -> bool:
    path = Path(filename)
    is_library = any(path.is_relative_to(folder) for folder in _LIBRARIES)
    return path.is_file() and not is_library and "qtool_plugins" not in path.parts
