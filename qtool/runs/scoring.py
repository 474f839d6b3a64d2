"""Evaluating a checkpoint, from the file alone."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from qtool.backend import BACKENDS, choose_backend, is_installed
from qtool.errors import InputError
from qtool.recipe.reader import read_for_evaluation
from qtool.recipe.sources import Source
from qtool.runs import checkpoint
from qtool.runs.trained import open_q_function
from qtool.training import seeds
from qtool.training.assembly import make_environment
from qtool.training.evaluation import Evaluator, Score, epsilon_greedy


def score_checkpoint(
    path: Path,
    *,
    episodes: int,
    seed: int,
    epsilon: float,
    overrides: Sequence[Source],
    backend: str | None,
    consent: Callable[[list[str]], None],
) -> Score:
    """`consent` hears what the checkpoint would have run, before it runs, and may raise."""
    description = checkpoint.read_description(path)
    stored = Source(str(path), path.parent, description.recipe)
    choice, settings = read_for_evaluation(stored, overrides)
    if risks := choice.kind.plugin.risks(choice.options):
        # What the user has just typed needs no consent.
        as_stored = read_for_evaluation(stored, [])[0] if overrides else choice
        if unasked := [r for r in risks if r in as_stored.kind.plugin.risks(as_stored.options)]:
            consent(unasked)
    if choice.core.history != description.history:
        raise InputError(f"{path} is built for env.history = {description.history}. Keep that.")
    trained_on = description.recipe.get("backend")
    if backend is None and trained_on in BACKENDS and is_installed(trained_on):
        backend = trained_on
    backend = choose_backend(backend)

    copies = choice.core.model_copy(update={"count": min(choice.core.count, episodes)})
    with (
        seeds.globals_set_aside(seed),
        closing(make_environment(replace(choice, core=copies))) as env,
    ):
        if (given := env.spaces.describe()) != (expected := description.spaces.describe()):
            raise InputError(
                f"{path} was trained on {expected}, but this environment has {given}. "
                "Evaluate it on one with the same spaces."
            )
        q = open_q_function(path, backend)
        policy = epsilon_greedy(q, epsilon, seeds.generator(seed, "epsilon"))
        with seeds.globals_set_aside(seed):  # building the model has drawn from them
            evaluator = Evaluator(env, copies, cap_steps=settings.cap_steps)
            return evaluator.score(policy, seeds.integers(seed, "scoring", episodes))
