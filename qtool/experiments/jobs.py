"""One run of many: what is to be done, how far it is, and what came of it."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from qtool.experiments.documents import Document, read

OUTCOME, OUTPUT = "outcome.json", "output.log"


@dataclass(frozen=True, kw_only=True)
class Job:
    """Train, or resume, and then score best.keras."""

    name: str
    tables: dict[str, Any]
    """The resolved recipe, with its seed."""
    folder: Path
    episodes: int
    """Of the score."""
    hopeless_below: float | None = None
    """Give up halfway if no evaluation until then has reached this."""
    keeps_state: bool = True

    @property
    def seed(self) -> int:
        return self.tables["seed"]

    def outcome(self) -> "Outcome | None":
        """None until it is over."""
        return read(Outcome, self.folder / OUTCOME)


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
class Glimpse:
    """A run that is under way, as its last report has it."""

    steps: int = 0
    done: float = 0.0
    mean_return: float | None = None


def glimpse(job: Job) -> Glimpse:
    if not (reports := _rows(job.folder / "progress.csv")):
        return Glimpse()
    last, train = reports[-1], job.tables["train"]
    spent = {
        "steps": int(last["step"]),
        "episodes": int(last["episodes"]),
        "max_minutes": float(last["seconds"]) / 60,
    }
    return Glimpse(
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
