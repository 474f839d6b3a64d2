"""Numbers for people to read."""

from collections.abc import Sequence

import numpy as np

_BARS = "▁▂▃▄▅▆▇█"


def number(value: float) -> str:
    """About three significant digits, and every digit of a large number."""
    return (
        f"{value:,.0f}"
        if 1000 <= abs(value) < 1e12
        else f"{value:.{4 if abs(value) >= 100 else 3}g}"
    )


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {whole_seconds:02} s"


def sparkline(values: Sequence[float], width: int) -> str:
    """The whole course of the values in at most `width` characters."""
    if not values:
        return ""
    means = np.array([part.mean() for part in np.array_split(values, min(width, len(values)))])
    levels = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] for level in levels)
