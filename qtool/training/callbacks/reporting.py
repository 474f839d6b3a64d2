"""The callbacks that compute a run's metrics, and write them to its logs."""

from collections import deque
from collections.abc import Mapping
from copy import copy
from itertools import accumulate, chain, islice, repeat
from numbers import Real
from operator import sub
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from qtool.errors import RunError, warn
from qtool.experience.episodes import Columns, Episodes, SuccessCriterion, info_numbers
from qtool.plugin import Array, Callback, Evaluation, State
from qtool.recipe.recipe import Recipe
from qtool.runs import glossary
from qtool.runs.folder import RunFolder
from qtool.runs.logs import CsvLog, TensorBoardWriter

if TYPE_CHECKING:
    from qtool.training.session import Session

REFRESH_SECONDS = 0.25
MAX_INFO_COLUMNS = 64


class Reporter(Callback):
    """Keeps the moving averages and milestones of training, and emits `on_report` when due."""

    run: "Session"

    def __init__(self, recipe: Recipe) -> None:
        self._train = train = recipe.train
        self._own_names = set(glossary.glossary_for(recipe))
        self.every_steps = train.report_every_steps
        self.every_episodes = train.report_every_episodes
        self.recent = RecentEpisodes(train.window_episodes, recipe.env.core.success_return)
        self.milestones: dict[str, int] = {}
        """When the run was solved and when it stopped learning, once that has happened."""
        self._means, self._reported_step = RecentMeans(), 0

    def add_episodes(self, episodes: Episodes) -> None:
        """Add a step's finished episodes to the moving averages and to the logs."""
        run, recent, train = self.run, self.recent, self._train
        successes, info = recent.success.judge(episodes), run.logger.info_columns(episodes.numbers)
        run.logger.log_episodes(episodes, recent.count + 1, successes, info)
        recent.add(episodes, successes, info)
        if "solved_at_step" not in self.milestones and (at := recent.reached_at(train.solved_at)):
            self.note_solved(at)
        if run.progress.updates and recent.reached_at(train.stop_learning_at):
            self.milestones.setdefault("learning_stopped_at_step", run.progress.steps)
            run.loop.runner.is_learning = False

    def note_solved(self, episode: int) -> None:
        self.milestones.setdefault("solved_at_step", self.run.progress.steps)
        self.milestones.setdefault("solved_at_episode", episode)

    def on_interval(self) -> None:
        progress = self.run.progress
        is_pretrained = progress.updates > self._means.count and not progress.steps
        if progress.steps != self._reported_step or is_pretrained:
            self._reported_step = progress.steps
            row = {
                "step": progress.steps,
                "episodes": progress.episodes,
                "updates": progress.updates,
                "seconds": round(self.run.loop.stopwatch.elapsed, 3),
            }
            self.run.emit("on_report", row | self.collect(self._means) | self.recent.info_means())

    def collect(self, means: "RecentMeans") -> dict[str, float]:
        """Collect the current metrics. The learner's are averaged since `means` was last read."""
        run, progress = self.run, self.run.progress
        metrics = self.recent.metrics()
        metrics |= {"successes": progress.successes, "failures": progress.failures}
        learned = means.read(run.loop.learner.metric_totals, progress.updates)
        metrics |= _renamed(run.loop.metrics() | learned, taken=glossary.RESERVED)
        metrics |= run.evaluation.metrics(progress) | self.milestones
        metrics |= run.held_out.metrics(progress) if run.held_out else {}
        for name, callback in run.user_callbacks.items():
            with run.holding_errors():
                own = _numbers(callback.metrics(copy(progress)) or {}, name)
                metrics |= _renamed(own, taken={*self._own_names, *metrics})
        return metrics

    def get_state(self) -> State:
        return {
            "recent": self.recent.get_state(),
            "means": {"totals": self._means.totals, "count": self._means.count},
            "reported_step": self._reported_step,
            "milestones": dict(self.milestones),
        }

    def set_state(self, state: State) -> None:
        self.recent.set_state(state["recent"])
        self._means = RecentMeans(**state["means"])
        self._reported_step, self.milestones = state["reported_step"], dict(state["milestones"])


def _renamed(metrics: dict[str, float], *, taken: set[str]) -> dict[str, float]:
    """Prefix the names that are taken, so that a plugin's metric replaces none of the run's."""
    return {f"plugin_{name}" if name in taken else name: value for name, value in metrics.items()}


def _numbers(metrics: Any, callback: str) -> dict[str, float]:
    """Return a callback's finite metrics. None and NaN stand for no value yet."""
    fix = "Let `metrics` return a dict from names to plain numbers."
    if not isinstance(metrics, Mapping):
        raise RunError(f"The callback {callback} gave {repr(metrics)[:80]} as its metrics. {fix}")
    numbers = info_numbers(metrics)
    for name, value in metrics.items():
        if not (str(name) in numbers or value is None or isinstance(value, Real)):
            given = f"{repr(value)[:80]} as its metric {name!r}"
            raise RunError(f"The callback {callback} gave {given}. {fix}")
    return numbers


class RunLogger(Callback):
    """Writes episodes, reports and evaluations to the CSV logs and, if asked, to TensorBoard."""

    run: "Session"
    every_seconds = REFRESH_SECONDS

    def __init__(self, folder: RunFolder) -> None:
        columns = {
            "episodes": "step episode return length success copy",
            "progress": "step episodes updates seconds",
            "evaluations": "step episodes mean std success_rate mean_length best purpose cut_off",
            "values": "step time value",
        }
        self._logs = {n: CsvLog(getattr(folder, n), names.split()) for n, names in columns.items()}
        self._tensorboard: TensorBoardWriter | None = None
        self._info_columns: dict[str, str] = {}
        """The column of each `info` key that has been seen."""
        self._has_warned = False

    def on_start(self) -> None:
        for log in self._logs.values():
            log.begin()
        if self.run.recipe.train.tensorboard:
            first_step = self.run.progress.steps + 1
            self._tensorboard = TensorBoardWriter(self.run.folder.events, first_step=first_step)

    def log_episodes(
        self, episodes: Episodes, first_number: int, successes: list[bool], info: Columns
    ) -> None:
        count = len(successes)
        columns = {
            "step": [self.run.progress.steps] * count,
            "episode": range(first_number, first_number + count),
            "return": episodes.returns,
            "length": episodes.lengths,
            "success": list(map(int, successes)),
            "copy": episodes.copies,
            **info,
        }
        self._logs["episodes"].write_columns(columns)
        if self._tensorboard:
            for row in zip(*columns.values(), strict=True):
                self._tensorboard.write_row("episode", dict(zip(columns, row, strict=True)))

    def on_report(self, metrics: dict[str, float]) -> None:
        self._write("progress", "progress", metrics | {"success_rate": metrics.get("success_rate")})
        if writer := self._tensorboard:
            loop, step = self.run.loop, self.run.progress.steps
            loop.runner.submit(lambda: writer.write_weights(loop.learner.q_model(), step))

    def on_evaluation(self, evaluation: Evaluation) -> None:
        row = {
            "step": evaluation.step,
            "episodes": evaluation.episodes,
            "mean": evaluation.mean,
            "std": evaluation.std,
            "success_rate": evaluation.success_rate,
            "mean_length": fmean(evaluation.lengths),
            "best": int(evaluation.is_best),
            "purpose": evaluation.purpose,
            "cut_off": evaluation.cut_off,
        }
        self._write("evaluations", evaluation.purpose, row | self.info_columns(evaluation.info))

    def log_values(self, points: list[tuple[int, float]]) -> None:
        for time, value in points:
            row = {"step": self.run.progress.steps, "time": time, "value": f"{value:.6g}"}
            self._logs["values"].write(row)

    def info_columns(self, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Return the numbers from `info` by their columns, which are called `info.KEY`."""
        if not numbers:
            return {}
        columns = self._info_columns
        for key in (key for key in numbers if key not in columns):
            if len(columns) < MAX_INFO_COLUMNS:
                columns[key] = "info." + "".join(c if c.isprintable() else "?" for c in key[:200])
            elif not self._has_warned:
                self._has_warned = True
                warn(
                    f"Only the first {MAX_INFO_COLUMNS} numbers of `info` are logged, so "
                    f"{key[:80]!r} and any later ones are left out. Put those that matter first."
                )
        return {columns[key]: value for key, value in numbers.items() if key in columns}

    def _write(self, log: str, group: str, row: Mapping[str, Any]) -> None:
        self._logs[log].write(row)
        if self._tensorboard:
            self._tensorboard.write_row(group, row)

    def on_interval(self) -> None:
        self.flush()

    def flush(self) -> None:
        for log in self._logs.values():
            log.flush()
        if self._tensorboard:
            self._tensorboard.flush()

    def sync(self) -> None:
        for log in self._logs.values():
            log.sync()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()

    def get_state(self) -> State:
        logs = {
            n: {"rows": log.rows, "columns": list(log.columns)} for n, log in self._logs.items()
        }
        return {"logs": logs, "info_columns": dict(self._info_columns)}

    def set_state(self, state: State) -> None:
        self._info_columns = dict(state["info_columns"])
        for name, log in self._logs.items():
            log.rows, log.columns = state["logs"][name]["rows"], state["logs"][name]["columns"]


class RecentEpisodes:
    """A window of the latest training episodes."""

    def __init__(self, size: int, success_return: float | None = None) -> None:
        self.success = SuccessCriterion(success_return)
        self.count = 0
        """Of all episodes so far."""
        self._size = size
        self._window = [deque[float](maxlen=size) for _ in range(3)]
        """Returns, lengths and successes, oldest first."""
        self._info: dict[str, deque[float | None]] = {}
        """By column, the numbers of the last `info`, with None where an episode had none."""
        self._sums: list[float] = []
        """Of the returns in each full window that the latest `add` has passed through."""
        self._best_mean: float | None = None
        """Of full windows only, as a mean of the first few episodes would often be the highest."""

    def add(self, episodes: Episodes, successes: list[bool], info: Columns) -> None:
        (returns, lengths, outcomes), size, added = self._window, self._size, len(successes)
        self._sums = []
        if added > 1:
            dropped = chain(repeat(0.0, size - len(returns)), returns, episodes.returns)
            sums = accumulate(map(sub, episodes.returns, dropped), initial=sum(returns))
            self._sums += islice(sums, max(size - self.count, 1), added)
        for column in info:
            if column not in self._info:
                self._info[column] = deque(repeat(None, len(returns)), size)
        for column, values in self._info.items():
            values += info.get(column) or repeat(None, added)
        returns += episodes.returns
        lengths += episodes.lengths
        outcomes += successes
        self.count += added
        if self.count >= size:
            self._sums.append(sum(returns))
            mean = max(self._sums) / size
            self._best_mean = mean if self._best_mean is None else max(mean, self._best_mean)

    def reached_at(self, goal: float | None) -> int | None:
        """Return the first of the episodes just added at which a full window met the goal."""
        if goal is None or not self._sums or max(self._sums) / self._size < goal:
            return None
        reaching = np.divide(self._sums, self._size) >= goal
        return self.count - len(self._sums) + 1 + int(reaching.argmax())

    def metrics(self) -> dict[str, float]:
        if not self.count:
            return {}
        returns, lengths, successes = self._window
        return {
            "mean_return": fmean(returns),
            "std_return": float(np.std(returns)),
            **({} if self._best_mean is None else {"best_mean_return": self._best_mean}),
            "mean_length": fmean(lengths),
            **({"success_rate": fmean(successes)} if self.success.is_defined else {}),
        }

    def info_means(self) -> dict[str, float]:
        stored = {column: np.array(values, float) for column, values in self._info.items()}
        known = {column: values[~np.isnan(values)] for column, values in stored.items()}
        return {column: float(values.mean()) for column, values in known.items() if values.size}

    def get_state(self) -> State:
        """In the stored arrays, episode n is at index n % the window's size."""

        def stored(values: deque[Any], unused: float) -> Array:
            array = np.full(self._size, unused)
            array[self._places()] = np.array(values, float)
            return array

        return {
            "window": np.array([stored(values, 0.0) for values in self._window]),
            "info": {column: stored(values, np.nan) for column, values in self._info.items()},
            "success": [self.success.is_in_info, self.success.has_other_returns],
            "episodes": self.count,
            "best_mean": self._best_mean,
            "has_a_win": self.success.has_a_win,
        }

    def set_state(self, state: State) -> None:
        self.count, self._best_mean = state["episodes"], state["best_mean"]
        places, returns = self._places(), state["window"][0]
        self._window = [deque(values[places].tolist(), self._size) for values in state["window"]]
        self._info = {c: deque(v[places].tolist(), self._size) for c, v in state["info"].items()}
        seen = state.get("success", [False, not np.isin(returns, (-1, 0, 1)).all()])
        self.success.is_in_info, self.success.has_other_returns = seen
        self.success.has_a_win = state.get("has_a_win", 1 in returns)

    def _places(self) -> Array:
        return np.arange(max(self.count - self._size, 0), self.count) % self._size


class RecentMeans:
    """Turns running totals into their means since the last reading."""

    def __init__(self, totals: Mapping[str, float] = {}, count: int = 0) -> None:
        self.totals, self.count = dict(totals), count

    def read(self, totals: Mapping[str, float], count: int) -> dict[str, float]:
        """Return the means, or nothing if the count has not grown."""
        added, earlier = count - self.count, self.totals
        self.totals, self.count = dict(totals), count
        return {name: (totals[name] - earlier.get(name, 0)) / added for name in totals if added}
