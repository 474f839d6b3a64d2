"""The base class of callbacks, and what a callback can do with its run."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from qtool.experience.records import Episode, Evaluation, Progress
from qtool.plugin.base import Plugin

if TYPE_CHECKING:
    from qtool.runs.result import Run
    from qtool.runs.trained import TrainedAgent


class RunContext(Protocol):
    """The run in progress, as a callback sees it in `self.run`."""

    progress: Progress
    """The counters of steps, episodes and updates. Do not change them."""
    run_dir: Path
    """The run folder, in which a callback may keep files of its own."""

    def settings(self) -> dict[str, Any]:
        """Return the resolved recipe as nested dicts, as in recipe.toml."""

    def agent(self) -> "TrainedAgent":
        """Return a greedy agent that uses the current weights. Using it does not affect the run."""

    def set_env_attributes(self, **attributes: Any) -> None:
        """Set attributes of every training environment, from its next episode on."""

    def stop(self) -> None:
        """End training after this step. The final evaluation and the last save still follow."""


class Callback(Plugin):
    """Receives the events of a run. Override the methods that you need.

    on_start()
    after each step:
        on_episode(episode) for each episode that the step finished
        on_interval(), on_report(metrics), on_save(), on_evaluation(evaluation), if due
    on_training_end(), then the last save, and an evaluation and a report if this step had none
    on_end(result)
    close()

    All are called between two steps, on the thread that started the run. To add metrics to the
    logs, override `metrics`. To keep values across a resume, override `get_state` and `set_state`.
    """

    run: RunContext
    """Set by qtool before it calls any of the methods."""
    every_steps: int | None = None
    """Call `on_interval` whenever the run's steps pass a multiple of this."""
    every_episodes: int | None = None
    """Call `on_interval` whenever the run's episodes pass a multiple of this."""
    every_seconds: float | None = None
    """Call `on_interval` once this many seconds have passed since its previous call."""

    def __init__(self, options: Any = None) -> None:
        self.options = self.Options() if options is None and self.Options else options

    def on_start(self) -> None:
        """Called before the first step, and after `set_state` whenever the run is resumed."""

    def on_episode(self, episode: Episode) -> None:
        """Called for each finished training episode."""

    def on_interval(self) -> None:
        """Called whenever `every_steps`, `every_episodes` or `every_seconds` makes it due."""

    def on_report(self, metrics: dict[str, float]) -> None:
        """Called with each new row of progress.csv."""

    def on_save(self) -> None:
        """Called once last.keras and the state for resuming have been written."""

    def on_evaluation(self, evaluation: Evaluation) -> None:
        """Called with each new row of evaluations.csv, once any new best.keras is written."""

    def on_training_end(self) -> None:
        """Called when a limit, a goal or a callback has ended training, but not after Ctrl-C."""

    def on_end(self, result: "Run") -> None:
        """Called when everything is saved, also after Ctrl-C, but not after an exception."""

    def close(self) -> None:
        """Release files and connections. Called last, also after an exception."""
