"""The callback that shows a run: a live table in a terminal or notebook, plain lines elsewhere."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qtool.plugin import Callback, Metric, Progress
from qtool.runs.formatting import duration, number, sparkline
from qtool.runs.glossary import OF_DATASETS, SUCCESS, glossary_for
from qtool.runs.result import Run
from qtool.training.callbacks.evaluation import Latest
from qtool.training.callbacks.limits import shares_done
from qtool.training.callbacks.reporting import REFRESH_SECONDS, RecentMeans

if TYPE_CHECKING:
    from qtool.training.session import Session

LINE_SECONDS = 5.0
_WIDTH, _LEAST_WIDTH_FOR_NOTES = 76, 56
_SPARKS = 32
_BEFORE_THE_NOTES = 36  # columns that the border, the longest label and its value take
_FIRST_ROWS = ("mean_return", "best_mean_return", "mean_length", "success_rate", "loss")
_UNDECLARED = Metric(help="")


@dataclass(frozen=True, kw_only=True)
class Status:
    """What is shown of a run at one moment."""

    progress: Progress
    done: float
    """The share of the run that is over, by the nearest of its limits."""
    seconds: float
    metrics: dict[str, float]
    evaluation: Latest | None
    offline_updates: float = 0
    """The number of updates before the first step, which is infinite offline."""

    @property
    def unit(self) -> str:
        return "update" if self.offline_updates == math.inf else "step"

    @property
    def pretraining(self) -> str:
        """Says how far pretraining is, while it lasts."""
        done, total = self.progress.updates, self.offline_updates
        return f"pretraining {done / total:.0%}" if done < total < math.inf else ""


class Display(Callback):
    """Shows the run's status a few times per second, unless there is no console."""

    run: "Session"

    def __init__(self, console: Console | None) -> None:
        self._console = console
        self._renderer: Renderer | None = None

    def on_start(self) -> None:
        if self._console is None:
            return
        recipe, learner = self.run.recipe, self.run.loop.learner
        title = f"{recipe.name}, seed {recipe.seed}, on {recipe.backend} ({learner.gpu or 'CPU'})"
        glossary = glossary_for(recipe, self.run.user_callbacks.values())
        self._means = RecentMeans(learner.metric_totals, self.run.progress.updates)
        self._renderer = make_renderer(self._console, title, glossary)
        self.every_seconds = REFRESH_SECONDS
        self.on_interval()

    def on_interval(self, *, is_last: bool = False) -> None:
        if self._renderer:
            run = self.run
            status = Status(
                progress=copy(run.progress),
                done=min(max(shares_done(run.recipe.train, run.loop).values()), 1.0),
                seconds=run.loop.stopwatch.elapsed,
                metrics=run.reporter.collect(self._means),
                evaluation=run.evaluation.latest,
                offline_updates=run.loop.trainer.offline_updates,
            )
            self._renderer.show(status, is_last=is_last)

    def on_end(self, result: Run) -> None:
        self.on_interval(is_last=True)

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()


def make_renderer(console: Console, title: str, glossary: Mapping[str, Metric]) -> "Renderer":
    if console.is_jupyter:
        return NotebookTable(console, title, glossary)
    is_live = console.is_terminal and not console.is_dumb_terminal
    return (LiveTable if is_live else PlainLines)(console, title, glossary)


class Renderer(ABC):
    """Draws a status, from its metrics and from the speed over the last few statuses."""

    def __init__(self, console: Console, title: str, glossary: Mapping[str, Metric]) -> None:
        self._console, self._title, self._glossary = console, title, glossary
        self._metrics: dict[str, float] = {}
        self._recent: deque[Status] = deque(maxlen=12)
        self._open()

    @abstractmethod
    def _open(self) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Stop redrawing."""

    def show(self, status: Status, *, is_last: bool = False) -> None:
        self._metrics |= status.metrics  # a loss stays until the next update gives another
        for name in () if "success_rate" in status.metrics else SUCCESS:
            self._metrics.pop(name, None)
        self._recent.append(status)
        self._draw(status, is_last)

    @abstractmethod
    def _draw(self, status: Status, is_last: bool) -> None: ...

    def _pace(self) -> tuple[str, str]:
        """Estimate the steps per second and the time left, from the last few seconds."""
        oldest, newest = self._recent[0], self._recent[-1]
        seconds, done = newest.seconds - oldest.seconds, newest.done - oldest.done
        if seconds <= 0 or done <= 0:
            return "-", "-"
        rate = (newest.progress.steps - oldest.progress.steps) / seconds
        return number(rate), duration((1 - newest.done) * seconds / done)

    def _about(self, name: str) -> Metric:
        return self._glossary.get(name, _UNDECLARED)

    def _value(self, name: str) -> str:
        if name not in self._metrics:
            return "-"
        value, form = self._metrics[name], self._about(name).format
        return format(value, form) if form else number(value)

    def _headlines(self) -> list[str]:
        return [name for name, metric in self._glossary.items() if metric.is_headline]


class PlainLines(Renderer):
    """Prints a line of ASCII every few seconds, for a log file or a pipe."""

    _next_line = 1.0

    def _open(self) -> None:
        self._console.out(self._title, highlight=False)

    def _draw(self, status: Status, is_last: bool) -> None:
        if status.seconds < self._next_line and not is_last:
            return
        self._next_line = status.seconds + LINE_SECONDS
        rate, left = self._pace()
        parts = [f"{status.unit} {status.progress.steps:,} ({status.done:.0%})"]
        parts.append(status.pretraining or f"{rate} {status.unit}s/s")
        if not (is_last or status.pretraining):
            parts.append(f"{left} left")
        parts += [f"{n} {self._value(n)}" for n in self._headlines() if n in self._metrics]
        if status.evaluation:
            parts.append(f"eval {number(status.evaluation.mean)}")
        self._console.out(" | ".join(parts), highlight=False)


class LiveTable(Renderer):
    """Redraws a table in place."""

    def __init__(self, console: Console, title: str, glossary: Mapping[str, Metric]) -> None:
        super().__init__(console, title, glossary)
        self._returns: list[float] = []
        self._ticks_per_return = 1
        self._ticks = 0

    def _open(self) -> None:
        self._live = Live(console=self._console, auto_refresh=False)
        self._live.start()

    def close(self) -> None:
        self._live.stop()

    def _draw(self, status: Status, is_last: bool) -> None:
        self._remember_return()
        panel = Panel(
            Group(self._bar(status, is_last), Text(), self._table(status)),
            title=Text(self._title, style="bold"),
            title_align="left",
            box=box.ROUNDED,
            border_style="cyan",
            width=_WIDTH,
        )
        self._replace(panel)

    def _replace(self, panel: Panel) -> None:
        self._live.update(panel, refresh=True)

    def _remember_return(self) -> None:
        self._ticks += 1
        if "mean_return" in self._metrics and self._ticks % self._ticks_per_return == 0:
            self._returns.append(self._metrics["mean_return"])
        if len(self._returns) >= 8 * _SPARKS:  # keep every second one, to bound the memory
            del self._returns[::2]
            self._ticks_per_return *= 2

    def _bar(self, status: Status, is_last: bool) -> RenderableType:
        time = f"took {duration(status.seconds)}" if is_last else f"{self._pace()[1]} left"
        row = Table.grid(padding=(0, 2), expand=True)
        row.add_column(ratio=1)
        row.add_column(justify="right", width=22)
        bar = ProgressBar(total=1, completed=status.done, complete_style="cyan")
        row.add_row(bar, Text(status.pretraining or f"{status.done:.0%}  {time}"))
        return row

    def _table(self, status: Status) -> RenderableType:
        has_notes = self._console.width >= _LEAST_WIDTH_FOR_NOTES
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", min_width=14, no_wrap=True)
        table.add_column(justify="right", style="bold", min_width=10, no_wrap=True)
        for label, value, note in self._rows(status):
            table.add_row(Text(label), value, *[note] * has_notes)
        return table

    def _rows(self, status: Status) -> list[tuple[str, str, RenderableType]]:
        progress = status.progress
        rows: list[tuple[str, str, RenderableType]] = [
            (f"{status.unit}s", f"{progress.steps:,}", f"{self._pace()[0]} {status.unit}s/s")
        ]
        if is_played := status.unit == "step":
            rows.append(("episodes", f"{progress.episodes:,}", f"{progress.updates:,} updates"))
        for name in dict.fromkeys([*_FIRST_ROWS, *self._headlines(), *self._metrics]):
            is_optional = name in SUCCESS or name in OF_DATASETS or not is_played
            is_undefined = is_optional and name not in self._metrics
            if not ((about := self._about(name)).beside or is_undefined):
                label = about.label or name.replace("_", " ")
                rows.append((label, self._value(name), self._note(name)))
        if latest := status.evaluation:
            note = f"± {number(latest.standard_error)} at {status.unit} {latest.step:,}"
            note += f", {latest.cut_off:,} cut off" if latest.cut_off else ""
            return [*rows, ("evaluation", number(latest.mean), note)]
        return [*rows, ("evaluation", "-", "")] if is_played else rows

    def _note(self, name: str) -> Text:
        if name == "mean_return":
            room = max(self._console.width - _BEFORE_THE_NOTES, 1)
            return Text(sparkline(self._returns, min(_SPARKS, room)), style="green")
        beside = (other for other in self._metrics if self._about(other).beside == name)
        return Text(", ".join(self._phrase(other) for other in beside))

    def _phrase(self, name: str) -> str:
        return (self._about(name).label or f"{name} {{}}").replace("{}", self._value(name))


class NotebookTable(LiveTable):
    """Replaces one output of the cell, as rich's own live display would need ipywidgets."""

    def _open(self) -> None:
        from IPython.display import display

        self._output = display(Text(self._title), display_id=True)

    def close(self) -> None:
        pass

    def _replace(self, panel: Panel) -> None:
        self._output.update(panel)
