"""Policies for `qtool record`, and a task that only they can find the reward of."""

import random
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.box2d import lunar_lander

heuristic: Any = lunar_lander.heuristic
_DIGITS = 40
_CODE = np.random.default_rng(0).integers(4, size=_DIGITS).tolist()


class Lock(gymnasium.Env[Any, Any]):
    """A code of 40 digits from 0 to 3. A wrong one ends the episode, and only the last one pays.

    The observation is the place in the code, beside four numbers of noise.
    """

    observation_space = gymnasium.spaces.Dict(
        place=gymnasium.spaces.Discrete(_DIGITS + 1), noise=gymnasium.spaces.Box(-1, 1, (4,))
    )
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place = 0
        return self._observe(), {}

    def step(self, action: int) -> Any:
        is_right = action == _CODE[self.place]
        self.place += is_right
        is_open = self.place == _DIGITS
        return self._observe(), float(is_open), is_open or not is_right, False, {}

    def _observe(self) -> dict[str, Any]:
        return {"place": self.place, "noise": self.np_random.uniform(-1, 1, 4).astype(np.float32)}


def locksmith(observation: Any) -> int:
    return _CODE[observation["place"]]


def squinting(observation: Any, env: Any) -> int:
    """LunarLander's heuristic, misled about where the pad is and how fast it falls."""
    return int(heuristic(env, observation + np.array([0.5, 0, 0, 0.25, 0, 0, 0, 0])))


class _Careless:
    """Takes a share of its actions at random, and draws that share anew for each episode."""

    def __init__(self, least: float, most: float) -> None:
        self._range, self._share = (least, most), 0.0
        self._generator: object = None

    def choose(self, action: int, env: Any) -> int:
        if env.np_random is not self._generator:  # each episode is seeded
            self._generator, self._share = env.np_random, random.uniform(*self._range)
        return random.randrange(env.action_space.n) if random.random() < self._share else action


_POLE, _LANDER = _Careless(0.3, 1), _Careless(0, 0.6)


def mixed_pole(observation: Any, env: Any) -> int:
    """Half of the episodes are of a rule that balances, and half of one that lets the cart run."""
    x, speed, angle, spin = observation
    is_good = env.np_random.bit_generator.seed_seq.entropy % 2
    push = angle + 0.5 * spin + (0.05 * x + 0.1 * speed if is_good else 0.1)
    return _POLE.choose(int(push > 0), env)


def mixed_lander(observation: Any, env: Any) -> int:
    """Half of the episodes are the heuristic's, and half are `squinting`."""
    is_good = env.np_random.bit_generator.seed_seq.entropy % 2
    action = int(heuristic(env, observation)) if is_good else squinting(observation, env)
    return _LANDER.choose(action, env)
