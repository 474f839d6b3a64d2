"""Small environments whose values are known, and ones that are wrong on purpose."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces


class Scripted(gymnasium.Env):
    """One state and two actions, unless a subclass says otherwise. `t` counts the steps."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.episodes += 1
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        outcome = self.outcome(action)
        return self.observe(), *outcome, self.info()

    def observe(self):
        return 0

    def info(self):
        return {}


class Truncated(Scripted):
    def outcome(self, action):
        return 1.0, False, self.t == 5


class Endless(Scripted):
    def outcome(self, action):
        return 1.0, False, False


class TerminatedAndTruncated(Scripted):
    def outcome(self, action):
        return np.float32(1), np.True_, np.True_


class MutatingChain(Scripted):
    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self):
        self.array = np.zeros(4, np.float32)

    def observe(self):
        self.array[:] = np.arange(4) == self.t
        return self.array

    def outcome(self, action):
        return float(self.t == 3), self.t == 3, False


class Alternating(Scripted):
    observation_space = spaces.Discrete(2)

    def observe(self):
        return self.episodes % 2

    def outcome(self, action):
        return float(self.observe() == 0), False, self.t == 2


class Masked(Scripted):
    """The illegal actions are never learned, so they keep a higher value than the legal one."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3, start=-1)

    def observe(self):
        return self.t

    def info(self):
        return {"action_mask": np.array([0, self.t == 0, self.t == 1], np.int8)}

    def outcome(self, action):
        if type(action) is not int or action != self.t - 1:
            raise AssertionError(f"illegal action {action!r}")
        return -1.0, self.t == 2, False


class MaskedInDict(Masked):
    observation_space = spaces.Dict(t=spaces.Discrete(3), action_mask=spaces.MultiBinary(3))

    def observe(self):
        return {"t": self.t, **super().info()}

    def info(self):
        return {}


class Cue(Scripted):
    """The first frame says which action pays at the third, so it takes a history of three."""

    observation_space = spaces.Discrete(3)

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return self.cue if self.t == 0 else 2

    def outcome(self, action):
        return float(self.t == 3 and action == self.cue), self.t == 3, False


class TenThrice(Scripted):
    def outcome(self, action):
        return 10.0, self.t == 3, False

    def info(self):
        return {"score": 7 * self.t, "name": "text", "is_success": False}


class WinLoseDraw(Scripted):
    """In turn: a win in one step, a loss in two, and a time limit after three."""

    def outcome(self, action):
        length = (self.episodes - 1) % 3 + 1
        is_last = self.t == length
        return is_last * [1, -1, 0][length - 1], is_last and length < 3, is_last and length == 3


class PaysTheAction(Scripted):
    def outcome(self, action):
        return action, True, False


class ShortOrLong(Scripted):
    def observe(self):
        if self.t == 0:
            self.length = self.np_random.choice([1, 21])
        return 0

    def outcome(self, action):
        return 1.0, self.t == self.length, False


class GloballyRandom(Scripted):
    def outcome(self, action):
        return random.random() + np.random.random(), self.t == 3, False  # noqa: NPY002


class Unseeded(Endless):
    observation_space = spaces.Box(0, 1, ())

    def observe(self):
        return np.random.default_rng().random()


class Composed(Scripted):
    observation_space = spaces.Dict(
        where=spaces.Box(np.float32([-5, 0, -np.inf]), np.float32([5, 100, np.inf])),
        picture=spaces.Box(0, 255, (3, 2), np.uint8),
        inner=spaces.Tuple((spaces.Discrete(3, start=4), spaces.MultiBinary(2))),
        dials=spaces.MultiDiscrete([2, 4], start=[1, -2]),
    )
    action_space = spaces.MultiDiscrete([2, 3], start=[1, 0])

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def outcome(self, action):
        assert self.action_space.contains(action)
        return float(action[1]), self.t == 4, False


class Faulty(Scripted):
    """Works for 150 steps."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, fault):
        self.fault, self.steps = fault, 0

    def is_now(self, fault):
        return self.fault == fault and self.steps > 150

    def observe(self):
        if self.is_now("shape"):
            return np.zeros(1)
        return np.full(2, np.nan if self.is_now("observation") else 0.5)

    def outcome(self, action):
        self.steps += 1
        if self.fault == "prints":
            print("hello from the environment")
        if self.is_now("raises"):
            raise ZeroDivisionError("[red]oops")
        return np.inf if self.is_now("reward") else 1.0, self.t == 5, False
