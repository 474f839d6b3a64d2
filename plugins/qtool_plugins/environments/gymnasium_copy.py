"""One copy of a Gymnasium environment."""

from array import array
from typing import Any

import numpy as np

from qtool.plugin import Array, RunError, Spaces, State
from qtool_plugins.environments.gymnasium_generators import (
    get_generators,
    globals_fingerprint,
    set_generators,
)


class Copy:
    """An environment and its latest episode.

    An environment cannot be stored without pickle, but an episode can: it is the seed and the
    generators' states at its reset, and the actions since.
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
        self._total_reward = 0.0

    def end_episode(self, next_seed: int | None) -> None:
        self.is_over = True
        self._next_seed = next_seed

    def begin_episode(self) -> None:
        seed = self._next_seed
        self._origin = {"seed": seed, "generators": get_generators(self.env)}
        observation, info = self.env.reset(seed=seed)
        self.leaves = self._spaces.read(observation)
        self.mask = self._spaces.read_mask(observation, info)
        self.is_over, self._next_seed = False, None
        self.actions, self._total_reward = array("h"), 0.0

    def step(self, action: int) -> tuple[float, bool, bool, dict[str, Any]]:
        """The reward, whether it is terminal, whether the episode is over, and the `info`."""
        result = self.env.step(self._spaces.actions.decode(action))
        observation, reward, terminated, truncated, info = result
        self.actions.append(action)
        self.leaves = self._spaces.read(observation)
        try:
            reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
            self.is_over = bool(terminated or truncated)
        except (TypeError, ValueError) as error:
            raise RunError(
                "The environment's `step` must give one number as the reward and two booleans "
                f"after it, but gave {repr(result[1:4])[:200]}."
            ) from error
        if not terminated:  # a terminal state needs no mask, and often has none
            self.mask = self._spaces.read_mask(observation, info)
        self._total_reward += reward
        return reward, bool(terminated), self.is_over, info

    def get_state(self) -> State:
        if self._next_seed is not None:
            return {"next_seed": self._next_seed}
        return {
            "origin": self._origin,
            "actions": np.array(self.actions),
            "leaves": self.leaves,
            "total_reward": self._total_reward,
            "is_over": self.is_over,
        }

    def restore(self, state: State, *, spare_seed: int) -> bool:
        """Play the latest episode again, even a finished one: that shows whether it can be done.

        If it goes another way, the next episode begins from the spare seed and this is False.
        """
        if "next_seed" in state:
            self.end_episode(state["next_seed"])
            return True
        set_generators(self.env, state["origin"]["generators"])
        self.end_episode(state["origin"]["seed"])
        untouched = globals_fingerprint()
        self.begin_episode()
        for action in state["actions"].tolist():
            if self.is_over or not (self.mask is None or self.mask[action]):
                break
            self.step(action)
        outcome = len(self.actions), self._total_reward, self.is_over
        is_back = outcome == (len(state["actions"]), state["total_reward"], state["is_over"])
        # What it drew from the global generators is not known, and may not have shown yet.
        is_back = is_back and globals_fingerprint() == untouched
        if is_back and all(map(np.array_equal, self.leaves, state["leaves"])):
            return True
        self.end_episode(spare_seed)
        return False
