"""Showing a run as it goes: a live table on a terminal or in a notebook, plain lines elsewhere."""

from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qtool.plugin.base import Metric
from qtool.runs.formatting import duration, number, sparkline
from qtool.runs.result import Status

LINE_SECONDS = 5.0
_WIDTH, _LEAST_WIDTH_FOR_NOTES = 76, 56
_SPARKS = 32
_BEFORE_THE_NOTES = 36  # columns, with the frame and the longest label
_FIRST_ROWS = ("mean_return", "best_mean_return", "mean_length", "success_rate", "loss")
_UNDECLARED = Metric(help="")


class Display:
    """Keeps what is worth showing, and shows nothing."""

    def __init__(self, console: Console, title: str, glossary: Mapping[str, Metric]) -> None:
        self._console, self._title, self._glossary = console, title, glossary
        self._metrics: dict[str, float] = {}
        self._recent: deque[Status] = deque(maxlen=12)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def show(self, status: Status, *, is_last: bool = False) -> None:
        self._metrics |= status.metrics  # a loss stays until the next update gives another
        self._recent.append(status)
        self._draw(status, is_last)

    def _draw(self, status: Status, is_last: bool) -> None:
        pass

    def _pace(self) -> tuple[str, str]:
        """Steps per second and the time left, from the last few seconds."""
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


class PlainLines(Display):
    """For a log file or a pipe: ASCII, a line every few seconds."""

    _next_line = 1.0

    def __enter__(self) -> Self:
        self._console.out(self._title, highlight=False)
        return self

    def _draw(self, status: Status, is_last: bool) -> None:
        if status.seconds < self._next_line and not is_last:
            return
        self._next_line = status.seconds + LINE_SECONDS
        rate, left = self._pace()
        parts = [f"step {status.progress.steps:,} ({status.done:.0%})", f"{rate} steps/s"]
        if not is_last:
            parts.append(f"{left} left")
        parts += [f"{n} {self._value(n)}" for n in self._headlines() if n in self._metrics]
        if status.evaluation:
            parts.append(f"eval {number(status.evaluation.mean)}")
        self._console.out(" | ".join(parts), highlight=False)


class LiveTable(Display):
    def __init__(self, console: Console, title: str, glossary: Mapping[str, Metric]) -> None:
        super().__init__(console, title, glossary)
        self._returns: list[float] = []
        self._ticks_per_return = 1
        self._ticks = 0

    def __enter__(self) -> Self:
        self._live = Live(console=self._console, auto_refresh=False)
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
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
        if len(self._returns) >= 8 * _SPARKS:  # thinned out, so that a long run needs no more room
            del self._returns[::2]
            self._ticks_per_return *= 2

    def _bar(self, status: Status, is_last: bool) -> RenderableType:
        time = f"took {duration(status.seconds)}" if is_last else f"{self._pace()[1]} left"
        row = Table.grid(padding=(0, 2), expand=True)
        row.add_column(ratio=1)
        row.add_column(justify="right", width=22)
        bar = ProgressBar(total=1, completed=status.done, complete_style="cyan")
        row.add_row(bar, Text(f"{status.done:.0%}  {time}"))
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
            ("steps", f"{progress.steps:,}", f"{self._pace()[0]} steps/s"),
            ("episodes", f"{progress.episodes:,}", f"{progress.updates:,} updates"),
        ]
        for name in dict.fromkeys([*_FIRST_ROWS, *self._headlines(), *self._metrics]):
            if not (about := self._about(name)).beside:
                label = about.label or name.replace("_", " ")
                rows.append((label, self._value(name), self._note(name)))
        if latest := status.evaluation:
            note = f"± {number(latest.standard_error)} at step {latest.step:,}"
            return [*rows, ("evaluation", number(latest.mean), note)]
        return [*rows, ("evaluation", "-", "")]

    def _note(self, name: str) -> Text:
        if name == "mean_return":
            room = max(self._console.width - _BEFORE_THE_NOTES, 1)
            return Text(sparkline(self._returns, min(_SPARKS, room)), style="green")
        beside = (other for other in self._metrics if self._about(other).beside == name)
        return Text(", ".join(self._phrase(other) for other in beside))

    def _phrase(self, name: str) -> str:
        return (self._about(name).label or f"{name} {{}}").replace("{}", self._value(name))


class NotebookTable(LiveTable):
    """One output that is replaced, where rich's own live display would need ipywidgets."""

    def __enter__(self) -> Self:
        from IPython.display import display

        self._output = display(Text(self._title), display_id=True)
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _replace(self, panel: Panel) -> None:
        self._output.update(panel)


def make_display(console: Console | None, title: str, glossary: Mapping[str, Metric]) -> Display:
    if console is None:
        return Display(Console(quiet=True), title, glossary)
    if console.is_jupyter:
        return NotebookTable(console, title, glossary)
    is_live = console.is_terminal and not console.is_dumb_terminal
    return (LiveTable if is_live else PlainLines)(console, title, glossary)


def waiting(console: Console | None, reason: str) -> AbstractContextManager[Any]:
    is_shown = console is not None and console.is_terminal and not console.is_jupyter
    return console.status(Text(reason)) if console and is_shown else nullcontext()
