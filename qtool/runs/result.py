"""What a run tells about itself, while it goes and when it is over."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qtool.experience.records import Progress


@dataclass(frozen=True)
class Evaluation:
    step: int
    mean: float
    standard_error: float


@dataclass(frozen=True, kw_only=True)
class Status:
    """A run as it stands."""

    progress: Progress
    done: float
    """The share of the run that is over, by the nearest of its limits."""
    seconds: float
    metrics: dict[str, float]
    evaluation: Evaluation | None
    """The latest."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run."""

    run_dir: Path
    steps: int
    episodes: int
    updates: int
    seconds: float
    """From building the network to the last update, compilation included."""
    stop_reason: str
    """One of "steps", "episodes", "max_minutes", "stop_at", "interrupted" or "terminated"."""
    solved_at_step: int | None = None
    solved_at_episode: int | None = None
    learning_stopped_at_step: int | None = None
    """When the training mean reached train.stop_learning_at."""
    timings: dict[str, float]
    """Seconds by phase."""
    mean_return: float | None
    """Of the last training episodes."""
    best_step: int
    """When best.keras was saved."""
    best_return: float | None
    """Its mean in the evaluation that chose it."""
    final_return: float | None
    """The mean of the last weights' greedy play."""
    random_return: float | None
    """The mean of a random policy."""
    backend: str
    device: str
    """The name of the GPU, or CPU."""


def run_to_json(run: Run) -> dict[str, Any]:
    return asdict(run) | {"run_dir": str(run.run_dir)}
