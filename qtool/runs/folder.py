"""The run folder: its files, its lock, and the checks before it is used."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.runs import formats
from qtool.runs.atomic import replacing, writing


class RunFolder:
    """The paths of a run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.origin = Path(os.path.realpath(path))
        """Where the folder was when the recipe's paths were resolved."""
        self.recipe = path / "recipe.toml"
        self.manifest = path / "run.json"
        self.episodes = path / "episodes.csv"
        self.progress = path / "progress.csv"
        self.evaluations = path / "evaluations.csv"
        self.values = path / "values.csv"
        self.map = path / "map.csv"
        self.events = path / "tensorboard"
        self.best = path / "best.keras"
        self.last = path / "last.keras"
        self.numbered = path / "checkpoints"
        self.state = path / "state"

    def check_is_free(self) -> None:
        """Refuse a folder that has any of a run's files, or that cannot be made."""
        try:
            own = (file for file in vars(self).values() if file not in (self.path, self.origin))
            files = [file for file in own if file.exists()]
            nearest = next(p for p in (self.path, *self.path.parents, Path()) if p.exists())
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        if files:
            raise InputError(
                f"{self.path} already holds a run's {files[0].name}, and a run is never "
                "overwritten. Choose another folder with --out, or go on with `qtool resume`."
            )
        if not nearest.is_dir():
            raise self._unwritable(f"{nearest} is a file")
        if not os.access(nearest, os.W_OK):
            raise self._unwritable(f"{nearest} is read-only")

    def check_is_a_run(self) -> None:
        """Refuse a folder that `qtool train` did not make, or that a newer qtool did."""
        if not self.recipe.is_file():
            raise InputError(
                f"{self.path} is no run folder: it has no {self.recipe.name}. "
                "Name the folder that `qtool train` wrote to."
            )
        try:
            if self.manifest.exists():
                stored = json.loads(self.manifest.read_bytes())["format"]
                formats.refuse_if_newer(self.path, stored, formats.RUN_FOLDER)
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(
                f"{self.manifest} is damaged. Copy the whole run folder again, "
                "or begin a new run with `qtool train`."
            ) from error

    @contextmanager
    def locked(self, wait_seconds: float = 0) -> Iterator[None]:
        """Lock the folder against other processes. The lock is released even if this one dies."""
        from filelock import FileLock, Timeout  # here, as importing it would slow down `--help`

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=wait_seconds)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Stop it, or wait until it ends."
            ) from None
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        try:
            yield
        finally:
            lock.release()

    def write_recipe(self, text: str) -> None:
        with replacing(self.recipe) as partial:
            partial.write_text(text, encoding="utf-8", newline="\n")

    def write_manifest(self, content: dict[str, Any]) -> None:
        with replacing(self.manifest) as partial:
            stored = {"format": formats.RUN_FOLDER, "origin": str(self.origin), **content}
            text = json.dumps(stored, indent=2, allow_nan=False)
            partial.write_text(f"{text}\n", encoding="utf-8")

    def stop_reason(self) -> str | None:
        """Return why the run last ended, or None if it was killed or failed."""
        stored = json.loads(self.manifest.read_bytes()) if self.manifest.exists() else {}
        return stored.get("result", {}).get("stop_reason")

    def keep_last(self, step: int, *, keep: int) -> None:
        """Give last.keras a numbered copy, and delete all but the newest `keep` of those."""
        with writing(self.numbered):
            self.numbered.mkdir(exist_ok=True)
            _copy(self.last, self.numbered / f"step-{step:012}.keras")
            for old in sorted(self.numbered.glob("step-*.keras"))[:-keep]:
                old.unlink()

    def make_last_the_best(self) -> None:
        _copy(self.last, self.best)

    def _unwritable(self, reason: str | None) -> InputError:
        return InputError(
            f"The folder {self.path} cannot be written: {reason}. "
            "Make it writable, or use another place."
        )


def make_next_free(name: str) -> RunFolder:
    """Create the first of runs/NAME, runs/NAME-2, runs/NAME-3, ... that does not exist."""
    for number in count(1):
        folder = RunFolder(Path("runs", name if number == 1 else f"{name}-{number}"))
        try:
            folder.path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError:
            pass  # locking it fails too, and says why
        break
    return folder


def _copy(source: Path, destination: Path) -> None:
    with replacing(destination) as partial:
        shutil.copyfile(source, partial)
