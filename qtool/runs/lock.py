"""Locking a folder against other processes, and following it if it is moved while locked."""

import os
import secrets
import threading
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import psutil

from qtool.errors import InputError, warn

_followed: dict[Path, "FolderLock"] = {}
"""The locks that follow their folder, by each path that it has had."""


def current_path(folder: Path) -> Path:
    """Return where a folder is now. Only a locked one that is followed can have moved."""
    return lock.find_folder() if (lock := _followed.get(folder)) else folder


class FolderLock:
    """A lock that is released even if its process dies.

    Its holder keeps an empty file open in the folder, whose name has the process id. That file
    tells the folder from another that takes its name, and the system knows where it is.
    """

    _path: Path
    _resolved: Path

    def __init__(self, path: Path, wait_seconds: float = 0) -> None:
        self._marker = f".writer-{os.getpid()}-{secrets.token_hex(4)}"
        self._held, self._finding = ExitStack(), threading.Lock()
        self._acquire(path, wait_seconds)

    def follow(self) -> None:
        _followed[self._path] = self

    def release(self) -> None:
        for path in [path for path, lock in _followed.items() if lock is self]:
            del _followed[path]
        self._held.close()
        with suppress(OSError):
            (self._path / self._marker).unlink()

    def find_folder(self) -> Path:
        """Return the folder's path. A folder that was deleted is made again."""
        with self._finding, suppress(OSError, InputError):  # the write that follows says why
            if not (self._path / self._marker).exists():
                self._find_or_make_again()
                self.follow()
        return self._path

    def _find_or_make_again(self) -> None:
        old = self._path
        for file in (Path(opened.path) for opened in psutil.Process().open_files()):
            if file.name == self._marker:
                self._path = file.parent
                if self._path != self._resolved:  # else only the working directory has changed
                    warn(f"{old} was renamed or moved to {self._path}. The run goes on there.")
                self._resolved = self._path
                return
        places = (old if n == 1 else Path(f"{self._resolved}-{n}") for n in count(1))
        self._acquire(next(p for p in places if not (p.exists() and any(p.iterdir()))))
        warn(f"{old} was deleted, or moved to another disk. The run goes on in {self._path}.")

    def _acquire(self, path: Path, wait_seconds: float = 0) -> None:
        from filelock import FileLock, Timeout  # here, as importing it would slow down `--help`

        path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(path / ".lock", wait_seconds, thread_local=False))
            except Timeout:
                ids = "".join(f" (process {file.name.split('-')[1]})" for file in _markers(path))
                raise InputError(
                    f"Another process is writing to {path}{ids}. Stop it, or wait until it ends."
                ) from None
            for of_a_killed_process in _markers(path):
                of_a_killed_process.unlink()
            held.enter_context((path / self._marker).open("wb"))
            self._held.push(held.pop_all())
        self._path, self._resolved = path, path.resolve()


def _markers(folder: Path) -> list[Path]:
    return list(folder.glob(".writer-[0-9]*-????????"))
