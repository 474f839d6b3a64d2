"""An agent that was opened from a checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np

from qtool.backend import choose_backend, prepare_for_keras, start_keras
from qtool.errors import InputError, RunError
from qtool.experience.choices import greedy_actions
from qtool.experience.history import History
from qtool.experience.records import Array, Observations, View
from qtool.plugin.base import QFunction
from qtool.runs import checkpoint
from qtool.runs.loading import import_own_layers, load_model

_ONLY_COPY = np.zeros(1, int)


def open_q_function(path: Path, backend: str | None) -> QFunction:
    """The fastest way to a checkpoint's Q-values."""
    start_keras(choose_backend(backend))
    from qtool.learner.forward import q_function_of

    return q_function_of(load_model(path))


class TrainedAgent:
    """Plays greedily, one raw observation at a time. `qtool.load` makes one."""

    def __init__(self, path: Path, backend: str | None = None, *, trust: bool = False) -> None:
        def consent(risks: list[str]) -> None:
            if not trust:
                raise InputError(
                    f"Opening {path} would {risks[0]}. If you trust it, pass trust=True."
                )

        description = checkpoint.read_description(path)
        prepare_for_keras(choose_backend(backend))
        import_own_layers(path, description.recipe, consent, moved={})
        self._spaces = description.spaces
        self._history = History(self._spaces.leaves, count=1, length=description.history)
        self._is_first = True
        self._q = open_q_function(path, backend)

    def reset(self) -> None:
        """Begin a new episode: forget the frames seen so far."""
        self._is_first = True

    def act(self, observation: Any, mask: Any = None) -> Any:
        """The best legal action, as `env.step` takes it. The frame joins the history.

        Pass `info["action_mask"]` as the mask. One in a Dict observation is found by itself.
        """
        try:
            if mask is None:
                legal = self._spaces.read_mask(observation, {})
            else:
                legal = self._spaces.actions.read_mask(mask)
        except RunError as error:
            raise InputError(str(error)) from None
        if legal is not None and not legal.any():
            raise InputError("The mask allows no action. Once an episode is over, call `reset`.")
        q_values = self._q(self._history.push(self._view(observation)).observations)[0]
        self._is_first = False
        return self._spaces.actions.decode(int(greedy_actions(q_values, legal)))

    def q_values(self, observation: Any) -> Array:
        """[actions]: the unmasked values that `act` would choose from. The history stays as is."""
        return self._q(self._history.peek(self._view(observation)).observations)[0]

    def _view(self, observation: Any) -> View:
        try:
            frames = self._spaces.stack([self._spaces.read(observation)])
        except RunError as error:
            raise InputError(str(error)) from None
        observations = Observations(frames=frames)
        return View(copies=_ONLY_COPY, observations=observations, first=np.array([self._is_first]))
