"""The conformance checks of an agent."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qtool.acting.environments import make_environment
from qtool.backend import choose_backend, start_keras
from qtool.conformance import task
from qtool.conformance.check import expect
from qtool.conformance.harness import PluginUnderTest, expect_metrics
from qtool.conformance.training import Training, checkpoint, expect_to_learn
from qtool.plugin import Batch, Loss, Observations, Progress, Tensor
from qtool.private_apis import without_importing_tensorflow
from qtool.recipe.recipe import Recipe
from qtool.training.preflight import reset_and_describe

_ROWS = 7
_FIXES = {
    task.FORK: "Multiply the successor's value by `batch.discounts`, which is 0 at an end, and "
    "learn only the action in `batch.actions`",
    task.LOOP: "Learn `batch.rewards` plus `batch.discounts` times the successor's value",
    task.APPROACH: "Value a successor by its best action",
}


def shapes(subject: PluginUnderTest) -> None:
    recipe = subject.recipe()
    for holds in sorted({"transitions", "targets"} & set(subject.plugin.accepts)):
        plan = replace(recipe.plan, batches_hold=holds)
        if not list(subject.plugin.conflicts(recipe.agent.options, plan)):
            _expect_shapes(recipe, holds)


def _expect_shapes(recipe: Recipe, holds: str) -> None:
    start_keras(choose_backend(recipe.backend))
    import keras

    from qtool.learner.model import build_models, with_noise

    with closing(make_environment(recipe.env)) as environment, without_importing_tensorflow():
        setup = replace(reset_and_describe(recipe, environment), batches_hold=holds)
        agent = recipe.agent.create(setup)
        models = build_models(setup, recipe.network.create(setup), agent, recipe.network.core)
    layers = [models.whole, *agent.extra_layers()]
    trained = {id(weight) for layer in layers for weight in layer.trainable_weights}

    def network(observations: Observations, training: bool = False) -> dict[str, Tensor]:
        inputs = with_noise(observations.frames, models.noise, keras.ops.zeros, keras.ops)
        return models.whole(inputs, training=training)

    verdict = agent.loss(_batch(holds), network, network)
    expect(isinstance(verdict, Loss), "`loss` gave no `Loss`", "Return a `qtool.plugin.Loss`")
    parts = {"losses": verdict.losses, "errors": verdict.errors, **verdict.metrics}
    for name, tensor in parts.items():
        expect(
            (shape := tuple(np.shape(tensor))) == (_ROWS,),
            f"For a batch of {_ROWS}, `{name}` has shape {shape}",
            "Give one number per sample: the learner weights and averages them",
        )
    for name, held in vars(agent).items():
        weights = held.trainable_weights if isinstance(held, keras.Layer) else ()
        expect(
            all(id(weight) in trained for weight in weights),
            f"The layer `{name}` would be neither trained nor saved",
            "Build it in `head`, and list it in `extra_layers`",
        )
    expect_metrics(agent, Progress())


def _batch(holds: str) -> Batch:
    from keras import ops

    seen = Observations(frames={"observation": ops.arange(_ROWS, dtype="int32") % 3})
    numbers = ops.ones(_ROWS) / 2
    rest: dict[str, Any] = {"rewards": numbers, "discounts": numbers, "successors": seen}
    actions = ops.arange(_ROWS, dtype="int32") % 2
    return Batch(
        observations=seen, actions=actions, **({"targets": numbers} if holds == "targets" else rest)
    )


def masks(subject: PluginUnderTest) -> None:
    fix = "Value a successor by its legal actions only: `batch.successors.masks`, unless None"
    expect_to_learn(subject, partial(task.expect_the_masked_value, fix=fix), masked=True)


def known_value(subject: PluginUnderTest) -> None:
    judge = partial(task.expect_the_values, fix_of=_FIXES.__getitem__)
    expect_to_learn(subject, judge, masked=False)


CHECKS = (shapes, masks, Training.seeding, Training.resume, checkpoint, known_value)
