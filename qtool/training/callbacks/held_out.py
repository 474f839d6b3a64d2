"""The callback that compares the agent with held-out episodes, where there is no environment."""

from typing import TYPE_CHECKING

import numpy as np

from qtool.experience.recurrence import RecurrentQ
from qtool.plugin import Array, Callback, Progress, State
from qtool.training.demonstrations import Demonstrations

if TYPE_CHECKING:
    from qtool.training.session import Session

_MOST_STEPS = 10_000


class HeldOut(Callback):
    """Measures what logged episodes can tell. None of it is the return that the agent would get."""

    run: "Session"

    def __init__(self, data: Demonstrations, every_steps: int | None) -> None:
        self._data, self.every_steps = data, every_steps
        slots = np.concatenate([np.arange(*span) for span in data.held_out.tolist()])
        self._slots = slots[np.linspace(0, len(slots) - 1, min(len(slots), _MOST_STEPS), dtype=int)]
        self.latest: dict[str, float] = {}

    def on_interval(self) -> None:
        data, ring, loop = self._data, self._data.ring, self.run.loop
        if isinstance(q := loop.learner.q, RecurrentQ):
            data.refresh_hidden_states(q, data.held_out)
        actions, slots = loop.setup.spaces.actions, self._slots

        def at(slots: Array) -> tuple[Array, Array | None]:
            values = np.concatenate([q(ring.observations(part)) for part in data.in_parts(slots)])
            return values, None if ring.masks is None else ring.masks[slots]

        (values, masks), logged = at(slots), ring.actions[slots]
        counts = np.bincount(
            actions.columns(ring.actions[ring.is_step]).ravel(), None, actions.count
        )
        commonest = actions.greedy(np.broadcast_to(counts, values.shape), masks)
        self.latest = {
            "held_out_agreement": float(np.mean(actions.greedy(values, masks) == logged)),
            "commonest_agreement": float(np.mean(commonest == logged)),
        }
        if "mean_q" in loop.learner.metric_totals:  # else its outputs are no values
            following = np.where(ring.terminal[slots], 0, actions.best_value(*at(slots + 1)))
            errors = (
                ring.rewards[slots] + loop.setup.gamma * following - actions.value(values, logged)
            )
            starts = data.held_out[:_MOST_STEPS, 0]
            self.latest |= {
                "held_out_td_error": float(np.abs(errors).mean()),
                "held_out_value": float(actions.best_value(*at(starts)).mean()),
                "held_out_return": float(data.returns[starts].mean()),
            }
        loop.stopwatch.lap("evaluation")

    def on_training_end(self) -> None:
        self.on_interval()

    def metrics(self, progress: Progress) -> dict[str, float]:
        return self.latest

    def result(self) -> dict[str, float]:
        named = {name.removeprefix("held_out_"): value for name, value in self.latest.items()}
        return {"episodes": len(self._data.held_out), **named}

    def get_state(self) -> State:
        return dict(self.latest)

    def set_state(self, state: State) -> None:
        self.latest = dict(state)
