"""From a recipe to a finished run."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from qtool.backend import choose_backend
from qtool.errors import InputError
from qtool.plugin.environment import Environment
from qtool.recipe.recipe import Recipe
from qtool.runs.display import make_display
from qtool.runs.folder import RunFolder, claim_next_free
from qtool.runs.journal import Journal
from qtool.runs.result import Run
from qtool.runs.session import Session
from qtool.training.assembly import assemble, make_environment
from qtool.training.evaluation import Evaluator
from qtool.training.seeds import globals_set_aside, integers


def launch(recipe: Recipe, out: Path | None, console: Console | None) -> Run:
    """Train. The folder is made only once all parts are built, so a mistake leaves none behind."""
    recipe = replace(recipe, backend=choose_backend(recipe.backend))
    if out is not None:
        RunFolder(out).check_is_free()
    with ExitStack() as stack:
        stack.enter_context(globals_set_aside(recipe.seed))
        environment = stack.enter_context(closing(make_environment(recipe.env)))
        evaluator = _make_evaluator(recipe, environment, stack)
        with ExitStack() as waiting:
            if console is not None and console.is_terminal:
                waiting.enter_context(console.status(f"Starting Keras on {recipe.backend}"))
            loop = assemble(recipe, environment)
        if out is None:
            folder = claim_next_free(recipe.name, recipe.to_toml())
        else:
            folder = RunFolder(out)
            folder.claim(recipe.to_toml())
        journal = Journal(folder, window_episodes=recipe.train.window_episodes)
        stack.enter_context(closing(journal))
        title = f"{recipe.name}, seed {recipe.seed}, on {recipe.backend}"
        display = stack.enter_context(make_display(console, title))
        session = Session(
            recipe, loop, evaluator=evaluator, folder=folder, journal=journal, display=display
        )
        # Seeded anew, because an import may or may not have drawn from them since.
        with globals_set_aside(*integers(recipe.seed, "training", 1)):
            return session.run()


def _make_evaluator(recipe: Recipe, trained_on: Environment, stack: ExitStack) -> Evaluator | None:
    if not recipe.eval.every_steps:
        return None
    with globals_set_aside(recipe.seed):  # evaluating must not change what is learned
        environment = stack.enter_context(closing(make_environment(recipe.eval_env)))
    if (given := environment.spaces.describe()) != (expected := trained_on.spaces.describe()):
        raise InputError(
            f"{recipe.eval_env.origin}: eval.env has {given}, but the network is built for "
            f"{expected}. Change only settings that keep the spaces as they are."
        )
    return Evaluator(environment, recipe.eval_env.core, cap_steps=recipe.eval.cap_steps)
