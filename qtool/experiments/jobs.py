"""Jobs, the single runs of an experiment or a study, and the JSON files that record them."""

import csv
import io
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from qtool.errors import InputError
from qtool.experiments.keeping import hash_of
from qtool.recipe.tables import info_objective
from qtool.runs import checkpoint, formats
from qtool.runs.atomic import replacing
from qtool.runs.folder import RunFolder
from qtool.signals import SIGNALS

EXPERIMENT, STUDY = "experiment.json", "study.json"
OUTCOME, OUTPUT = "outcome.json", "output.log"


class Document(BaseModel):
    """A JSON file with a format number: experiment.json, study.json or outcome.json."""

    format: int = formats.EXPERIMENT

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Load the file, or return None if it does not exist."""
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            formats.refuse_if_newer(path, stored["format"], formats.EXPERIMENT)
            return cls.model_validate(stored)
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is damaged. Copy it again, or use another folder.") from error

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_text(json.dumps(self.model_dump(), indent=1) + "\n", encoding="utf-8")


def check_folder_is_for(name: str, folder: Path) -> None:
    """Refuse a folder that another command has written to."""
    commands = {EXPERIMENT: "experiment", STUDY: "tune", "recipe.toml": "train"}
    for other, command in commands.items():
        is_a_run = other != "recipe.toml" or (folder / "run.json").exists()
        if other != name and is_a_run and (folder / other).exists():
            raise InputError(f"{folder} was written by `qtool {command}`. Choose another --out.")


def final_result(folder: Path) -> dict[str, Any] | None:
    """Return the `result` in a run's run.json, or None unless the run has trained to its end."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        result = json.loads(RunFolder(folder).manifest.read_bytes())["result"]
        return None if result["stop_reason"] in SIGNALS else result
    return None


class Outcome(Document):
    """How a job ended: with a score, with an error, or with neither if it was pruned."""

    score: float | None = None
    returns: list[float] = Field(default=[])
    info: dict[str, float] = Field(default={})
    """The mean of each number in the last `info` of the episodes that gave the score."""
    cut_off: int = 0
    """How many of those episodes a time limit cut off."""
    checkpoint: str | None = None
    """A hash of the best.keras that was scored. Older outcomes have none."""
    changes: list[str] = Field(default=[])
    """The keys that `qtool resume` has changed in this run's recipe."""
    error: str | None = None
    has_diverged: bool = False
    warnings: list[str] = Field(default=[])
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    solved_at_step: int | None = None
    solved_at_episode: int | None = None

    @property
    def may_be_retried(self) -> bool:
        """Whether the job failed for a reason that seems unrelated to its settings."""
        return self.error is not None and not self.has_diverged

    def is_stale(self, folder: Path) -> bool:
        """Return whether the run has been trained on, or its best.keras replaced, since.

        Deleting a run's files to save space does not make its outcome stale.
        """
        run, result = RunFolder(folder), final_result(folder)
        if result and result.get("steps") != self.steps:
            return True
        if self.score is None:
            return False
        if result is None and run.manifest.exists():
            return True
        if not run.best.exists():
            return False
        if self.checkpoint or result is None:
            return self.checkpoint not in (None, hash_of(run.best))
        with suppress(InputError):
            return checkpoint.read_description(run.best).steps != result.get("best_step")
        return True


def has_a_stale_outcome(folder: Path) -> bool:
    return (outcome := Outcome.read(folder / OUTCOME)) is not None and outcome.is_stale(folder)


@dataclass(frozen=True, kw_only=True)
class JobProgress:
    """How far a running job is, according to the last row of its progress.csv."""

    steps: int = 0
    done: float = 0.0
    mean_return: float | None = None


OnProgress = Callable[[JobProgress], None]


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run: train or resume, then score best.keras on fresh episodes."""

    name: str
    tables: dict[str, Any]
    """The resolved recipe, with its seed."""
    folder: Path
    episodes: int
    """The number of episodes that the score averages."""
    objective: str = "score"
    """The study's --objective, which decides what `prune_below` is compared with."""
    prune_below: float | None = None
    """Stop the run halfway if `best_by_halfway` is below this."""
    keep_state: bool = True

    @property
    def seed(self) -> int:
        return self.tables["seed"]

    def outcome(self) -> Outcome | None:
        """Read the job's outcome, or return None if it has none or a stale one."""
        outcome = Outcome.read(self.folder / OUTCOME)
        return None if outcome is None or outcome.is_stale(self.folder) else outcome

    def failure(self, error: str, *, has_diverged: bool = False) -> Outcome:
        steps = (final_result(self.folder) or {}).get("steps", 0)  # so that it is not stale
        return Outcome(error=error, has_diverged=has_diverged, steps=steps)

    def progress(self) -> JobProgress:
        if not (reports := _rows(self.folder / "progress.csv")):
            return JobProgress()
        last, train = reports[-1], self.tables["train"]
        spent = {
            "steps": int(last["step"]),
            "episodes": int(last["episodes"]),
            "max_minutes": float(last["seconds"]) / 60,
        }
        return JobProgress(
            steps=int(last["step"]),
            done=min(max(spent[limit] / train[limit] for limit in spent if train.get(limit)), 1),
            mean_return=float(last["mean_return"]) if last.get("mean_return") else None,
        )

    def best_by_halfway(self) -> float | None:
        """Return the best evaluation in the run's first half, or None until that half is over.

        This is the objective's `info` number, negated if it is minimised, or else the mean return.
        It is read from the logs, so it does not depend on when this is called.
        """
        train, ends = self.tables["train"], []
        if train.get("steps"):
            ends.append(train["steps"] // 2)
        if train.get("episodes"):
            later = _rows(self.folder / "episodes.csv")[train["episodes"] // 2 :]
            ends += [int(row["step"]) for row in later]
        evaluations = _rows(self.folder / "evaluations.csv")
        if not (ends and evaluations and int(evaluations[-1]["step"]) > min(ends)):
            return None
        info = info_objective(self.objective)
        column, sign = (f"info.{info[0]}", info[1]) if info else ("mean", 1)
        early = (row.get(column) for row in evaluations if int(row["step"]) <= min(ends))
        return max((sign * float(cell) for cell in early if cell), default=None)

    def should_be_pruned(self) -> bool:
        least = self.prune_below
        return least is not None and (best := self.best_by_halfway()) is not None and best < least

    def logged_info_names(self) -> set[str]:
        """Return the names of the `info` numbers that a run's training episodes have given."""
        columns = next(csv.reader(whole_lines(self.folder / "episodes.csv")), [])
        return {column.removeprefix("info.") for column in columns if column.startswith("info.")}


def jobs_for(tables: dict[str, Any], seeds: range, folder: Path, **fields: Any) -> list[Job]:
    """Make one job per seed, each in its own subfolder of `folder`."""
    return [Job(tables=tables | {"seed": s}, folder=folder / f"seed-{s}", **fields) for s in seeds]


def whole_lines(path: Path) -> io.StringIO:
    """Return the complete lines of a log, which may still be written to or may not exist yet."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, PermissionError):  # Windows refuses while it is being replaced
        text = ""
    return io.StringIO(text[: text.rfind("\n") + 1])


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(whole_lines(path)))


def has_a_goal(tables: dict[str, Any]) -> bool:
    goals = tables["train"].get("solved_at", False), tables["eval"].get("stop_at", False)
    return any(goal is not False for goal in goals)
