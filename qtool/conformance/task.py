"""A task of three states whose values are known."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qtool.conformance.check import expect
from qtool.experience.records import Array

GAMMA = 0.5
LOOP, APPROACH, FORK = STATES = (0, 1, 2)
FORMS = ("vector", "number", "image", "large image")
_SIDES = {"image": 39, "large image": 84}
_TOLERANCE = 0.15  # a return over several steps also counts the exploring ones


class Known(gymnasium.Env[Any, Any]):
    """Three states, in any of which an episode may begin.

    LOOP pays 1 per step until a time limit. APPROACH pays nothing and leads to FORK. There the
    episode terminates, and the reward is the action, 0 or 1. With masks, only action 0 is legal
    in FORK after APPROACH.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, form: str = "number", masked: bool = False) -> None:
        self._form, self._masked = form, masked
        example = np.asarray(observation_of(LOOP, form))
        self.observation_space = (
            spaces.Discrete(3) if form == "number" else spaces.Box(0, 1, example.shape)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps = int(self.np_random.integers(3)), 0
        return observation_of(self._state, self._form), self._info()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        left, self._steps = self._state, self._steps + 1
        self._state = FORK if left == APPROACH else LOOP
        reward = {LOOP: 1, APPROACH: 0, FORK: action}[left]
        ends = left == FORK, left == LOOP and self._steps == 2
        return observation_of(self._state, self._form), reward, *ends, self._info()

    def _info(self) -> dict[str, Any]:
        has_approached = self._state == FORK and self._steps > 0
        return {"action_mask": np.array([True, not has_approached])} if self._masked else {}


def observation_of(state: int, form: str) -> Any:
    if form == "number":
        return state
    vector = np.eye(3, dtype=np.float32)[state]
    if form == "vector":
        return vector
    return np.tile(vector.repeat(_SIDES[form] // 3), (_SIDES[form], 1))


def env_table(form: str, *, masked: bool, **keys: Any) -> dict[str, Any]:
    kwargs = {"form": form, "masked": masked}
    return {"id": f"{__name__}:Known", "kwargs": kwargs, "count": 3, **keys}


def expect_the_values(q_values: Array, fix_of: Callable[[int], str]) -> None:
    """Check [3, 2] Q-values that were learned without masks."""
    cases = {
        FORK: (1.0, "A last step whose best action pays 1"),
        LOOP: (1 / (1 - GAMMA), "A state that pays 1 for ever, but for a time limit,"),
        APPROACH: (GAMMA, "The state before a choice between 0 and 1"),
    }
    for state, (right, case) in cases.items():
        learned = q_values[state].max()
        expect(
            abs(learned - right) < _TOLERANCE,
            f"{case} is worth {right:g} at γ = {GAMMA}, but was learned as {learned:.2f}",
            fix_of(state),
        )


def expect_the_masked_value(q_values: Array, fix: str) -> None:
    """Check [3, 2] Q-values that were learned with masks."""
    learned = q_values[APPROACH].max()
    expect(
        abs(learned) < _TOLERANCE,
        f"A state after which the only legal action pays 0 was learned as worth {learned:.2f}",
        fix,
    )
