"""Showing a run as it goes: a live table on a terminal, plain lines elsewhere."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qtool.runs.formatting import duration, number, sparkline
from qtool.runs.result import Status

LINE_SECONDS = 5.0
_WIDTH = 76
_SPARKS = 32
_LABELS = {
    "epsilon": "ε",
    "beta": "β",
    "mean_q": "mean Q",
    "best_mean_return": "best mean",
    "learning_stopped_at_step": "learned until",
}
_FORMATS = {"success_rate": ".0%", "late_share": ".2%"}
_ALWAYS_SHOWN = ("mean_return", "best_mean_return", "mean_length", "success_rate", "loss", "mean_q")
# Figures that stand beside another, in its row, and how they read there.
_BESIDE = {
    "best_mean_return": {"random_return": "random play {}"},
    "mean_length": {"std_return": "returns deviate by {}"},
    "success_rate": {"successes": "{} successes", "failures": "{} failures"},
    "sampled_steps": {"sampled_successes": "{} successes", "sampled_failures": "{} failures"},
    "solved_at_step": {"solved_at_episode": "after {} episodes"},
    "game_rate": {"late_share": "steps/s in each game, {} late"},
    "beta": {"highest_priority": "highest priority {}"},
}
_ALSO_IN_LINES = ("epsilon", "temperature", "beta", "priority", "game_rate", "late_share")


class Display:
    """Keeps what is worth showing, and shows nothing."""

    def __init__(self) -> None:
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

    def _value(self, name: str) -> str:
        if name not in self._metrics:
            return "-"
        value = self._metrics[name]
        return format(value, _FORMATS[name]) if name in _FORMATS else number(value)


class PlainLines(Display):
    """For a log file or a pipe: ASCII, a line every few seconds."""

    def __init__(self, console: Console, title: str) -> None:
        super().__init__()
        self._console, self._title = console, title
        self._next_line = 1.0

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
        names = ("mean_return", "success_rate", *_ALSO_IN_LINES, "loss", "mean_q")
        parts += [f"{name} {self._value(name)}" for name in names if name in self._metrics]
        if status.evaluation:
            parts.append(f"eval {number(status.evaluation.mean)}")
        self._console.out(" | ".join(parts), highlight=False)


class LiveTable(Display):
    def __init__(self, console: Console, title: str) -> None:
        super().__init__()
        self._title = title
        self._live = Live(console=console, auto_refresh=False)
        self._returns: list[float] = []
        self._ticks_per_return = 1
        self._ticks = 0

    def __enter__(self) -> Self:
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
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", min_width=14)
        table.add_column(justify="right", style="bold", min_width=10)
        table.add_column()
        progress = status.progress
        table.add_row("steps", f"{progress.steps:,}", f"{self._pace()[0]} steps/s")
        table.add_row("episodes", f"{progress.episodes:,}", f"{progress.updates:,} updates")
        for name in dict.fromkeys([*_ALWAYS_SHOWN, *self._metrics]):
            if not any(name in beside for beside in _BESIDE.values()):
                label = _LABELS.get(name, name.replace("_", " "))
                table.add_row(Text(label), self._value(name), self._note(name))
        if latest := status.evaluation:
            note = f"± {number(latest.standard_error)} at step {latest.step:,}"
            table.add_row("evaluation", number(latest.mean), note)
        else:
            table.add_row("evaluation", "-")
        return table

    def _note(self, name: str) -> Text:
        if name == "mean_return":
            return Text(sparkline(self._returns, _SPARKS), style="green")
        beside = _BESIDE.get(name, {}).items()
        return Text(
            ", ".join(form.format(self._value(n)) for n, form in beside if n in self._metrics)
        )


def make_display(console: Console | None, title: str) -> Display:
    if console is None:
        return Display()
    is_live = console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)
    return LiveTable(console, title) if is_live else PlainLines(console, title)


def waiting(console: Console | None, reason: str) -> AbstractContextManager[Any]:
    return console.status(reason) if console is not None and console.is_terminal else nullcontext()
