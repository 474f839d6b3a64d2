"""Evaluating a checkpoint, from the file alone."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from qtool.backend import BACKENDS, choose_backend, is_installed, prepare_for_keras
from qtool.errors import InputError
from qtool.experience.records import Array, Steps, View
from qtool.plugin.environment import Environment
from qtool.recipe.reader import read_with_consent
from qtool.recipe.sources import Source
from qtool.runs import checkpoint
from qtool.runs.loading import Consent, import_own_layers
from qtool.runs.trained import open_q_function
from qtool.runs.video import check_can_film, filming
from qtool.training import seeds
from qtool.training.assembly import make_environment
from qtool.training.evaluation import Evaluator, Listener, Policy, Score, epsilon_greedy

EPISODES, EPISODES_IN_REAL_TIME = 100, 20


def score_checkpoint(
    path: Path,
    *,
    episodes: int | None,
    seed: int,
    epsilon: float,
    changes: Source,
    backend: str | None,
    consent: Consent,
    render: bool = False,
    video: Path | None = None,
    show_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Score:
    if video:
        check_can_film(video)
    description = checkpoint.read_description(path)
    trained_on = description.recipe.get("backend")
    if backend is None and trained_on in BACKENDS and is_installed(trained_on):
        backend = trained_on
    prepare_for_keras(backend := choose_backend(backend))
    stored = Source(str(path), path.parent, description.recipe)
    choice, settings = read_with_consent(stored, changes, consent)
    if choice.core.history != description.history:
        raise InputError(f"{path} is built for env.history = {description.history}. Keep that.")
    import_own_layers(path, description.recipe, consent, moved=changes.tables)

    total = episodes or (EPISODES_IN_REAL_TIME if choice.kind.plugin.is_real_time else EPISODES)
    done = 0

    def count_the_endings(steps: Steps) -> None:
        nonlocal done
        if endings := int(steps.episode_over.sum()):
            show_progress(done := done + endings, total)

    mode = "rgb_array" if video else "human" if render else None
    count = 1 if mode else min(choice.core.count, total)
    choice = choice.with_core(count=count)
    # A constructor that draws its world from the global generators draws the run's again.
    built_with = description.recipe.get("seed")
    built_with = built_with if isinstance(built_with, int) and built_with >= 0 else 0
    with seeds.globals_set_aside(built_with), closing(make_environment(choice, mode)) as env:
        if (given := env.spaces.describe()) != (expected := description.spaces.describe()):
            raise InputError(
                f"{path} was trained on {expected}, but this environment has {given}. "
                "Evaluate it on one with the same spaces."
            )
        q = open_q_function(path, backend)
        policy = epsilon_greedy(q, epsilon, seeds.generator(seed, "epsilon"))
        seeds.seed_globals(seed)
        evaluator = Evaluator(env, choice.core, cap_steps=settings.cap_steps)
        starts = seeds.integers(seed, "scoring", total)
        show_progress(0, total)
        if video:
            return _film(evaluator, policy, starts, env, video, count_the_endings)
        return evaluator.score(policy, starts, count_the_endings)


def _film(
    evaluator: Evaluator,
    policy: Policy,
    starts: Sequence[int],
    env: Environment,
    path: Path,
    listener: Listener,
) -> Score:
    with filming(path, env.frames_per_second) as write:

        def act(view: View) -> Array:
            if view.first[0]:
                write(env.render())
            return policy(view)

        def after_step(steps: Steps) -> None:
            listener(steps)
            if len(steps.copies):
                write(env.render())

        return evaluator.score(act, starts, after_step)
