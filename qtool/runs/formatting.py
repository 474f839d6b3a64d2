"""Formatting numbers and waits for people to read."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

_BARS = "▁▂▃▄▅▆▇█"


def number(value: float) -> str:
    """Format with about three significant digits, or with every digit of a large number."""
    return (
        f"{value:,.0f}"
        if 1000 <= abs(value) < 1e12
        else f"{value:.{4 if abs(value) >= 100 else 3}g}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {whole_seconds:02} s"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def waiting(console: Console | None, reason: str) -> AbstractContextManager[Any]:
    """Show a spinner during the block, if the console is a terminal."""
    is_shown = console is not None and console.is_terminal and not console.is_jupyter
    return console.status(Text(reason)) if console and is_shown else nullcontext()


def sparkline(values: Sequence[float], width: int) -> str:
    """Draw all the values as a bar chart of at most `width` characters."""
    if not values:
        return ""
    means = np.array([part.mean() for part in np.array_split(values, min(width, len(values)))])
    levels = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] for level in levels)


def games_won(games: Mapping[str, Any]) -> str:
    """Describe a `Score.games`."""
    counts = "{wins:,} won, {draws:,} drawn and {losses:,} lost".format_map(games)
    points = (games["wins"] + games["draws"] / 2) / (
        games["wins"] + games["draws"] + games["losses"]
    )
    return f"{counts} against {games['opponent']}: {points:.1%} of the points"
