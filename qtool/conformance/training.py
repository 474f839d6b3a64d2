"""The harness for networks and agents, which trains them through the real loop."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import SkipTest

import numpy as np

from qtool.acting.environments import make_environment
from qtool.conformance import task
from qtool.conformance.check import Failure, expect
from qtool.conformance.harness import STEPS, Harness, PluginUnderTest
from qtool.errors import Diverged
from qtool.plugin import Array, Observations, Spaces, State
from qtool.private_apis import without_importing_tensorflow
from qtool.recipe.recipe import Recipe
from qtool.runs.loading import check_that_it_can_be_stored, load_model
from qtool.training.assembly import assemble
from qtool.training.preflight import network_misfits

_RATES = (3e-3, 3e-2, 3e-4)  # what suits a table is too much for a deep network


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
