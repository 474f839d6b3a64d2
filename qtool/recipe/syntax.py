"""Guards against two pitfalls of TOML: long dotted keys, and backslashes in a path."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from qtool.errors import InputError

MAX_NESTING = 16

# A closing quote is optional, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_NESTING}}}")

_ESCAPES = {"\a": "a", "\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r"}
_ESCAPED = re.compile(f"[{''.join(_ESCAPES)}]")
_KEY_OF_A_PATH = re.compile(r"(^|_)(extends|init_from|path|file|folder|dir|directory|browser)$")
_LOOK_OF_A_PATH = re.compile(r"\A[A-Za-z]:[\a-\r\\]|\.(py(:\w+)?|toml|keras|png|html|exe|bat)\Z")


class TooDeep(ValueError):
    """Tables or lists are nested beyond the limit."""


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, but refuse a long dotted key first: its cost grows with its length squared."""
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("_", text)):
        raise TooDeep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise TooDeep from None


def check_backslashes(value: Any, label: str, folder: Path, key: tuple[str, ...] = ()) -> None:
    """Refuse a Windows path in tables whose `\\t`, `\\n` or the like became one character."""
    if isinstance(value, dict):
        for name, item in value.items():
            check_backslashes(item, label, folder, (*key, name))
    elif isinstance(value, list):
        for item in value:
            check_backslashes(item, label, folder, key)
    elif isinstance(value, str) and (found := _ESCAPED.search(value)):
        written = _ESCAPED.sub(lambda match: "\\" + _ESCAPES[match[0]], value)
        meant = written.replace("\\", "/")
        # An environment's own argument can be any text, so only a file on the disk is evidence.
        seems_a_path = "kwargs" not in key and (
            _KEY_OF_A_PATH.search(key[-1]) or _LOOK_OF_A_PATH.search(value)
        )
        if (seems_a_path or _exists(meant, folder)) and not _exists(value, folder):
            character = {"\t": "a tab", "\n": "a line break"}.get(found[0], "a control character")
            raise InputError(
                f'{label}: {".".join(key)} = "{written[:200]}" has {character} in its path, '
                f"because that is what \\{_ESCAPES[found[0]]} means in double quotes. "
                f'Write forward slashes instead of backslashes: "{meant[:200]}".'
            )


def _exists(text: str, folder: Path) -> bool:
    """Return whether a path, or the file of a "file.py:Name", exists."""
    path = folder / os.path.expanduser(re.sub(r"(?<=\.py):\w+\Z", "", text))
    return os.path.lexists(path)
