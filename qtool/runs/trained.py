"""A trained agent that acts on raw observations."""

from pathlib import Path
from typing import Any

import numpy as np

from qtool.acting.actor import Actor, greedy_policy
from qtool.backend import choose_backend, prepare_for_keras, start_keras
from qtool.errors import InputError, RunError
from qtool.plugin import Array, Observations, QFunction, Spaces, View
from qtool.runs import checkpoint
from qtool.runs.loading import import_own_layers, load_model

_ONE_ENVIRONMENT = np.zeros(1, int)


def open_q_function(path: Path, backend: str | None) -> QFunction:
    """Load a checkpoint, and return the fastest function for its Q-values."""
    start_keras(choose_backend(backend))
    from qtool.learner.forward import q_function_of

    return q_function_of(load_model(path))


class TrainedAgent:
    """Acts greedily on one raw observation at a time. `qtool.load` makes one."""

    _is_first = True

    def __init__(self, path: Path, backend: str | None = None, *, trust: bool = False) -> None:
        def consent(risks: list[str]) -> None:
            if not trust:
                raise InputError(
                    f"Opening {path} would {risks[0]}. If you trust it, pass trust=True."
                )

        description = checkpoint.read_description(path)
        prepare_for_keras(choose_backend(backend))
        import_own_layers(path, description.recipe, consent, moved={})
        q = open_q_function(path, backend)
        self._actor = Actor(description.spaces, q, greedy_policy(), history=description.history)

    def reset(self) -> None:
        """Begin a new episode, which empties the frame stack."""
        self._is_first = True

    def act(self, observation: Any, mask: Any = None) -> Any:
        """Return the best legal action, as `env.step` takes it, and add the frame to the stack.

        Pass `info["action_mask"]` as the mask. One in a Dict observation is found by itself.
        """
        spaces = self._actor.spaces
        try:
            if mask is None:
                legal = spaces.read_mask(observation, {})
            else:
                legal = spaces.actions.read_mask(mask)
        except RunError as error:
            raise InputError(str(error)) from None
        if legal is not None and not legal.any():
            raise InputError("The mask allows no action. Once an episode is over, call `reset`.")
        (action,) = self._actor.act(self._view(observation, None if legal is None else legal[None]))
        self._is_first = False
        return spaces.actions.decode(int(action))

    def q_values(self, observation: Any) -> Array:
        """Return the unmasked Q-values that `act` would choose from. The frame stack is kept."""
        return self._actor.q_values(self._view(observation))[0]

    def _view(self, observation: Any, masks: Array | None = None) -> View:
        try:
            frames = self._actor.spaces.stack([self._actor.spaces.read(observation)])
        except RunError as error:
            raise InputError(str(error)) from None
        observations, first = Observations(frames=frames, masks=masks), np.array([self._is_first])
        return View(copies=_ONE_ENVIRONMENT, observations=observations, first=first)


class LiveAgent(TrainedAgent):
    """Acts on the current weights of a run that is training, for a callback."""

    def __init__(self, spaces: Spaces, q: QFunction, history: int) -> None:
        self._actor = Actor(spaces, q, greedy_policy(), history=history)
