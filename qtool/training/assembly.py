"""From a recipe to a loop that is ready to run."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from qtool.backend import choose_backend, start_keras
from qtool.errors import InputError, MissingPackage
from qtool.experience.history import History
from qtool.experience.records import Array, Progress
from qtool.plugin.base import Setup
from qtool.plugin.environment import Environment, EnvironmentSetup
from qtool.private_apis import without_importing_tensorflow
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.tables import EnvTable
from qtool.training import seeds
from qtool.training.cadence import Cadence
from qtool.training.episodes import EpisodeCounter
from qtool.training.fit import check_that_the_parts_fit
from qtool.training.helper import Helper
from qtool.training.learning import Learning
from qtool.training.loop import Loop
from qtool.training.memory import gigabytes, replay_bytes
from qtool.training.random_shift import RandomShift
from qtool.training.stopwatch import Stopwatch
from qtool.training.workers import WorkerPool


def make_environment(choice: Choice[EnvTable], render_mode: str | None = None) -> Environment:
    setup = EnvironmentSetup(count=choice.core.count, render_mode=render_mode)
    try:
        is_shared_out = choice.core.workers and not render_mode
        return WorkerPool(choice, setup) if is_shared_out else choice.create(setup)
    except InputError as error:
        key = "env.id" if "id" in choice.kind.options.model_fields else "[env]"
        kind = MissingPackage if isinstance(error, MissingPackage) else InputError
        raise kind(f"{choice.origin}: {key}: {error}") from error


def begin(recipe: Recipe, environment: Environment) -> Setup:
    """Seed the environment, and see from its first observations what the other parts must know."""
    count = recipe.env.core.count
    environment.reset(seeds.integers(recipe.seed, "environment", count))
    return Setup(
        spaces=environment.spaces,
        rng=seeds.generator(recipe.seed, "warmup"),
        masked=not environment.is_real_time  # observing it would start the game
        and environment.observe(np.arange(count)).observations.masks is not None,
        **asdict(recipe.plan),
    )


def assemble(
    recipe: Recipe, environment: Environment, set_weights: Callable[[Any], None] | None = None
) -> Loop:
    """Keras is imported last, so that what can be found wrong without it is found at once.

    `set_weights` is given the Q-model before anything is copied from it.
    """
    env, setup = recipe.env.core, begin(recipe, environment)
    check_that_the_parts_fit(recipe, setup)

    def create(table: str) -> Any:
        own = replace(setup, rng=seeds.generator(recipe.seed, table))
        return getattr(recipe, table).create(own)

    try:
        replay = create("replay")
    except MemoryError as error:  # under a limit on the address space, for one
        raise InputError(
            f"{recipe.replay.origin}: replay.capacity = {setup.capacity:,} needs "
            f"{gigabytes(replay_bytes(recipe, setup))} of memory, which was refused. Lower it."
        ) from error
    exploration = create("exploration")
    cadence = Cadence.of(recipe.train)
    costs, shift = action_costs(recipe, setup), random_shift(recipe, setup)
    start_keras(choose_backend(recipe.backend))
    from qtool.learner.assembly import make_learner

    stopwatch = Stopwatch()
    # Not keras.utils.set_random_seed, which imports TensorFlow even on JAX.
    with (
        seeds.globals_set_aside(*seeds.integers(recipe.seed, "weights", 1)),
        without_importing_tensorflow(),
    ):
        network, agent = create("network"), create("agent")
        learner = make_learner(
            recipe,
            setup,
            network,
            agent,
            most_updates_due=cadence.most_due(setup.count),
            rng=seeds.generator(recipe.seed, "noise"),
            set_weights=set_weights,
        )
    if recipe.replay.core.on_device and not any(recipe.train.random_shift):
        learner.keep_frames_on_device(replay.ring)
    stopwatch.lap("building")
    progress, helper = Progress(), Helper()
    learning = Learning(
        replay=replay,
        network=network,
        agent=agent,
        learner=learner,
        learning_rate=recipe.optimizer.core.learning_rate,
        shift=shift,
        progress=progress,
        helper=helper,
        # In the background its time is none of the run's.
        stopwatch=Stopwatch() if environment.is_real_time else stopwatch,
    )
    return Loop(
        environment=environment,
        env_settings=env,
        history=History(setup.spaces.leaves, count=env.count, length=env.history),
        counter=EpisodeCounter(env.count, env.success_return),
        exploration=exploration,
        learning=learning,
        helper=helper,
        cadence=cadence,
        overlaps=recipe.train.overlap and not environment.is_real_time,
        action_costs=costs,
        warmup_rng=setup.rng,
        stopwatch=stopwatch,
        progress=progress,
    )


def action_costs(recipe: Recipe, setup: Setup) -> Array | None:
    cost, actions = recipe.env.core.action_cost, setup.spaces.actions.count
    if not isinstance(cost, list):
        return cost * (np.arange(actions) > 0) if cost else None
    if len(cost) != actions:
        raise InputError(
            f"{recipe.env.origin}: env.action_cost has {len(cost)} numbers, and there are "
            f"{actions} actions. Give one for each."
        )
    return np.array(cost)


def random_shift(recipe: Recipe, setup: Setup) -> RandomShift:
    rng = seeds.generator(recipe.seed, "shift")
    return RandomShift(setup.spaces.leaves, recipe.train.random_shift, rng)
