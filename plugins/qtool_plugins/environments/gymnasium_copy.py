"""One copy of a Gymnasium environment."""

from array import array
from typing import Any

import numpy as np

from qtool.plugin import Array, RunError, Spaces, State

_NEW_API = (
    "Gymnasium's `reset(seed=None, options=None)` returns (observation, info), and its `step` "
    "returns (observation, reward, terminated, truncated, info)."
)


class Copy:
    """An environment and its open episode.

    An environment cannot be stored without pickle, but an episode can: it is the seed or the
    generator's state at its reset, and the actions since.
    """

    def __init__(self, env: Any, spaces: Spaces) -> None:
        self.env = env
        self.is_over = True
        self.actions = array("h")
        self.leaves: list[Array] = []
        self.mask: Array | None = None
        self._spaces = spaces
        self._next_seed: int | None = None
        self._origin: State = {}

    def end_episode(self, next_seed: int | None) -> None:
        self.is_over = True
        self._next_seed = next_seed

    def begin_episode(self) -> None:
        self._origin = self._next_origin()
        result = self.env.reset(seed=self._next_seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise RunError(f"The environment's `reset` returned no `info`. {_NEW_API}")
        self.leaves = self._spaces.read(result[0])
        self.mask = self._spaces.read_mask(*result)
        self.is_over, self._next_seed, self.actions = False, None, array("h")

    def step(self, action: int) -> tuple[float, bool, bool, dict[str, Any]]:
        """The reward, whether it is terminal, whether the episode is over, and the `info`."""
        result = self.env.step(self._spaces.actions.decode(action))
        if len(result) != 5:
            raise RunError(f"The environment's `step` returned {len(result)} values. {_NEW_API}")
        observation, reward, terminated, truncated, info = result
        self.actions.append(action)
        self.leaves = self._spaces.read(observation)
        mask = self._spaces.read_mask(observation, info)
        if not terminated:  # a terminal state needs no mask, and often has none
            self.mask = mask
        self.is_over = bool(terminated or truncated)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        return float(reward), bool(terminated), self.is_over, info

    def _next_origin(self) -> State:
        if self._next_seed is not None:
            return {"seed": self._next_seed}
        return {"generator": self.env.np_random.bit_generator.state}

    def get_state(self) -> State:
        if self.is_over:
            return {"origin": self._next_origin()}
        return {"origin": self._origin, "actions": np.array(self.actions), "leaves": self.leaves}

    def restore(self, state: State) -> bool:
        """Play the saved episode again. If it goes another way, end it and return False."""
        self.end_episode(next_seed=state["origin"].get("seed"))
        if "generator" in state["origin"]:
            self.env.np_random.bit_generator.state = state["origin"]["generator"]
        if "actions" not in state:
            return True
        self.begin_episode()
        for action in state["actions"].tolist():
            if self.is_over or not (self.mask is None or self.mask[action]):
                self.is_over = True
                break
            self.step(action)
        self.is_over |= not all(map(np.array_equal, self.leaves, state["leaves"]))
        return not self.is_over
