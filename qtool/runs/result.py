"""The result of a run."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from qtool.extras import command_line


@dataclass(frozen=True)
class Diagnosis:
    """What is wrong with a run's result, or a likely cause of that."""

    name: str
    message: str
    command: list[str] = field(default_factory=list)
    """A qtool command to try, and its flags. It lacks the path, as the folder may be moved."""

    def advice(self, run_dir: Path) -> str:
        """Return the message, with the command as this user would type it."""
        if not self.command:
            return self.message
        name, *flags = self.command
        path = run_dir / "recipe.toml" if name == "train" else run_dir
        return f"{self.message} Try: {command_line(name, path, *flags)}"


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run."""

    run_dir: Path
    steps: int
    episodes: int
    updates: int
    seconds: float
    """The time from building the network to the last update, compilation included."""
    stop_reason: str
    """A limit ("steps", "episodes", "max_minutes"), "stop_at", "plateau" (by
    eval.patience_steps), "callback", or a signal ("interrupted", "terminated")."""
    solved_at_step: int | None = None
    solved_at_episode: int | None = None
    learning_stopped_at_step: int | None = None
    """The step at which the mean training return reached train.stop_learning_at."""
    timings: dict[str, float]
    """Seconds by phase."""
    mean_return: float | None
    """The mean return of the last training episodes."""
    best_step: int
    """The step at which best.keras was saved."""
    best_return: float | None
    """The mean return of best.keras, in the evaluation that chose it."""
    best_episodes: int | None = None
    """The number of episodes in that evaluation."""
    best_cut_off: int | None = None
    """How many of them were cut off by a time limit."""
    best_games: dict[str, Any] | None = None
    """In a game of two players: their `opponent`, `wins`, `draws` and `losses`."""
    final_return: float | None
    """The mean return of the last weights, in the last evaluation."""
    final_episodes: int | None = None
    final_cut_off: int | None = None
    random_return: float | None
    """The mean return of a random policy."""
    demonstrations: dict[str, Any] | None = None
    """With train.demonstrations: their `episodes`, `steps` and `mean_return`."""
    held_out: dict[str, Any] | None = None
    """Without an environment: the number of held-out `episodes`, and the last metrics on them."""
    backend: str
    device: str
    """The name of the GPU, or CPU."""
    diagnosis: list[Diagnosis] = field(default_factory=list)
    """Empty unless the result is poor, has collapsed, or was still rising."""


def run_to_json(run: Run) -> dict[str, Any]:
    return asdict(run) | {"run_dir": str(run.run_dir)}


def stored_advice(result: dict[str, Any] | None, run_dir: Path) -> dict[str, str]:
    """Return the advice of each diagnosis in a run.json's `result`, by name."""
    stored = (result or {}).get("diagnosis", ())
    return {found["name"]: Diagnosis(**found).advice(run_dir) for found in stored}
