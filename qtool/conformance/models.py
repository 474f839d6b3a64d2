"""The conformance checks of networks and agents, which are trained through the real loop."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import SkipTest

import numpy as np
from gymnasium import spaces

from qtool.acting.environments import make_environment
from qtool.backend import choose_backend, start_keras
from qtool.conformance import task
from qtool.conformance.check import Failure, expect
from qtool.conformance.harness import STEPS, Harness, PluginUnderTest, expect_metrics
from qtool.errors import Diverged
from qtool.experience.records import Array, Batch, Observations, Progress, State
from qtool.experience.spaces import Spaces
from qtool.plugin.agent import Agent, Loss, NetworkCall, OutputLayer
from qtool.plugin.base import Setup, Tensor
from qtool.private_apis import without_importing_tensorflow
from qtool.recipe.recipe import Recipe
from qtool.runs.loading import check_that_it_can_be_stored, load_model
from qtool.training.assembly import assemble
from qtool.training.preflight import network_misfits, reset_and_describe

_RATES = (3e-3, 3e-2, 3e-4)  # what suits a table is too much for a deep network
_ACTIONS, _PER_ACTION, _ROWS = 3, 5, 7
_IMAGE, _VECTOR = spaces.Box(0, 255, (84, 84, 3), np.uint8), spaces.Box(-1, 1, (2,))
_OBSERVATIONS = (_VECTOR, spaces.Discrete(4), _IMAGE, spaces.Dict(eye=_IMAGE, speed=_VECTOR))
_FIXES = {
    task.FORK: "Multiply the successor's value by `batch.discounts`, which is 0 at an end, and "
    "learn only the action in `batch.actions`",
    task.LOOP: "Learn `batch.rewards` plus `batch.discounts` times the successor's value",
    task.APPROACH: "Value a successor by its best action",
}


def fits(recipe: Recipe, spaces: Spaces) -> bool:
    return not any(network_misfits(recipe, spaces))


def form_for(subject: PluginUnderTest) -> str:
    """Return the first of the task's observations that the network takes."""
    recipe = subject.recipe()
    for form in task.FORMS:
        env = task.Known(form)
        if fits(recipe, Spaces.from_gymnasium(env.observation_space, env.action_space)):
            return form
    raise SkipTest(f"It takes none of the kit's observations: {', '.join(task.FORMS)}.")


class Training(Harness):
    source_of_randomness = "`self.setup.rng`, `self.noise` or Keras's layers"

    def __init__(
        self, subject: PluginUnderTest, *, masked: bool = False, rate: float = _RATES[0]
    ) -> None:
        form = form_for(subject)
        changes = {
            "env": task.env_table(form, masked=masked),
            "exploration.end": 0.2,
            "optimizer.learning_rate": {"start": rate, "end": rate / 20},
        }
        self.recipe = recipe = subject.recipe(changes)
        self.loop = assemble(recipe, make_environment(recipe.env))
        spaces = self.loop.environment.spaces
        self.frames = spaces.stack([spaces.read(task.observation_of(s, form)) for s in task.STATES])

    def q_values(self) -> Array:
        return np.array(self.loop.learner.q(Observations(frames=self.frames)))

    def play(self, steps: int) -> list[Any]:
        progress, stepping = self.loop.progress, self.loop.run()
        end = progress.steps + steps
        while progress.steps < end:
            next(stepping)
        return [self.q_values(), self.loop.metrics()]

    def get_state(self) -> State:
        return {"loop": self.loop.get_state(), "trainer": self.loop.trainer.get_state()}

    def set_state(self, state: State) -> None:
        self.loop.set_state(state["loop"])
        self.loop.trainer.set_state(state["trainer"])

    def close(self) -> None:
        self.loop.environment.close()


def checkpoint(subject: PluginUnderTest) -> None:
    with closing(Training(subject)) as training, TemporaryDirectory() as folder:
        training.play(150)
        expected = training.q_values()
        model, tables = training.loop.learner.q_model(), training.recipe.to_tables()
        check_that_it_can_be_stored(model, tables)
        with without_importing_tensorflow():
            model.save(path := Path(folder, "kit.keras"))
        stored = load_model(path, tables).predict_on_batch(training.frames["observation"])
    expect(
        np.allclose(stored, expected, rtol=1e-3, atol=1e-4),
        "Its checkpoint gives other Q-values than the network that was saved",
        "Give every argument of a layer in its `get_config`, keep what it learns in weights, and "
        "be random only in training",
    )


def expect_to_learn(
    subject: PluginUnderTest, judge: Callable[[Array], None], *, masked: bool
) -> None:
    """Expect the learned Q-values to pass `judge` at one of a few learning rates."""
    failures: list[Exception] = []
    for rate in _RATES:
        with closing(Training(subject, masked=masked, rate=rate)) as training:
            try:
                training.play(STEPS)
                return judge(training.q_values())
            except (Failure, Diverged) as failure:
                failures.append(failure)
    raise failures[0]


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


def network_shapes(subject: PluginUnderTest) -> None:
    recipe = subject.recipe()
    pairs = [(s, Spaces.from_gymnasium(s, spaces.Discrete(_ACTIONS))) for s in _OBSERVATIONS]
    if not (fitting := [(space, given) for space, given in pairs if fits(recipe, given)]):
        raise SkipTest("It takes none of the kit's observations.")
    start_keras(choose_backend(recipe.backend))
    from keras.ops import convert_to_numpy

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
            convert_to_numpy(model(frames if len(frames) > 1 else frames["observation"]))
            for frames in (given.stack(rows), given.stack(rows[:1]))
        )
        expect(
            np.allclose(together[:1], alone, rtol=1e-3, atol=1e-4 * np.abs(together).max()),
            f"On {given.describe()}, a row's Q-values change with the rest of its batch",
            "Reduce over no batch axis, and be random only in training",
        )
        expect_metrics(network, Progress())


def network_known_value(subject: PluginUnderTest) -> None:
    fix = "Let the observation, and the gradient, through to the output. No layer may be stuck at 0"
    expect_to_learn(subject, lambda q: task.expect_the_values(q, lambda _: fix), masked=False)


def agent_shapes(subject: PluginUnderTest) -> None:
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


def agent_known_value(subject: PluginUnderTest) -> None:
    judge = partial(task.expect_the_values, fix_of=_FIXES.__getitem__)
    expect_to_learn(subject, judge, masked=False)


_FOR_BOTH = (Training.seeding, Training.resume, checkpoint)
NETWORK_CHECKS = (network_shapes, *_FOR_BOTH, network_known_value)
AGENT_CHECKS = (agent_shapes, masks, *_FOR_BOTH, agent_known_value)
OFFLINE_AGENT_CHECKS = (agent_shapes, *_FOR_BOTH)
"""Such an agent keeps to the data on purpose, so it does not learn the true values."""
