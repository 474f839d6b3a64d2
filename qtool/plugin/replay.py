"""The contract of a replay."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from qtool.experience.records import Array, Batch, Progress, State, Steps
from qtool.experience.ring import FAILURE, SUCCESS, Ring
from qtool.plugin.base import Metric, Part, QFunction, Setup


class Replay(Part, ABC):
    """Chooses which of the ring's steps are learned from.

    replay.add(steps)
    for ids, batch in replay.batches(sizes, q, progress):
        replay.feedback(ids, learner.update(batch))
    """

    gives: ClassVar[str] = "transitions"
    """What its batches hold: "transitions" or finished "targets"."""
    glossary = {
        "replay_size": Metric(help="Steps stored."),
        "sampled_steps": Metric(help="Samples learned from so far."),
        "sampled_successes": Metric(
            help="Those of them that ended a successful episode.",
            label="{} successes",
            beside="sampled_steps",
        ),
        "sampled_failures": Metric(
            help="Those of them that were a failure.", label="{} failures", beside="sampled_steps"
        ),
    }

    def __init__(self, options: Any, setup: Setup) -> None:
        super().__init__(options, setup)
        self.ring = Ring(
            setup.spaces,
            capacity=setup.capacity,
            count=setup.count,
            history=setup.history,
            masked=setup.masked,
        )
        self._sampled = [0, 0, 0]
        """By outcome."""

    def add(self, steps: Steps) -> None:
        self.ring.add(steps)

    @abstractmethod
    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Any, Batch]]:
        """For each K of `sizes`, a batch [K, B, ...] and whatever identifies its samples.

        The sizes add up to the updates that are due now. The network has learned from one batch
        by the time that the next is asked for. All batches of a run fill the same fields.
        """

    def feedback(self, ids: Any, errors: Array) -> None:
        """Hear the errors [K, B] of a batch."""

    def count_sampled(self, slots: Array) -> None:
        """Call this with a batch's slots, to have its successes and failures reported."""
        outcomes = self.ring._outcomes.take(slots).tobytes()
        for outcome in (0, FAILURE, SUCCESS):
            self._sampled[outcome] += outcomes.count(outcome)

    def metrics(self, progress: Progress) -> dict[str, float]:
        return {
            "replay_size": len(self.ring),
            "sampled_steps": sum(self._sampled),
            "sampled_successes": self._sampled[SUCCESS],
            "sampled_failures": self._sampled[FAILURE],
        }

    def get_state(self) -> State:
        return {"ring": self.ring.get_state(), "sampled": list(self._sampled)}

    def set_state(self, state: State) -> None:
        self.ring.set_state(state["ring"])
        self._sampled = list(map(int, state["sampled"]))
