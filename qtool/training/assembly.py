"""Building the training loop from a recipe."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from qtool import seeds
from qtool.acting.actor import Actor, Policy, greedy_policy, random_policy
from qtool.acting.rollout import Rollout
from qtool.backend import choose_backend, start_keras
from qtool.errors import InputError
from qtool.plugin import Array, Environment, Exploration, Progress, QFunction, Setup, View
from qtool.private_apis import without_importing_tensorflow
from qtool.recipe.recipe import Recipe
from qtool.recipe.tables import TrainTable
from qtool.runs.formatting import gigabytes
from qtool.training.demonstrations import Demonstrations
from qtool.training.loop import Loop
from qtool.training.preflight import replay_bytes, reset_and_describe
from qtool.training.runner import Runner
from qtool.training.timing import Stopwatch, most_updates_due
from qtool.training.trainer import Trainer
from qtool.training.transforms import RandomShift, reward_transforms


def assemble(
    recipe: Recipe,
    environment: Environment,
    setup: Setup | None = None,
    set_weights: Callable[[Any], None] | None = None,
    demonstrations: Demonstrations | None = None,
) -> Loop:
    """Create the plugins and the learner, and connect them. This imports Keras.

    The last three are the preflight's. Without a `setup` the environment is reset here.
    """
    setup = setup or reset_and_describe(recipe, environment)
    spaces, progress = setup.spaces, Progress()
    try:
        replay = create_plugin(recipe, "replay", setup)
    except MemoryError as error:  # under a limit on the address space, for one
        raise InputError(
            f"{recipe.replay.origin}: replay.capacity = {setup.capacity:,} needs "
            f"{gigabytes(replay_bytes(recipe, setup))} of memory, which was refused. Lower it."
        ) from error
    exploration = create_plugin(recipe, "exploration", setup)
    start_keras(choose_backend(recipe.backend))
    from qtool.learner.assembly import make_learner
    from qtool.learner.shift import Shift

    stopwatch = Stopwatch()
    most, stretch = recipe.train.random_shift, recipe.train.random_stretch
    shift = RandomShift(spaces.leaves, most, seeds.generator(recipe.seed, "shift"), stretch)
    # Not keras.utils.set_random_seed, which imports TensorFlow even on JAX.
    (weights_seed,) = seeds.integers(recipe.seed, "weights", 1)
    with seeds.globals_set_aside(weights_seed), without_importing_tensorflow():
        network, agent = (create_plugin(recipe, table, setup) for table in ("network", "agent"))
        learner = make_learner(
            recipe,
            setup,
            network,
            agent,
            most_updates_due=most_updates_due(setup),
            rng=seeds.generator(recipe.seed, "noise"),
            shift=Shift(shift.height_axes, *shift.directions) if shift.height_axes else None,
            is_real_time=environment.is_real_time,
            set_weights=set_weights,
        )
    if recipe.replay.core.on_device and not demonstrations:
        # Another replay plugin may compute with the frames that it samples.
        learner.keep_frames_on_device(replay.ring, gathers_late=recipe.replay.kind.is_built_in)
    stopwatch.lap("building")
    trainer = Trainer(
        plan=setup,
        replay=replay,
        network=network,
        agent=agent,
        learner=learner,
        learning_rate=recipe.optimizer.core.learning_rate,
        shift=shift,
        progress=progress,
        normalizes_values=recipe.network.core.normalize_values,
        active_bins=recipe.network.core.active_bins,
        demonstrations=demonstrations,
        offline_updates=_offline_updates(recipe.train) if demonstrations else 0,
    )
    policy = _training_policy(exploration, setup, trainer)
    actor = Actor(
        spaces,
        learner.exploring_q,
        policy,
        count=setup.count,
        history=setup.history,
        mask_no_ops=recipe.env.core.mask_no_ops,
    )
    return Loop(
        setup=setup,
        environment=environment,
        exploration=exploration,
        rollout=Rollout(environment, actor, recipe.env.core.success_return, stopwatch.lap),
        reward_transforms=reward_transforms(recipe.env, spaces.actions.count),
        trainer=trainer,
        learner=learner,
        runner=Runner(trainer, stopwatch, overlap=recipe.train.overlap),
        progress=progress,
        stopwatch=stopwatch,
        last_step=recipe.train.steps or 0,
    )


def create_plugin(recipe: Recipe, table: str, setup: Setup) -> Any:
    """Create the plugin of a table, with a random number generator of its own."""
    return recipe.plugins[table].create(replace(setup, rng=seeds.generator(recipe.seed, table)))


def _offline_updates(train: TrainTable) -> float:
    return math.inf if train.offline else train.pretrain_updates


def _training_policy(exploration: Exploration, setup: Setup, trainer: Trainer) -> Policy:
    """Act at random during the warm-up, and then as the exploration plugin says.

    A pretrained agent has no random warm-up, and begins to explore as its imitation fades.
    """
    at_random, progress = random_policy(setup.spaces, setup.rng), trainer.progress
    greedily, shown = greedy_policy(setup.spaces.actions), trainer.demonstrations

    def choose(view: View, q: QFunction) -> Array:
        if progress.steps < setup.warmup_steps:
            return at_random(view, q)
        return np.asarray(exploration.act(view, q, progress))

    def choose_after_pretraining(view: View, q: QFunction) -> Array:
        assert shown is not None
        actions = np.array(exploration.act(view, q, progress))
        if share := 1 - shown.share_faded(progress) ** 2:
            rows = setup.rng.random(len(actions)) < share
            actions[rows] = greedily(view, q)[rows]
        return actions

    return choose_after_pretraining if trainer.offline_updates else choose
