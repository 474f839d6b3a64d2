"""The conformance checks of a network."""

from dataclasses import asdict
from unittest import SkipTest

import numpy as np
from gymnasium import spaces

from qtool.backend import choose_backend, start_keras
from qtool.conformance import task
from qtool.conformance.check import expect
from qtool.conformance.harness import PluginUnderTest, expect_metrics
from qtool.conformance.training import Training, checkpoint, expect_to_learn, fits
from qtool.experience.records import Batch, Progress
from qtool.experience.spaces import Spaces
from qtool.plugin.agent import Agent, Loss, NetworkCall, OutputLayer
from qtool.plugin.base import Setup, Tensor
from qtool.private_apis import without_importing_tensorflow

_ACTIONS, _PER_ACTION, _ROWS = 3, 5, 4
_IMAGE, _VECTOR = spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Box(-1, 1, (2,))
_OBSERVATIONS = (_VECTOR, spaces.Discrete(4), _IMAGE, spaces.Dict(eye=_IMAGE, speed=_VECTOR))


class _Distributional(Agent):
    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        shape = (atoms := output(features, _PER_ACTION)).shape
        expect(
            tuple(shape[1:]) == (_ACTIONS * _PER_ACTION,),
            f"For {_ACTIONS} actions and per_action = {_PER_ACTION}, `output` gave shape {shape}",
            "Give [batch, actions × per_action], which a distributional agent needs",
        )
        return {"q": output(features, 1), "atoms": atoms}

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        raise NotImplementedError("It is only built.")


def shapes(subject: PluginUnderTest) -> None:
    recipe = subject.recipe()
    pairs = [(s, Spaces.from_gymnasium(s, spaces.Discrete(_ACTIONS))) for s in _OBSERVATIONS]
    if not (fitting := [(space, given) for space, given in pairs if fits(recipe, given)]):
        raise SkipTest("It takes none of the kit's observations.")
    start_keras(choose_backend(recipe.backend))
    from qtool.learner.model import build_models

    for space, given in fitting:
        setup = Setup(spaces=given, rng=np.random.default_rng(0), **asdict(recipe.plan))
        network, agent = recipe.network.create(setup), _Distributional(None, setup)
        with without_importing_tensorflow():
            model = build_models(setup, network, agent, recipe.network.core).q
        for weight in model.trainable_weights:  # zeros would hide any fault
            weight.assign(setup.rng.normal(0, 0.1, weight.shape))
        space.seed(0)
        rows = [given.read(space.sample()) for _ in range(_ROWS)]
        together, alone = (
            np.array(model(frames if len(frames) > 1 else frames["observation"]))
            for frames in (given.stack(rows), given.stack(rows[:1]))
        )
        expect(
            np.allclose(together[:1], alone, rtol=1e-3, atol=1e-4 * np.abs(together).max()),
            f"On {given.describe()}, a row's Q-values change with the rest of its batch",
            "Reduce over no batch axis, and be random only in training",
        )
        expect_metrics(network, Progress())


def known_value(subject: PluginUnderTest) -> None:
    fix = "Let the observation, and the gradient, through to the output. No layer may be stuck at 0"
    expect_to_learn(subject, lambda q: task.expect_the_values(q, lambda _: fix), masked=False)


CHECKS = (shapes, Training.seeding, Training.resume, checkpoint, known_value)
