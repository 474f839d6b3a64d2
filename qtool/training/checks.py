"""Catching what an environment gets wrong before it is learned from."""

import math

import numpy as np

from qtool.errors import RunError
from qtool.experience.records import Array, Observations, Steps, View

_FEW = 32  # numbers, which Python looks through in less time than a call of NumPy takes


def check_view(view: View) -> None:
    """Only an episode's first observation is new here: `check_steps` has seen the others."""
    if any(view.first.tolist()):
        _check_observations(view.observations, None)


def check_steps(steps: Steps) -> None:
    _check_finite(steps.rewards, "reward")
    _check_observations(steps.next_observations, steps.terminal)


def _check_observations(observations: Observations, terminal: Array | None) -> None:
    for name, frames in observations.frames.items():
        if frames.dtype.kind == "f":
            _check_finite(frames, name)
    if observations.masks is not None:
        can_go_on = observations.masks.any(axis=1)
        if not (can_go_on if terminal is None else can_go_on | terminal).all():
            raise RunError(
                "The environment's `action_mask` allows no action, but the episode has not "
                "terminated. Allow an action that waits, or terminate the episode."
            )


def _check_finite(values: Array, field: str) -> None:
    if values.size <= _FEW and math.isfinite(sum(values.ravel().tolist())):
        return
    is_finite = np.isfinite(values)
    if np.count_nonzero(is_finite) < values.size:
        raise RunError(
            f"The environment gave {values[~is_finite][0]} in `{field}`. "
            "Make it give finite numbers only; look for a division by zero or an overflow."
        )
