"""Replacing files atomically, and explaining why a file cannot be written."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool.errors import InputError, RunError

_FIXES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Make room on the disk."),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EBUSY),
        "Close any program that has it open, or make it and its folder writable.",
    ),
    **dict.fromkeys((errno.ENOENT, errno.ESTALE), "Its folder was renamed, moved or deleted."),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "Move away the file that has a folder's name."),
    errno.EISDIR: "Move away the folder that has its name.",
    errno.EROFS: "Make the disk writable, or use another.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.EFBIG: "Use a disk that allows larger files, or raise `ulimit -f`.",
    errno.EMFILE: "Close the files that your code opens, or raise `ulimit -n`.",
    errno.EIO: "Check the disk, and that it is still connected.",
}
_SECONDS_FOR_A_READER = 1
_SECONDS_FOR_A_CHECKPOINT = 20  # `qtool eval` has it open while it builds the model


class WriteError(RunError):
    """A file cannot be written."""


def check_can_write(flag: str, path: Path, *suffixes: str) -> None:
    """Check an output path before the work begins. Its suffix guards files of other types."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} {path}: the name must end in {' or '.join(suffixes)}.")
    if os.path.isdir(path) or not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
        raise InputError(f"{flag} {path}: name a file in a folder that exists and is writable.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure of the disk into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {explain(error)}") from error


def explain(error: OSError) -> str:
    """Return the cause of a failed write and, if one is known, its fix."""
    reason = os.strerror(error.errno) if error.errno else str(error).rstrip(".")
    return f"{reason}. {_FIXES.get(error.errno or 0, '')}".strip()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path. The file there replaces `path` if the block ends without an error."""
    partial = path.with_name(f".partial-{path.name}")  # Keras insists on the suffix
    try:
        with writing(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace(source: Path, target: Path) -> None:
    """Move a file over another. Windows refuses while a reader, or a virus scanner, has it open."""
    seconds = _SECONDS_FOR_A_CHECKPOINT if target.suffix == ".keras" else _SECONDS_FOR_A_READER
    deadline = time.monotonic() + seconds
    while os.name == "nt" and time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.02)
    source.replace(target)


def sync_folder(path: Path) -> None:
    """Flush the folder's entries to the disk, in case the power fails."""
    with suppress(OSError):  # Windows and some network drives cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
