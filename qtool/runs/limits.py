"""How near a run is to its end."""

from qtool.recipe.tables import Limits
from qtool.training.loop import Loop


def shares_done(limits: Limits, loop: Loop) -> dict[str, float]:
    """By the name of each limit that is set."""
    shares = {}
    if limits.steps:
        shares["steps"] = loop.progress.steps / limits.steps
    if limits.episodes:
        shares["episodes"] = loop.progress.episodes / limits.episodes
    if limits.max_minutes:
        shares["max_minutes"] = loop.stopwatch.elapsed / 60 / limits.max_minutes
    return shares


def limit_reached(limits: Limits, loop: Loop) -> str | None:
    for limit, share in shares_done(limits, loop).items():
        if share >= 1 and loop.progress.steps:
            return limit
    return None
