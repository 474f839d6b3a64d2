"""Environments that are each built to cause one diagnosis."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.envs import Scripted


class Lock(Scripted):
    """The only reward needs 40 right actions in a row, which alternate."""

    observation_space = spaces.Discrete(41)

    def outcome(self, action):
        is_right = action == self.t % 2
        return float(is_right and self.t == 40), not is_right or self.t == 40, False

    def observe(self):
        return self.t


class Forgotten(Scripted):
    """The last action must repeat a cue that was shown two steps before it."""

    observation_space = spaces.Discrete(4)

    def observe(self):
        if not self.t:
            self.cue = int(self.np_random.integers(2))
        return 1 + min(self.t, 2) if self.t else self.cue

    def outcome(self, action):
        return float(self.t == 3 and action == self.cue), self.t == 3, False


class Hidden(Scripted):
    def outcome(self, action):
        return float(action == self.np_random.integers(2)), True, False


def pole_without_velocities():
    box = spaces.Box(-5, 5, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda o: o[::2], box
    )


class Stuck(Scripted):
    """Only a change of action moves on, and the observation never changes."""

    def outcome(self, action):
        if self.t == 1:
            self.first = action
        return -1.0, action != self.first, self.t == 50


class Drift(Scripted):
    """Its rewards are far smaller than a new network's outputs."""

    observation_space = spaces.Box(-1, 1, (8,))

    def observe(self):
        return self.np_random.uniform(-1, 1, 8).astype(np.float32)

    def outcome(self, action):
        return 1e-5 * self.np_random.integers(2), False, self.t == 20


class Turncoat(Scripted):
    """Pays the second action, but after 800 steps of training the first."""

    def __init__(self, turns=True):
        self.turns = turns

    def outcome(self, action):
        return float(action != (self.turns and self.episodes > 800)), True, False


class Many(Scripted):
    """Each of many states has its own right action, so that learning takes long."""

    observation_space = spaces.Discrete(200)
    action_space = spaces.Discrete(4)

    def observe(self):
        self.state = int(self.np_random.integers(200))
        return self.state

    def outcome(self, action):
        return float(action == self.state % 4), self.t == 20, False
