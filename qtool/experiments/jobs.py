"""A job is one run of an experiment or a study: its record, its progress and its outcome."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from qtool.errors import InputError
from qtool.runs import formats
from qtool.runs.atomic import replacing

EXPERIMENT, STUDY = "experiment.json", "study.json"
OUTCOME, OUTPUT = "outcome.json", "output.log"


class Document(BaseModel):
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


@dataclass(frozen=True, kw_only=True)
class Job:
    """Train, or resume, and then score best.keras."""

    name: str
    tables: dict[str, Any]
    """The resolved recipe, with its seed."""
    folder: Path
    episodes: int
    """Of the score."""
    prune_below: float | None = None
    """Give up halfway if no evaluation until then has reached this."""
    keep_state: bool = True

    @property
    def seed(self) -> int:
        return self.tables["seed"]

    def outcome(self) -> "Outcome | None":
        """None until it is over."""
        return Outcome.read(self.folder / OUTCOME)


class Outcome(Document):
    """A score, or an error, or neither for a run that was given up."""

    score: float | None = None
    returns: list[float] = Field(default=[])
    error: str | None = None
    has_diverged: bool = False
    warnings: list[str] = Field(default=[])
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    solved_at_step: int | None = None
    solved_at_episode: int | None = None


@dataclass(frozen=True, kw_only=True)
class JobProgress:
    """A run that is under way, as its last report has it."""

    steps: int = 0
    done: float = 0.0
    mean_return: float | None = None


def read_progress(job: Job) -> JobProgress:
    if not (reports := _rows(job.folder / "progress.csv")):
        return JobProgress()
    last, train = reports[-1], job.tables["train"]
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


def best_by_halfway(job: Job) -> float | None:
    """The highest evaluation in the first half of the run's steps or episodes, once that is over.

    It is read from the logs, so it does not depend on when it is asked for.
    """
    train, ends = job.tables["train"], []
    if train.get("steps"):
        ends.append(train["steps"] // 2)
    if train.get("episodes"):
        ends += [
            int(r["step"]) for r in _rows(job.folder / "episodes.csv")[train["episodes"] // 2 :]
        ]
    evaluations = _rows(job.folder / "evaluations.csv")
    if not (ends and evaluations and int(evaluations[-1]["step"]) > min(ends)):
        return None
    return max((float(r["mean"]) for r in evaluations if int(r["step"]) <= min(ends)), default=None)


def whole_lines(path: Path) -> io.StringIO:
    """Of a log that may be being written, or not be there yet."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        text = ""
    return io.StringIO(text[: text.rfind("\n") + 1])


def _rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(whole_lines(path)))


def has_a_goal(tables: dict[str, Any]) -> bool:
    goals = tables["train"].get("solved_at", False), tables["eval"].get("stop_at", False)
    return any(goal is not False for goal in goals)
