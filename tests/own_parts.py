"""What a user might name as `file.py:Name`: a kind for every table, and a wrapper."""

from dataclasses import replace

import gymnasium
import keras
import numpy as np

from qtool.plugin import EpsilonGreedy, Fraction, Options, Replay
from qtool_plugins.agents import Dqn
from qtool_plugins.environments.gymnasium import Gymnasium


def plain(inputs, width=8):
    return keras.layers.Dense(width, "relu")(inputs)


def with_dropout_and_batch_norm(inputs):
    return keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(plain(inputs)))


def convolutional(image):
    return keras.layers.Conv2D(2, 3)(image)


class Doubling(keras.Layer):
    def call(self, inputs):
        return 2 * inputs


def with_its_own_layer(inputs):
    return Doubling()(plain(inputs))


class Rigid(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, inputs):
        return self.factor * inputs


def with_a_rigid_layer(inputs):
    return Rigid(2)(inputs)


def with_a_lambda(inputs):
    return keras.layers.Lambda(lambda tensor: 2 * tensor)(inputs)


def returns_a_layer(inputs):
    return keras.layers.Dense(3)


class FixedOptions(Options):
    chance: Fraction = 0.5


class Fixed(EpsilonGreedy):
    Options = FixedOptions

    def epsilon(self, progress):
        return self.options.chance


class AnyStep(Replay):
    def batches(self, sizes, q, progress):
        for size in sizes:
            slots = self.ring.draw(self.setup.rng, (size, self.setup.batch_size))
            yield slots, self.ring.transitions(slots, gamma=self.setup.gamma)


class MyAgent(Dqn):
    def metrics(self, progress):
        return {"my_agent": 1}


class ALifeEachStep(Gymnasium):
    def step(self, actions):
        return replace(super().step(actions), terminal=np.ones(len(actions), bool))


class MyEnvironment(Gymnasium):
    def metrics(self, progress):
        return {"my_environment": 2}


class MyOptimizer(keras.optimizers.SGD):
    def __init__(self, learning_rate=0.1, momentum=0.5, **arguments):
        super().__init__(learning_rate, momentum, **arguments)


def pays(env, reward):
    return gymnasium.wrappers.TransformReward(env, lambda _: np.float32(reward))
