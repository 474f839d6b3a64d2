"""Environments in the styles that users of other libraries write."""

import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, TransformAction

BOARD = {}
CONNECTIONS = []


class Echo(gymnasium.Env):
    """Shows one of three lamps, and pays 1 for naming it, six times."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def __init__(self):
        self.board = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board.update(lamp=self.draw(), turn=0)
        return self.board["lamp"], {}

    def step(self, action):
        reward = float(action == self.board["lamp"])
        self.board.update(lamp=self.draw(), turn=self.board["turn"] + 1)
        return self.board["lamp"], reward, self.board["turn"] >= 6, False, {}

    def draw(self):
        return int(self.np_random.integers(3))


class EchoOnOneBoard(Echo):
    def __init__(self):
        self.board = BOARD


class EchoByGlobalGenerator(Echo):
    def draw(self):
        return random.randrange(3)


class EchoUnseeded(Echo):
    def draw(self):
        return random.SystemRandom().randrange(3)


class EchoUnseededOnOneBoard(EchoUnseeded, EchoOnOneBoard):
    pass


class EchoByConnection(Echo):
    """It connects in its constructor, or in its first `reset`."""

    def __init__(self, most=1, lazily=False, releases=True):
        super().__init__()
        self.most, self.releases = most, releases
        if not lazily:
            self.connect()

    def connect(self):
        if self not in CONNECTIONS:
            if len(CONNECTIONS) >= self.most:
                raise ConnectionError("no licence is free")
            CONNECTIONS.append(self)

    def reset(self, *, seed=None, options=None):
        self.connect()
        return super().reset(seed=seed)

    def close(self):
        if self.releases and self in CONNECTIONS:
            CONNECTIONS.remove(self)


THE_ECHO = Echo()


def the_echo():
    return THE_ECHO


class SlowEcho(Echo):
    def step(self, action):
        time.sleep(0.08)
        return super().step(action)


class Cards(gymnasium.Env):
    """Card n pays n + 1, and each is played once. Nothing stops a player from cheating."""

    observation_space = spaces.MultiBinary(3)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.turn = np.ones(3, np.int8), 0
        return self.observe(), self.info()

    def step(self, action):
        self.hand[action], self.turn = 0, self.turn + 1
        return self.observe(), action + 1.0, self.turn == 3, False, self.info()

    def observe(self):
        return self.hand.copy()

    def info(self):
        return {}


class CardsByMethod(Cards):
    def action_masks(self):
        return [bool(card) for card in self.hand]


class CardsThatGoOn(Cards):
    """Notices that the hand is empty only two steps later."""

    def __init__(self, name):
        self.name = name

    def info(self):
        return {self.name: self.hand.copy()}

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward * (self.turn <= 3), self.turn == 5, False, self.info()


class CardsByMethodTruncated(CardsByMethod):
    def step(self, action):
        observation, reward, is_over, _, info = super().step(action)
        return observation, reward, False, is_over, info


class CardsByOddMethod(Cards):
    def valid_action_mask(self):
        return self.hand


class CardsByKey(Cards):
    def __init__(self, seen="obs", mask="mask", is_declared=True):
        self.keys = seen, mask
        if is_declared:
            self.observation_space = spaces.Dict(dict.fromkeys(self.keys, spaces.MultiBinary(3)))

    def observe(self):
        return {key: self.hand.copy() for key in self.keys}


class CardsByInfo(Cards):
    def info(self):
        return {"action_masks": self.hand.copy()}


class MaskingWrapper(gymnasium.Wrapper):
    def action_masks(self):
        return self.unwrapped.hand


def masking_wrapper():
    return FlattenObservation(MaskingWrapper(Cards()))


def flattened(**keywords):
    return FlattenObservation(CardsByKey(**keywords))


def stacked():
    return FrameStackObservation(CardsByKey("observation", "action_mask"), 2)


def reversed_actions():
    return TransformAction(CardsByMethod(), lambda action: 2 - action, spaces.Discrete(3))


class Switches(gymnasium.Env):
    """Its four entries are a mask for each of two dimensions, not one for each combination."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.MultiDiscrete([2, 2])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}

    def action_masks(self):
        return np.array([True, False, False, True])


class Gives(gymnasium.Env):
    """Three steps that pay the action. The observation is `value`, or `last` at the end."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, value, last, truncates=False):
        self.observation_space, self.truncates = space, truncates
        self.value, self.last = value, last

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return self.value, {}

    def step(self, action):
        self.turn += 1
        is_over = self.turn == 3
        ends = is_over and not self.truncates, is_over and self.truncates
        return self.last if is_over else self.value, float(action), *ends, {}


_PAIR = spaces.Box(0, 9, (2,))
GIVEN = {
    "bare": (spaces.Box(0, 9, (1,)), 4, 4.5),
    "past_the_end": (spaces.Discrete(3), 2, 3),
    "none": (_PAIR, [1, 2], None),
    "short": (_PAIR, [1, 2], [1]),
    "nan": (_PAIR, [1, 2], [np.nan, 2]),
    "long": (_PAIR, [1, 2, 3], None),
    "just_outside": (spaces.Box(0, 1, (2,)), [0.5, 1.0004], [0, 0]),
    "text": (spaces.Dict(at=_PAIR, task=spaces.Text(9)), *[{"at": [1, 2], "task": "go"}] * 2),
}


def gives(case, truncates=False):
    return Gives(*GIVEN[case], truncates)


class Balance(gymnasium.Env):
    """Pays 1 for each step of leaning into the wind, for up to 700 steps."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wind, self.turn = 0, 0
        return self.wind, {}

    def step(self, action):
        stands = action == self.wind
        self.wind, self.turn = int(self.np_random.integers(2)), self.turn + 1
        return self.wind, float(stands), not stands, self.turn == 700, {}


class Dim(gymnasium.Env):
    """An image from 0 to 1, declared as 0 to 255. The lit row names the action that pays."""

    observation_space = spaces.Box(0, 255, (6, 6, 1), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, image = int(self.np_random.integers(2)), np.zeros((6, 6, 1), np.float32)
        image[self.row] = 1
        return image, {}

    def step(self, action):
        return None, float(action == self.row), True, False, {}


def car_in_cents():
    return gymnasium.wrappers.TransformReward(gymnasium.make("MountainCar-v0"), lambda r: r / 100)


def flattened_pole():
    return FlattenObservation(gymnasium.make("CartPole-v1"))


class Levels(gymnasium.Env):
    """Every reset moves on to the next level, whatever the seed. Level n takes n + 1 steps."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, levels):
        self.levels, self.level = levels, -1

    def reset(self, *, seed=None, options=None):
        self.level = self.left = (self.level + 1) % self.levels
        return 0, {}

    def step(self, action):
        self.left -= 1
        return 0, 1.0, self.left < 0, False, {}
