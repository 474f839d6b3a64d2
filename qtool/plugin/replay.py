"""The base class of replay buffers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from qtool.experience.records import Array, Batch, Progress, State, Steps
from qtool.experience.ring import FAILURE, SUCCESS, Ring
from qtool.plugin.base import Metric, Part, QFunction, Setup


class Replay(Part, ABC):
    """A replay buffer. `self.ring` stores the steps, and a subclass chooses which to learn from.

    replay.add(steps)
    for ids, batch in replay.batches(sizes, q, progress):
        replay.feedback(ids, learner.update(batch))
    """

    gives: ClassVar[str] = "transitions"
    """What its batches hold: "transitions" or precomputed "targets"."""
    glossary = {
        "replay_size": Metric(help="The number of steps in the replay buffer."),
        "sampled_steps": Metric(help="The number of samples learned from so far."),
        "sampled_successes": Metric(
            help="The samples so far that ended a successful episode.",
            label="{} successes",
            beside="sampled_steps",
        ),
        "sampled_failures": Metric(
            help="The samples so far that were a failure.",
            label="{} failures",
            beside="sampled_steps",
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
            memory=setup.memory,
        )
        self._sampled = [0, 0, 0]
        """The number of samples so far: ordinary, FAILURE and SUCCESS."""

    def add(self, steps: Steps) -> None:
        """Store one step of each environment. An override must call `super().add(steps)`."""
        self.ring.add(steps)

    @abstractmethod
    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Any, Batch]]:
        """For each K in `sizes`, yield the samples' ids and a batch [K, B, ...] for K updates.

        The ids, usually the slots, only come back in `feedback`. `q` is the online network, which
        has learned from one batch when the next is requested. All batches fill the same fields.
        """

    def feedback(self, ids: Any, errors: Array) -> None:
        """Receive the [K, B] errors of a batch, usually signed TD errors, e.g. for priorities.

        For sequences they are [K, B, T], with 0 for a step of weight 0.
        """

    def count_sampled(self, slots: Array) -> None:
        """Add a batch's slots to the metrics `sampled_steps`, `sampled_successes` and so on."""
        outcomes, sampled = self.ring._outcomes.take(slots).tobytes(), self._sampled
        failures, successes = outcomes.count(FAILURE), outcomes.count(SUCCESS)
        sampled[0] += len(outcomes) - failures - successes
        sampled[FAILURE] += failures
        sampled[SUCCESS] += successes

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
