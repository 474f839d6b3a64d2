"""The callback that ends training at `train.steps`, `train.episodes` or `train.max_minutes`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from qtool.errors import warn
from qtool.plugin import Callback, Progress, Schedule
from qtool.plugin.options import DEFAULT_RUN_STEPS
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe
from qtool.recipe.tables import TrainTable
from qtool.training.loop import Loop

if TYPE_CHECKING:
    from qtool.training.session import Session

NO_UPDATES = (
    "The run ends before its first update, so nothing is learned. "
    "Make it longer, or lower train.warmup_steps or train.every_steps."
)
_AT_ONCE = 1e-9  # seconds; 0 would mean never
_SECONDS_TO_A_FORECAST = 10, 60
_NEARLY_DONE = 0.9


class Limits(Callback):
    """Ends training at the first limit that is reached."""

    run: "Session"
    _has_warned = False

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
            elapsed, allowed = loop.stopwatch.elapsed, 60 * train.max_minutes
            wait = min(max(allowed / 4, _SECONDS_TO_A_FORECAST[0]), _SECONDS_TO_A_FORECAST[1])
            self.every_seconds = min(max(allowed - elapsed, _AT_ONCE), wait)
            if limit == "max_minutes" or elapsed >= max(allowed / 10, wait):
                self._check_the_schedules(max(allowed / elapsed, 1))

    def _check_the_schedules(self, factor: float) -> None:
        now = self.run.progress
        if self._has_warned or not (now.updates and now.steps):
            return
        steps, episodes = round(now.steps * factor), round(now.episodes * factor)
        for message in unfinished_schedules(self.run.recipe, steps, episodes):
            self._has_warned = True
            warn(message)

    def on_training_end(self) -> None:
        if not self.run.progress.updates and self.run.ending["stop_reason"] != "callback":
            warn(NO_UPDATES)


def unfinished_schedules(recipe: Recipe, steps: int, episodes: int) -> Iterator[str]:
    """Yield a message for each schedule that is cut short if time is up at these counts."""
    train = recipe.train
    minutes, planned = train.max_minutes or 0, train.steps or DEFAULT_RUN_STEPS
    if steps >= (train.steps or steps + 1) or episodes >= (train.episodes or episodes + 1):
        return
    if recipe.eval.patience_steps:  # its schedules cannot be meant to end with it
        return
    end = Progress(steps=steps, episodes=episodes, seconds=60 * minutes)
    for key, schedule in _schedules(recipe):
        if schedule.share_done(end) < _NEARLY_DONE:
            share = 1 if schedule.decay_minutes else min(schedule.decay_steps / planned, 1) or 1
            fix = f"To make it follow the clock, set {key}.decay_minutes = {minutes * share:.3g}."
            yield (
                f"train.max_minutes ends the run near step {steps:,}, where the schedule of {key} "
                f"is {schedule.share_done(end):.0%} done, and still at {schedule.at(end):.3g}. "
                + ("Move its points earlier." if schedule.points else fix)
            )


def _schedules(recipe: Recipe) -> Iterator[tuple[str, Schedule]]:
    for table in SLOTS:
        for options in (getattr(recipe, table).core, getattr(recipe, table).options):
            values = {table: options} | {f"{table}.{key}": value for key, value in options}
            yield from ((key, own) for key, own in values.items() if isinstance(own, Schedule))


def shares_done(train: TrainTable, loop: Loop) -> dict[str, float]:
    """Return, for each limit that is set, the share of it that the run has used."""
    progress, minutes = loop.progress, loop.stopwatch.elapsed / 60
    used = {"steps": progress.steps, "episodes": progress.episodes, "max_minutes": minutes}
    return {name: used[name] / limit for name in used if (limit := getattr(train, name))}


def limit_reached(train: TrainTable, loop: Loop) -> str | None:
    """Name the first limit that is reached. Every run takes at least one step or update."""
    reached = (limit for limit, share in shares_done(train, loop).items() if share >= 1)
    return next(reached, None) if loop.progress.steps or loop.progress.updates else None
