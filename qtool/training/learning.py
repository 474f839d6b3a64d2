"""The half of the loop that turns steps into updates."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qtool.experience.records import Progress, State, Steps
from qtool.plugin.agent import Agent
from qtool.plugin.base import Part
from qtool.plugin.network import Network
from qtool.plugin.replay import Replay
from qtool.plugin.schedule import Schedule
from qtool.training.cadence import chunks
from qtool.training.doubts import Doubts
from qtool.training.helper import Helper
from qtool.training.random_shift import RandomShift
from qtool.training.stopwatch import Stopwatch

if TYPE_CHECKING:
    from qtool.learner.learner import Learner


@dataclass(kw_only=True)
class Learning:
    """Only the helper's jobs may change it, or ask for its state."""

    replay: Replay
    network: Network
    agent: Agent
    learner: "Learner"
    learning_rate: Schedule
    shift: RandomShift
    progress: Progress
    helper: Helper
    stopwatch: Stopwatch
    skipped_updates: int = 0

    def __post_init__(self) -> None:
        self._doubts = Doubts(self.agent, self.replay.ring)
        self._thread = ThreadPoolExecutor(1, "learning")  # started by its first job

    def take(self, steps: Steps, updates_so_far: int) -> None:
        """Store the steps, and make the updates that are still missing."""
        self.replay.add(steps)
        self.stopwatch.lap("replay")
        due = self._due(updates_so_far)
        if due > 0 and self.helper.is_behind:
            self.skipped_updates += due
        elif due > 0:
            self._learn(due, self.stopwatch.lap)

    def begin_to_catch_up(self, updates_so_far: int) -> Future[None] | None:
        """Make any missing updates on another thread. Touch nothing here until they are done."""
        due = self._due(updates_so_far)
        return self._thread.submit(self._learn, due, lambda phase: None) if due > 0 else None

    def _due(self, updates_so_far: int) -> int:
        return updates_so_far - self.progress.updates - self.skipped_updates

    def _learn(self, due: int, lap: Callable[[str], None]) -> None:
        learner, progress = self.learner, self.progress
        if not progress.updates:
            learner.center_images_on(self.replay.ring)
        self._doubts.ask_if_due(progress.steps)
        rate = self.learning_rate.at(progress)
        sizes = chunks(due, learner.fused_updates)
        for ids, batch in self.replay.batches(sizes, learner.q, progress):
            batch = self.shift.apply(batch)
            lap("replay")
            phase = "learning" if learner.is_compiled else "compiling"
            errors = learner.update(batch, rate)
            progress.updates += len(errors)
            lap(phase)
            self.replay.feedback(ids, errors)

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for plugin in self._plugins().values():
            metrics |= plugin.metrics(self.progress)
        metrics["learning_rate"] = self.learning_rate.at(self.progress)
        if self.skipped_updates:
            metrics["skipped_updates"] = self.skipped_updates
        return metrics

    def get_state(self) -> State:
        return {
            "updates": [self.progress.updates, self.skipped_updates],
            "generators": {name: rng.bit_generator.state for name, rng in self._rngs().items()},
            "learner": self.learner.get_state(),
            **{name: plugin.get_state() for name, plugin in self._plugins().items()},
        }

    def set_state(self, state: State) -> None:
        self.progress.updates, self.skipped_updates = state["updates"]
        for name, rng in self._rngs().items():
            rng.bit_generator.state = state["generators"][name]
        self.learner.set_state(state["learner"])
        for name, plugin in self._plugins().items():
            plugin.set_state(state[name])

    def _plugins(self) -> dict[str, Part]:
        return {"replay": self.replay, "network": self.network, "agent": self.agent}

    def _rngs(self) -> dict[str, Any]:
        own = {"shift": self.shift.rng, "noise": self.learner.rng}
        return own | {name: plugin.setup.rng for name, plugin in self._plugins().items()}
