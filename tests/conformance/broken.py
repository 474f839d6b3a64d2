"""Plugins with one fault each."""

import subprocess
import sys
import threading
import time
from dataclasses import replace

import keras
import numpy as np
from keras import ops
from pydantic import field_validator

from qtool.plugin import (
    Batch,
    Callback,
    Observations,
    Options,
    Replay,
    greedy_actions,
    random_actions,
)
from qtool.scaffold.templates.agents import MyAgent
from qtool.scaffold.templates.environments import MyEnvironment
from qtool.scaffold.templates.exploration import MyExploration
from qtool.scaffold.templates.networks import MyNetwork


class NeedsAnOption(MyExploration):
    class Options(Options):
        size: int


class DoublesAnOption(MyExploration):
    class Options(Options):
        size: int = 1

        @field_validator("size")
        @classmethod
        def _doubled(cls, size):
            return 2 * size


class ListsAMetric(MyExploration):
    def metrics(self, progress):
        return {"last": self._last}


class TakesAMetricsName(MyExploration):
    def metrics(self, progress):
        return {"episodes": -1}


class NeedsToActFirst(MyExploration):
    def act(self, view, q, progress):
        self.values = q(view.observations)
        return super().act(view, q, progress)

    def observe(self, steps, progress):
        return self.values.std(axis=1)


class ActsForAllCopies(MyExploration):
    def act(self, view, q, progress):
        return np.ones(self.setup.count, int)


class GivesOneBonus(MyExploration):
    def observe(self, steps, progress):
        return 0.1


class ExploresIllegally(MyExploration):
    def act(self, view, q, progress):
        return random_actions(self.setup.rng, len(view.copies), 2, None)


class ExploresUnseeded(MyExploration):
    def act(self, view, q, progress):
        rows, masks = len(view.copies), view.observations.masks
        return random_actions(np.random.default_rng(), rows, 2, masks)


class ForgetsItsCount(MyExploration):
    seen = 0

    def observe(self, steps, progress):
        self.seen += 1
        return np.full(len(steps.copies), 1 / self.seen)


class SavesASet(MyExploration):
    def get_state(self):
        return {"seen": {1, 2}}


class TakesTheWorst(MyExploration):
    def act(self, view, q, progress):
        return greedy_actions(-q(view.observations), view.observations.masks)


class _Drawing(Replay):
    def batches(self, sizes, q, progress):
        for size in sizes:
            slots = self.draw((size, self.setup.batch_size))
            yield (
                slots,
                self.changed(self.ring.transitions(slots, gamma=self.setup.gamma), slots, q),
            )

    def draw(self, shape):
        return self.ring.draw(self.setup.rng, shape)

    def changed(self, batch, slots, q):
        return batch


class HasNoUpdateAxis(_Drawing):
    def draw(self, shape):
        return super().draw(shape[1:])


class PromisesTargets(_Drawing):
    gives = "targets"


class ValuesIllegalActions(_Drawing):
    gives = "targets"

    def changed(self, batch, slots, q):
        values = np.array([q(batch.successors.take(k)).max(-1) for k in range(len(slots))])
        targets = batch.rewards + batch.discounts * values
        return Batch(observations=batch.observations, actions=batch.actions, targets=targets)


class DrawsUnseeded(_Drawing):
    def draw(self, shape):
        return self.ring.draw(np.random.default_rng(), shape)


class ForgetsItsRing(_Drawing):
    def get_state(self):
        return {}

    def set_state(self, state):
        pass


class EndsAtATimeLimit(_Drawing):
    def changed(self, batch, slots, q):
        return replace(batch, discounts=batch.discounts * self.ring.continues(slots))


class GoesOnPastTheEnd(_Drawing):
    def changed(self, batch, slots, q):
        return replace(batch, discounts=np.full(slots.shape, self.setup.gamma))


class GivesAnotherDtype(MyEnvironment):
    def _observations(self, copies):
        return Observations(frames={"observation": self._cells[copies].astype(float)})


class ReusesItsArray(MyEnvironment):
    def _observations(self, copies):
        return Observations(frames={"observation": self._cells[copies[0] :]})


class NeverBegins(MyEnvironment):
    def step(self, actions):
        return replace(super().step(actions), first=np.zeros(len(actions), bool))


class AllowsNothing(MyEnvironment):
    def _observations(self, copies):
        masks = np.tile(self._cells[copies, None] != 3, 2)
        return replace(super()._observations(copies), masks=masks)


class IgnoresItsSeeds(MyEnvironment):
    def reset(self, seeds):
        super().reset([None] * len(seeds))


class SeedsOnlyOnce(MyEnvironment):
    def reset(self, seeds):
        if not hasattr(self, "_rngs"):
            super().reset(seeds)


class ForgetsItsGenerators(MyEnvironment):
    def set_state(self, state):
        super().set_state(state | {"rngs": self.get_state()["rngs"]})


class InRealTime(MyEnvironment):
    """Its environments are often busy, and its game is a process."""

    is_real_time = True
    game, calls = None, 0

    def start(self):
        words = [sys.executable, "-c", "import time; time.sleep(3)"]
        self.game = self.game or subprocess.Popen(words)

    def observe(self, copies):
        self.start()
        return super().observe(copies[(copies + self.calls) % 3 > 0])

    def step(self, actions):
        self.calls += 1
        return super().step(actions)

    def close(self):
        if self.game:
            self.game.kill()
            self.game.wait()


class StartsTooEarly(InRealTime):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.start()


class LeavesItsGame(InRealTime):
    def close(self):
        threading.Thread(target=self.game.wait).start()


class WaitsForItsGame(InRealTime):
    def step(self, actions):
        time.sleep(1.6)
        return super().step(actions)


class ForgetsAtClose(InRealTime):
    def metrics(self, progress):
        return {"rate": 1 / self.calls}

    def close(self):
        super().close()
        self.calls = None


class NeverBeginsInRealTime(NeverBegins, InRealTime):
    pass


class HasOneOutputPerAction(MyNetwork):
    def output(self, features, per_action):
        return super().output(features, 1)


class MixesItsBatch(MyNetwork):
    def body(self, encoded):
        return encoded - ops.mean(encoded, axis=0, keepdims=True)


class StartsUnseeded(MyNetwork):
    def body(self, encoded):
        start = keras.initializers.Constant(np.random.default_rng().random())
        return keras.layers.Dense(8, bias_initializer=start)(encoded)


class Scaling(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, inputs):
        return self.factor * inputs

    def get_config(self):
        return {"name": self.name}


class LosesAnArgument(MyNetwork):
    def body(self, encoded):
        return Scaling(3.0)(encoded)


class SeesNothing(MyNetwork):
    def body(self, encoded):
        return keras.layers.Dense(8, "relu", kernel_initializer="zeros")(encoded)


class _CountsItsReports:
    reports = 0

    def metrics(self, progress):
        self.reports += 1
        return {"reports": self.reports}


class NetworkWithUnsavedState(_CountsItsReports, MyNetwork):
    pass


class AgentWithUnsavedState(_CountsItsReports, MyAgent):
    pass


class AveragesItsLoss(MyAgent):
    def loss(self, batch, online, target):
        verdict = super().loss(batch, online, target)
        return replace(verdict, losses=ops.mean(verdict.losses))


class HidesALayer(MyAgent):
    def head(self, features, output):
        self.decoder = keras.layers.Dense(3)
        self.decoder.build(features.shape)
        return super().head(features, output)


class BootstrapsIllegally(MyAgent):
    def loss(self, batch, online, target):
        successors = replace(batch.successors, masks=None)
        return super().loss(replace(batch, successors=successors), online, target)


class DiscountsByItself(MyAgent):
    def loss(self, batch, online, target):
        return super().loss(replace(batch, discounts=self.setup.gamma), online, target)


class HeadStartsUnseeded(MyAgent):
    def head(self, features, output):
        return super().head(features + np.random.default_rng().random(), output)


class HeadLosesAnArgument(MyAgent):
    def head(self, features, output):
        return super().head(Scaling(3.0)(features), output)


class MisspellsAnEvent(Callback):
    def on_episodes(self, episode):
        pass


class ForgetsItsEpisodes(Callback):
    episodes = 0

    def on_episode(self, episode):
        self.episodes += 1


class ResetsAtEachStart(ForgetsItsEpisodes):
    def on_start(self):
        self.episodes = 0

    def metrics(self, progress):
        return {"counted": self.episodes}

    def get_state(self):
        return {"episodes": self.episodes}

    def set_state(self, state):
        self.episodes = state["episodes"]


class NeedsAnotherEnvironment(Callback):
    def on_start(self):
        self.run.set_env_attributes(level=2)


class KeepsATime(Callback):
    """It has no fault."""

    def on_start(self):
        self.started, self.log = time.time(), self.run.run_dir / "own.log"
