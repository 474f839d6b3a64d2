"""From a recipe to a loop that is ready to run."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from qtool.backend import choose_backend, no_needless_tensorflow, start_keras
from qtool.errors import InputError
from qtool.experience.history import History
from qtool.experience.records import Array, Progress
from qtool.plugin.agent import Agent
from qtool.plugin.base import Setup
from qtool.plugin.environment import Environment, EnvironmentSetup
from qtool.plugin.network import Network
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.tables import EnvTable, OptimizerTable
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

if TYPE_CHECKING:
    from qtool.learner.learner import Learner

MAX_FUSED_UPDATES = 256
MAX_FUSED_BYTES = 32 * 2**20
_BATCHES_IN_A_CHECKPOINT = 1000


def make_environment(choice: Choice[EnvTable], render_mode: str | None = None) -> Environment:
    setup = EnvironmentSetup(count=choice.core.count, render_mode=render_mode)
    try:
        is_shared_out = choice.core.workers and not render_mode
        return WorkerPool(choice, setup) if is_shared_out else choice.create(setup)
    except InputError as error:
        key = "env.id" if "id" in choice.kind.options.model_fields else "[env]"
        raise InputError(f"{choice.origin}: {key}: {error}") from error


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
    stopwatch = Stopwatch()
    # Not keras.utils.set_random_seed, which imports TensorFlow even on JAX.
    with (
        seeds.globals_set_aside(*seeds.integers(recipe.seed, "weights", 1)),
        no_needless_tensorflow(),
    ):
        network, agent = create("network"), create("agent")
        learner = _make_learner(recipe, setup, network, agent, cadence, set_weights)
    wants_a_copy = recipe.replay.core.on_device and not any(recipe.train.random_shift)
    if wants_a_copy and learner.convolves and choose_backend(None) == "jax":
        from qtool.learner.device_frames import copy_to_the_device

        copy_to_the_device(replay.ring)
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


def _make_learner(
    recipe: Recipe,
    setup: Setup,
    network: Network,
    agent: Agent,
    cadence: Cadence,
    set_weights: Callable[[Any], None] | None,
) -> "Learner":
    from qtool.learner.learner import Learner
    from qtool.learner.model import build_models
    from qtool.learner.update import UpdateRules

    models = build_models(setup, network, agent, recipe.network.core)
    if set_weights:
        set_weights(models.q)
    bytes_per_update = 2 * setup.batch_size * setup.history * setup.spaces.frame_bytes
    fitting = max(MAX_FUSED_BYTES // bytes_per_update, 1)
    return Learner(
        models,
        agent,
        _make_optimizer(recipe.optimizer),
        UpdateRules(
            target_sync_updates=recipe.train.target_sync_updates or 0,
            target_tau=recipe.train.target_tau,
            average_tau=recipe.train.average_tau,
            clip_value=recipe.optimizer.core.clip_value,
            batches_normalised=_BATCHES_IN_A_CHECKPOINT if recipe.train.init_from else 0,
        ),
        fused_updates=min(cadence.most_due(setup.count), fitting, MAX_FUSED_UPDATES),
        rng=seeds.generator(recipe.seed, "noise"),
    )


def _make_optimizer(choice: Choice[OptimizerTable]) -> Any:
    from qtool.learner.optimizer import make_optimizer

    options = choice.options.model_dump()
    decay = type(choice.options).model_fields.get("weight_decay")
    if decay and not (options["weight_decay"] or decay.default):
        del options["weight_decay"]  # Keras would multiply every weight by it even so
    try:
        return make_optimizer(
            choice.kind.plugin,
            learning_rate=choice.core.learning_rate.extremes[1],
            global_clipnorm=choice.core.clip_norm,
            **options,
        )
    except ValueError as error:
        raise InputError(f"{choice.origin}: [optimizer]: {error}") from error
