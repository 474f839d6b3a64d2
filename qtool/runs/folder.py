"""The run folder: its files, and the checks before it is used."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.runs import formats
from qtool.runs.atomic import explain, replacing, writing
from qtool.runs.lock import FolderLock, current_path


class RunFolder:
    """The paths of a run's files."""

    def __init__(self, path: Path) -> None:
        self.origin = Path(os.path.realpath(path))
        """Where the folder was when the recipe's paths were resolved."""
        self._set_paths(path)

    def _set_paths(self, path: Path) -> None:
        self.path = path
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

    def follow(self) -> bool:
        """Update the paths if a running run's folder has moved, and return whether it has."""
        has_moved = (now := current_path(self.path)) != self.path
        self._set_paths(now)
        return has_moved

    def files(self) -> list[Path]:
        """Return those of a run's files that exist."""
        own = (file for name, file in vars(self).items() if name not in ("path", "origin"))
        return [file for file in own if file.exists() or file.is_symlink()]

    def check_is_free(self) -> None:
        """Refuse a folder that has any of a run's files, or that cannot be made."""
        try:
            files = self.files()
            nearest = next(p for p in (self.path, *self.path.parents, Path()) if p.exists())
        except OSError as error:
            raise self._unwritable(explain(error)) from error
        if files:
            raise InputError(
                f"{self.path} already holds a run's {files[0].name}, and a run is never "
                "overwritten. Choose another folder with --out, or go on with `qtool resume`."
            )
        if not nearest.is_dir():
            raise self._unwritable(f"{nearest} is a file. Use another place.")
        if not os.access(nearest, os.W_OK):
            raise self._unwritable(f"{nearest} is read-only. Make it writable, or use another.")

    def check_is_a_run(self) -> None:
        """Refuse a folder that `qtool train` did not make, or that a newer qtool did."""
        if not os.path.isfile(self.recipe):
            raise InputError(
                f"{self.path} is no run folder: it has no {self.recipe.name}. "
                "Name the folder that `qtool train` wrote to."
            )
        if manifest := self.read_manifest():
            formats.refuse_if_newer(self.path, manifest["format"], formats.RUN_FOLDER)

    @contextmanager
    def locked(self, wait_seconds: float = 0, *, movable: bool = False) -> Iterator[None]:
        """Lock the folder against other processes. If `movable`, `follow` can find it again."""
        try:
            lock = FolderLock(self.path, wait_seconds)
        except OSError as error:
            raise self._unwritable(explain(error)) from error
        try:
            if movable:
                lock.follow()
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

    def read_manifest(self) -> dict[str, Any] | None:
        """Return the content of run.json, or None if it is missing or damaged."""
        try:
            stored = json.loads(self.manifest.read_bytes())
            return stored if isinstance(stored["format"], int) else None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None

    def stop_reason(self) -> str | None:
        """Return why the run last ended, or None if it was killed or failed."""
        result = (self.read_manifest() or {}).get("result")
        return result.get("stop_reason") if isinstance(result, dict) else None

    def numbered_at(self, step: int) -> Path:
        return self.numbered / f"step-{step:012}.keras"

    def keep_last(self, step: int, *, keep: int) -> None:
        """Give last.keras a numbered copy, and delete all but `keep` of those up to this step."""
        with writing(self.numbered):
            self.numbered.mkdir(exist_ok=True)
            copy_file(self.last, new := self.numbered_at(step))
            ours = (
                f for f in self.numbered.iterdir() if re.fullmatch(r"step-\d{12}\.keras", f.name)
            )
            for old in sorted(file for file in ours if file <= new)[:-keep]:
                with suppress(PermissionError):  # it is open, on Windows; the next save tries again
                    old.unlink()

    def make_last_the_best(self) -> None:
        copy_file(self.last, self.best)

    def _unwritable(self, explanation: str) -> InputError:
        return InputError(f"The folder {self.path} cannot be written: {explanation}")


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


def copy_file(source: Path, destination: Path) -> None:
    with replacing(destination) as partial:
        shutil.copyfile(source, partial)


def keep_a_copy(path: Path) -> Path:
    """Copy a file that is about to be replaced to the first free NAME.old-N.SUFFIX beside it."""
    names = (path.with_stem(f"{path.stem}.old-{number}") for number in count(1))
    copy_file(path, free := next(name for name in names if not os.path.lexists(name)))
    return free
