"""The run folder."""

import json
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.runs.atomic import replacing

FORMAT = 1


class RunFolder:
    """The paths of a run's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.toml"
        self.manifest = path / "run.json"
        self.episodes = path / "episodes.csv"
        self.progress = path / "progress.csv"
        self.evaluations = path / "evaluations.csv"
        self.best = path / "best.keras"
        self.last = path / "last.keras"
        self.numbered = path / "checkpoints"

    def check_is_free(self) -> None:
        """Refuse a folder that has any of a run's files, or that is no folder."""
        try:
            files = [file for file in vars(self).values() if file != self.path and file.exists()]
            nearest = next(p for p in (self.path, *self.path.parents, Path()) if p.exists())
        except OSError as error:
            raise self._unwritable(error.strerror) from error
        if files:
            raise self._taken(files[0])
        if not nearest.is_dir():
            raise self._unwritable(f"{nearest} is a file")

    def claim(self, recipe_text: str) -> None:
        """Make the folder this run's. Of two runs that try at once, one is refused."""
        self.check_is_free()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.recipe.open("x", encoding="utf-8", newline="\n") as file:
                file.write(recipe_text)
        except FileExistsError:
            raise self._taken(self.recipe) from None
        except OSError as error:
            raise self._unwritable(error.strerror) from error

    def write_manifest(self, content: dict[str, Any]) -> None:
        with replacing(self.manifest) as partial:
            text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False)
            partial.write_text(f"{text}\n", encoding="utf-8")

    def keep_last(self, step: int, *, keep: int) -> None:
        """Give last.keras a numbered copy, and delete all but the newest `keep` of those."""
        self.numbered.mkdir(exist_ok=True)
        _copy(self.last, self.numbered / f"step-{step:012}.keras")
        for old in sorted(self.numbered.glob("step-*.keras"))[:-keep]:
            old.unlink()

    def make_last_the_best(self) -> None:
        _copy(self.last, self.best)

    def _taken(self, file: Path) -> InputError:
        return InputError(
            f"{self.path} already holds a run's {file.name}, and a run is never overwritten. "
            "Choose another folder with --out, or delete this one."
        )

    def _unwritable(self, reason: str | None) -> InputError:
        return InputError(
            f"The run folder {self.path} cannot be written: {reason}. Choose another with --out."
        )


def claim_next_free(name: str, recipe_text: str) -> RunFolder:
    """runs/NAME, or else the first of runs/NAME-2, runs/NAME-3, ... that does not exist."""
    for number in count(1):
        folder = RunFolder(Path("runs", name if number == 1 else f"{name}-{number}"))
        try:
            folder.path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError:
            pass  # claiming it fails too, and says why
        break
    folder.claim(recipe_text)
    return folder


def _copy(source: Path, destination: Path) -> None:
    with replacing(destination) as partial:
        shutil.copyfile(source, partial)
