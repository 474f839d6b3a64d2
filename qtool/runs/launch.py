"""From a recipe to a finished run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from qtool.backend import choose_backend, prepare_for_keras
from qtool.errors import InputError
from qtool.experience.spaces import Spaces
from qtool.plugin.environment import Environment
from qtool.recipe.recipe import Recipe
from qtool.runs import checkpoint
from qtool.runs.board import check_can_write_events
from qtool.runs.display import make_display, waiting
from qtool.runs.folder import RunFolder, make_next_free
from qtool.runs.glossary import glossary_for
from qtool.runs.loading import check_that_it_can_be_stored
from qtool.runs.result import Run
from qtool.runs.session import Session
from qtool.runs.state_store import StateStore
from qtool.runs.warm_start import weights_to_start_from
from qtool.training import seeds
from qtool.training.assembly import assemble, make_environment
from qtool.training.evaluation import Evaluator
from qtool.training.loop import Loop

Preparation = Callable[[Recipe, Spaces], Callable[[Any], None] | None]
"""Sees the spaces before Keras is imported, and may give a way to set the Q-model's weights."""


def launch(recipe: Recipe, out: Path | None, console: Console | None) -> Run:
    """Train. The folder is made only once all parts are built, so a mistake leaves none behind."""
    recipe = replace(recipe, backend=choose_backend(recipe.backend))
    if out is not None:
        RunFolder(out).check_is_free()
    with built(recipe, console, weights_to_start_from) as (loop, evaluator):
        folder = make_next_free(recipe.name) if out is None else RunFolder(out)
        with folder.locked():
            folder.check_is_free()
            folder.write_recipe(recipe.to_toml())
            StateStore(folder.state).save({})  # tells a run that is young from one that lost it
            return run_session(Session(recipe, loop, evaluator, folder), recipe, folder, console)


@contextmanager
def built(
    recipe: Recipe, console: Console | None, prepare: Preparation
) -> Iterator[tuple[Loop, Evaluator | None]]:
    """All the parts of a run, with the global generators seeded for it."""
    prepare_for_keras(choose_backend(recipe.backend))  # the environment's file may import it
    if recipe.train.tensorboard:
        check_can_write_events()
    with ExitStack() as stack:
        stack.enter_context(seeds.globals_set_aside(recipe.seed))
        environment = stack.enter_context(closing(make_environment(recipe.env)))
        evaluator = None
        if recipe.eval.every_steps:
            most = max(recipe.eval.episodes, recipe.eval.final_episodes or 0)
            choice = recipe.eval_env.with_core(count=min(recipe.eval_env.core.count, most))
            scored_on = make_evaluation_environment(
                replace(recipe, eval_env=choice), environment.spaces
            )
            stack.callback(scored_on.close)
            evaluator = Evaluator(scored_on, choice.core, cap_steps=recipe.eval.cap_steps)
        set_weights = prepare(recipe, environment.spaces)
        with waiting(console, f"Starting Keras on {recipe.backend}"):
            loop = assemble(recipe, environment, set_weights)
        if not (recipe.network.kind.is_built_in and recipe.agent.kind.is_built_in):
            check_that_it_can_be_stored(loop.learner.q_model(), recipe.to_tables())
        # Seeded anew, because an import may or may not have drawn from them since.
        seeds.seed_globals(*seeds.integers(recipe.seed, "training", 1))
        yield loop, evaluator


def run_session(
    session: Session, recipe: Recipe, folder: RunFolder, console: Console | None
) -> Run:
    folder.write_manifest({"versions": checkpoint.versions()})
    folder.write_recipe(recipe.to_toml())
    title = f"{recipe.name}, seed {recipe.seed}, on {recipe.backend} ({session.device})"
    with make_display(console, title, glossary_for(recipe)) as shown:
        return session.run(shown)


def make_evaluation_environment(recipe: Recipe, trained_on: Spaces) -> Environment:
    with seeds.globals_set_aside(recipe.seed):  # evaluating must not change what is learned
        environment = make_environment(recipe.eval_env)
    if (given := environment.spaces.describe()) != (expected := trained_on.describe()):
        environment.close()
        raise InputError(
            f"{recipe.eval_env.origin}: eval.env has {given}, but the network is built for "
            f"{expected}. Change only settings that keep the spaces as they are."
        )
    return environment
