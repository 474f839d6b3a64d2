"""The callback that ends training at `train.steps`, `train.episodes` or `train.max_minutes`."""

from typing import TYPE_CHECKING

from qtool.errors import warn
from qtool.plugin.callback import Callback
from qtool.recipe.tables import TrainTable
from qtool.training.loop import Loop

if TYPE_CHECKING:
    from qtool.training.session import Session

NO_UPDATES = (
    "The run ends before its first update, so nothing is learned. "
    "Make it longer, or lower train.warmup_steps or train.every_steps."
)
_AT_ONCE = 1e-9  # seconds; 0 would mean never


class Limits(Callback):
    """Ends training at the first limit that is reached."""

    run: "Session"

    def on_start(self) -> None:
        train = self.run.recipe.train
        self.every_steps, self.every_episodes = train.steps, train.episodes
        self.on_interval()
        if train.max_minutes:  # look again after the baseline, which uses up some of the time
            self.every_seconds = _AT_ONCE

    def on_interval(self) -> None:
        train, loop = self.run.recipe.train, self.run.loop
        if limit := limit_reached(train, loop):
            self.run.end_training(limit)
        if train.max_minutes:
            self.every_seconds = max(60 * train.max_minutes - loop.stopwatch.elapsed, _AT_ONCE)

    def on_training_end(self) -> None:
        if not self.run.progress.updates and self.run.ending["stop_reason"] != "callback":
            warn(NO_UPDATES)


def shares_done(train: TrainTable, loop: Loop) -> dict[str, float]:
    """Return, for each limit that is set, the share of it that the run has used."""
    progress, minutes = loop.progress, loop.stopwatch.elapsed / 60
    used = {"steps": progress.steps, "episodes": progress.episodes, "max_minutes": minutes}
    return {name: used[name] / limit for name in used if (limit := getattr(train, name))}


def limit_reached(train: TrainTable, loop: Loop) -> str | None:
    """Name the first limit that is reached. Every run takes at least one step."""
    reached = (limit for limit, share in shares_done(train, loop).items() if share >= 1)
    return next(reached, None) if loop.progress.steps else None
