"""What a run writes down about itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qtool.experience.records import Episode, Progress, State
from qtool.runs.board import Board
from qtool.runs.folder import RunFolder
from qtool.runs.glossary import set_apart
from qtool.runs.logs import CsvLog
from qtool.runs.statistics import RecentEpisodes, RecentMeans
from qtool.training.evaluation import Score
from qtool.training.loop import Loop


class Journal:
    """The logs of a run folder, and the moving figures in them."""

    def __init__(self, folder: RunFolder, *, window_episodes: int) -> None:
        self.recent = RecentEpisodes(window_episodes)
        self._means = RecentMeans()
        self._reported_step, self._events = 0, folder.events
        self._episodes = CsvLog(
            folder.episodes, ["step", "episode", "return", "length", "success", "copy"]
        )
        self._progress = CsvLog(folder.progress, ["step", "episodes", "updates", "seconds"])
        self._evaluations = CsvLog(
            folder.evaluations,
            ["step", "episodes", "mean", "std", "success_rate", "mean_length", "best", "purpose"],
        )
        self._values = CsvLog(folder.values, ["step", "time", "value"])
        self._logs = (self._episodes, self._progress, self._evaluations, self._values)
        self._board: Board | None = None

    def episode(self, episode: Episode, *, step: int, number: int) -> None:
        self.recent.add(episode)
        self._write(
            self._episodes,
            "episode",
            {
                "step": step,
                "episode": number,
                "return": episode.total_reward,
                "length": episode.length,
                "success": int(episode.success),
                "copy": episode.copy,
            },
        )

    def report(self, loop: Loop, landmarks: dict[str, float]) -> None:
        progress = loop.progress
        if progress.steps == self._reported_step:
            return
        self._reported_step = progress.steps
        self._write(
            self._progress,
            "progress",
            {
                "step": progress.steps,
                "episodes": progress.episodes,
                "updates": progress.updates,
                "seconds": round(loop.stopwatch.elapsed, 3),
                **self.metrics(loop, self._means),
                **landmarks,
            },
        )
        if board := self._board:
            step = progress.steps
            loop.helper.do(lambda: board.weights(loop.learner.q_model(), step))

    def metrics(self, loop: Loop, means: RecentMeans) -> dict[str, float]:
        """Every figure. The learner's are means since `means` was last read."""
        learned = means.read(loop.learner.metric_totals, loop.progress.updates)
        outcomes = {"successes": loop.progress.successes, "failures": loop.progress.failures}
        return {**self.recent.metrics(), **outcomes, **set_apart(loop.metrics() | learned)}

    def evaluation(self, score: Score, progress: Progress, purpose: str, *, is_best: bool) -> None:
        self._write(
            self._evaluations,
            purpose,
            {
                "step": progress.steps,
                "episodes": score.episodes,
                "mean": score.mean,
                "std": score.std,
                "success_rate": score.success_rate,
                "mean_length": sum(score.lengths) / score.episodes,
                "best": int(is_best),
                "purpose": purpose,
            },
        )

    def values(self, points: list[tuple[int, float]], step: int) -> None:
        for time, value in points:
            self._values.write({"step": step, "time": time, "value": f"{value:.6g}"})

    def _write(self, log: CsvLog, group: str, row: dict[str, Any]) -> None:
        log.write(row)
        if self._board:
            self._board.numbers(group, row)

    @contextmanager
    def opened(self, *, step: int, tensorboard: bool) -> Iterator[None]:
        """Make the files, or cut them back to the state that was set, which is at that step."""
        for log in self._logs:
            log.begin()
        self._board = Board(self._events, first_step=step + 1) if tensorboard else None
        try:
            yield
        finally:
            if self._board:
                self._board.close()

    def flush(self) -> None:
        for log in self._logs:
            log.flush()
        if self._board:
            self._board.flush()

    def sync(self) -> None:
        for log in self._logs:
            log.sync()

    def get_state(self) -> State:
        return {
            "recent": self.recent.get_state(),
            "means": self._means.get_state(),
            "reported_step": self._reported_step,
            "logs": [{"rows": log.rows, "columns": list(log.columns)} for log in self._logs],
        }

    def set_state(self, state: State) -> None:
        self.recent.set_state(state["recent"])
        self._means.set_state(state["means"])
        self._reported_step = state["reported_step"]
        for log, saved in zip(self._logs, state["logs"], strict=True):
            log.rows, log.columns = saved["rows"], list(saved["columns"])
