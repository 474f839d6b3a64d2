"""The checks before a run, which `train`, `resume`, `check`, `experiment` and `tune` all share.

None of them imports Keras, so a mistake is reported at once.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from qtool import seeds
from qtool.acting.environments import make_environment
from qtool.acting.evaluation import Evaluator
from qtool.acting.independence import needs_the_test, one_instance, try_a_second_instance
from qtool.acting.rollout import random_rollout
from qtool.backend import choose_backend, prepare_for_keras
from qtool.datasets.files import Dataset
from qtool.datasets.no_environment import NoEnvironment
from qtool.errors import InputError, QtoolError, suggest, warn
from qtool.experience.actions import (
    FACTORED_ACTIONS,
    MAX_ACTIONS,
    Actions,
    describe,
    warn_of_other_meanings,
)
from qtool.experience.growing_bins import check_that_bins_can_grow
from qtool.experience.recurrence import MemoryInputs
from qtool.experience.spaces import board_of
from qtool.extras import require_packages
from qtool.memory import memory_limit
from qtool.plugin import Environment, Setup, Spaces
from qtool.recipe.reader import check_features
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.tables import EnvTable
from qtool.runs.formatting import gigabytes
from qtool.runs.loading import weights_to_start_from
from qtool.training.demonstrations import Demonstrations, bytes_needed
from qtool.training.transforms import RandomShift, reward_transforms

PROGRAM_BYTES = 10**9
"""The memory that Python, Keras and a small network take."""
_STEPS_COMPARED = 20
_MOST_USES_OF_A_STEP = 512


class ReplayTooLarge(InputError):
    """The replay buffer does not fit in memory."""

    needed_bytes: int


@dataclass(frozen=True, kw_only=True)
class Checked:
    """The open environments of a recipe that has passed the checks."""

    recipe: Recipe
    """The recipe to train with, adapted to what the environment allows."""
    environment: Environment
    evaluator: Evaluator | None
    setup: Setup
    replay_bytes: int
    set_weights: Callable[[Any], None] | None
    """Gives a Q-model the weights of `train.init_from`."""
    demonstrations: Demonstrations | None


@contextmanager
def preflight(
    recipe: Recipe,
    *,
    resumed_spaces: Spaces | None = None,
    may_step: bool = True,
    single: Environment | None = None,
) -> Iterator[Checked]:
    """Open the recipe's environments, and raise `InputError` if its parts do not suit them.

    Within the block, Python's and NumPy's global generators are seeded for the run. A resumed
    recipe is not adapted. `single` is an open instance to use, if there can be only one.
    """
    prepare_for_keras(choose_backend(recipe.backend))  # the environment's file may import it
    if recipe.train.tensorboard:
        require_packages("train.tensorboard", {"tensorboardX": "tensorboardX"})
    with seeds.globals_set_aside(recipe.seed), ExitStack() as stack:
        # They stay open, as closing an instance may close what all use, such as pygame.
        spares = stack.enter_context(ExitStack())
        dataset = Dataset(path) if (path := recipe.train.demonstrations) else None
        if dataset and not recipe.has_an_environment:
            single = NoEnvironment(dataset, recipe.env)
        if resumed_spaces is None and single is None:
            recipe, single = _settle_the_instances(recipe, spares, _STEPS_COMPARED * may_step)

        def open_beside(others: int, choice: Choice[EnvTable]) -> Environment:
            purpose = "evaluation" if others else "training"
            opened = _open(choice, others, None if single else spares, purpose)
            return stack.enter_context(closing(opened))

        environment = single or open_beside(0, recipe.env)
        spaces, set_weights = environment.spaces, None
        if spaces.left_out:
            warn(text_left_out(spaces))
        is_evaluated = recipe.eval.every_steps and recipe.has_an_environment
        evaluator = _evaluator(recipe, environment, open_beside) if is_evaluated else None
        if resumed_spaces is None and may_step and not recipe.train.offline:
            recipe = _fit_the_warmup(recipe, environment)
        if resumed_spaces is None:
            set_weights = weights_to_start_from(recipe, spaces)
        elif resumed_spaces != spaces:  # the bounds count too, as inputs are scaled by them
            before, now = resumed_spaces.describe(), spaces.describe()
            raise InputError(
                f"The run was trained on {before}, but its environment now has "
                f"{'other bounds' if now == before else now}. "
                "Put the spaces back as they were, or begin a new run."
            )
        _check_the_actions(recipe, spaces.actions)
        setup = reset_and_describe(recipe, environment)
        _warn_of_large_batches_of_sequences(setup)
        for reason in network_misfits(recipe, spaces):
            raise InputError(f"{recipe.network.origin}: {reason}")
        reward_transforms(recipe.env, spaces.actions.count)  # making the transforms checks them
        RandomShift(
            spaces.leaves, recipe.train.random_shift, setup.rng, recipe.train.random_stretch
        )
        needed = _check_the_memory(recipe, setup, dataset)
        yield Checked(
            recipe=recipe,
            environment=environment,
            evaluator=evaluator,
            setup=setup,
            replay_bytes=needed,
            set_weights=set_weights,
            demonstrations=Demonstrations(dataset, recipe, setup) if dataset else None,
        )


def reset_and_describe(recipe: Recipe, environment: Environment) -> Setup:
    """Seed the environment, and return what the other plugins are told about the run."""
    count, network, memory = recipe.env.core.count, recipe.network.core, None
    if network.memory:
        size = network.memory_units * (2 if network.memory == "lstm" else 1)
        memory = MemoryInputs.of(environment.spaces, size, network.memory_inputs)
    environment.reset(seeds.integers(recipe.seed, "environment", count))
    plan = recipe.plan
    if recipe.train.offline:  # the replay buffer stays empty
        plan = replace(plan, capacity=count)
    return Setup(
        spaces=environment.spaces,
        rng=seeds.generator(recipe.seed, "warmup"),
        masked=not environment.is_real_time  # observing it would start the game
        and environment.observe(np.arange(count)).observations.masks is not None,
        memory=memory,
        **asdict(plan),
    )


def text_left_out(spaces: Spaces) -> str:
    return (
        f"The observation's `{'` and `'.join(spaces.left_out)}` is text, and is left out. If the "
        "task depends on it, turn it into numbers with a wrapper in env.wrappers."
    )


def _settle_the_instances(
    recipe: Recipe, spares: ExitStack, steps: int
) -> tuple[Recipe, Environment | None]:
    """If only one instance can be used, return the recipe for that, and the open instance."""
    needs_several = recipe.env.core.count > 1 or recipe.eval.every_steps
    if not (needs_several and needs_the_test(recipe.env)):
        return recipe, None
    # Spare instances, so that the test leaves no trace in those that are trained on.
    one = one_instance(recipe.env)
    with seeds.globals_set_aside(recipe.seed):
        first = spares.enter_context(closing(make_environment(one)))
        verdict = try_a_second_instance(first, one, spares, steps=steps)
    if not verdict.fault:
        if one.core.workers:
            spares.close()
        return recipe, None
    warn(
        f"One instance of the environment is used for training and evaluation, as {verdict.fault}. "
        "Set env.single_instance = true to skip this test, or false to use several anyway."
    )
    return with_a_single_instance(recipe), first


def with_a_single_instance(recipe: Recipe) -> Recipe:
    env, eval_env = (
        one_instance(choice).with_core(single_instance=True)
        for choice in (recipe.env, recipe.eval_env)
    )
    return replace(recipe, env=env, eval_env=eval_env)


def _open(
    choice: Choice[EnvTable], others: int, spares: ExitStack | None, purpose: str
) -> Environment:
    try:
        return make_environment(choice, purpose=purpose)
    except Exception as error:
        if spares and needs_the_test(choice) and not isinstance(error, QtoolError):
            spares.close()  # there may be a limit to the instances
            return _open(choice, others, None, purpose)
        if (count := choice.core.count + others) > 1 and not isinstance(error, QtoolError):
            error.add_note(
                f"qtool was opening {count:,} instances of the environment. If there cannot be "
                "so many, lower env.count, or set env.single_instance = true without [eval.env]."
            )
        raise


def _fit_the_warmup(recipe: Recipe, environment: Environment) -> Recipe:
    """Shorten a warm-up that would take more than half of `train.max_minutes`."""
    train, count = recipe.train, recipe.env.core.count
    if not (train.max_minutes and train.warmup_steps) or environment.is_real_time:
        return recipe
    rollout, times = random_rollout(environment, 0, count), []
    with seeds.globals_set_aside(recipe.seed):
        environment.reset(range(count))
        for _ in range(3):
            actions, began = rollout.choose_actions(), perf_counter()
            rollout.take_actions(actions)
            times.append((perf_counter() - began) / count)
    steps = int(60 * train.max_minutes / min(times))
    shorter = replace(recipe, train=train.model_copy(update={"warmup_steps": steps // 10}))
    parts = recipe.plugins.values()
    if train.warmup_steps <= steps / 2 or any(
        list(part.kind.plugin.conflicts(part.options, shorter.plan)) for part in parts
    ):
        return recipe
    warn(
        f"A step takes {1000 * min(times):.3g} ms, so train.max_minutes allows at most {steps:,} "
        f"steps. train.warmup_steps is lowered from {train.warmup_steps:,} to {steps // 10:,}."
    )
    return shorter


def _evaluator(
    recipe: Recipe,
    trained_on: Environment,
    open_beside: Callable[[int, Choice[EnvTable]], Environment],
) -> Evaluator:
    most = max(recipe.eval.episodes, recipe.eval.final_episodes or 0)
    env, choice = recipe.env, recipe.eval_env.with_core(count=min(recipe.eval_env.core.count, most))
    is_the_same = (choice.kind, choice.options) == (env.kind, env.options)
    if env.core.single_instance and is_the_same and not trained_on.opponent_description:
        return Evaluator(
            trained_on, choice.with_core(count=1).core, cap_steps=recipe.eval.cap_steps
        )
    with seeds.globals_set_aside(recipe.seed):  # evaluating must not change what is learned
        environment = open_beside(env.core.count, choice)
    if (given := environment.spaces.describe()) != (expected := trained_on.spaces.describe()):
        raise InputError(
            f"{choice.origin}: eval.env has {given}, but the network is built for "
            f"{expected}. Change only settings that keep the spaces as they are."
        )
    warn_of_other_meanings(trained_on.spaces.actions, environment.spaces.actions, "eval.env")
    return Evaluator(environment, choice.core, cap_steps=recipe.eval.cap_steps)


def network_misfits(recipe: Recipe, spaces: Spaces) -> Iterator[str]:
    """Yield the reasons why the recipe's network cannot take these observations."""
    kind, core = recipe.network.kind, recipe.network.core
    codes = core.codes or {}
    if kind.plugin.needs_a_picture and not core.convolve:
        yield f"network.kind = `{kind.name}` would get no image. Set network.convolve = true."
    if all(leaf.picture_axis is None for leaf in spaces.leaves):
        lack = f"and there is none in {spaces.describe()}"
        has_a_board = any(board_of(leaf) for leaf in spaces.leaves if leaf.name in codes)
        if kind.plugin.needs_a_picture and not has_a_board:
            yield (
                f"network.kind = `{kind.name}` is for images, {lack}. "
                'Set network.kind = "mlp", or give it a larger image.'
            )
        if core.center_pictures or core.picture_gain != 1:
            yield (
                f"network.center_pictures and network.picture_gain are for images, {lack}. "
                "Set them to false and 1."
            )
    numeric = [leaf.name for leaf in spaces.leaves if leaf.shape or not leaf.categorical]
    for name in (name for name in codes if name not in numeric):
        fix = suggest(name, numeric) if numeric else "Its categories need no codes."
        yield f"network.codes names `{name}`, but the observation has no such numbers. {fix}"
    yield from kind.plugin.misfits(recipe.network.options, spaces)


def _check_the_actions(recipe: Recipe, actions: Actions) -> None:
    if active_bins := recipe.network.core.active_bins:
        check_that_bins_can_grow(actions, active_bins.extremes[0], recipe.network.origin)
    if not actions.is_factored:
        return
    label = f"{recipe.env.origin}: Learning {describe(actions)} with a head for each"
    or_else = ", or set env.factored = false" * (math.prod(actions.sizes) <= MAX_ACTIONS)
    for key in ("mask_no_ops", "action_cost"):
        if any(getattr(choice.core, key) for choice in (recipe.env, recipe.eval_env)):
            raise InputError(
                f"{label} rules out env.{key}, which is about whole actions. Set it to "
                f"false{or_else}."
            )
    needed = {table: [FACTORED_ACTIONS] for table in recipe.plugins if table != "network"}
    check_features(recipe, label, needed, or_else)


def _warn_of_large_batches_of_sequences(setup: Setup) -> None:
    """Catch a batch size that was meant for single steps."""
    uses = setup.batch_size * setup.sequence_steps * setup.updates / setup.every_steps
    if uses > _MOST_USES_OF_A_STEP:
        warn(
            f"With network.memory, train.batch_size = {setup.batch_size:,} counts sequences of "
            f"{setup.sequence_steps:,} steps, so each step is learned from about {uses:,.0f} "
            "times. That is slow. Try train.batch_size = 16, and one update for every 16 steps."
        )


def _check_the_memory(recipe: Recipe, setup: Setup, dataset: Dataset | None) -> int:
    needed, limit = replay_bytes(recipe, setup), memory_limit()
    shown = bytes_needed(dataset, setup) if dataset else 0
    room = max(limit - PROGRAM_BYTES, limit // 4) - shown
    if needed <= room:
        return needed + shown
    if dataset and (room <= 0 or recipe.train.offline):
        raise InputError(
            f"The {dataset.step_count:,} steps of {dataset.path} need {gigabytes(shown)} of "
            f"memory, and there is {gigabytes(limit)} in all. Use fewer episodes."
        )
    fitting = int(float(f"{0.8 * setup.capacity * room / needed:.1e}"))
    error = ReplayTooLarge(
        f"{recipe.replay.origin}: replay.capacity = {setup.capacity:,} needs "
        f"{gigabytes(needed)} of memory, and there is {gigabytes(limit)} in all. "
        f"Lower it to {fitting:_} or less, or make the observations smaller."
    )
    error.needed_bytes = needed
    raise error


def replay_bytes(recipe: Recipe, setup: Setup) -> int:
    """Estimate the replay buffer's size, by extrapolating from two small ones of the same kind."""
    unit = 2 * setup.count
    small, twice = (
        _array_bytes(recipe.replay.create(replace(setup, capacity=capacity)).get_state())
        for capacity in (unit, 2 * unit)
    )
    return small + (twice - small) * (setup.capacity - unit) // unit


def _array_bytes(state: Any) -> int:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list):
        return sum(map(_array_bytes, state))
    return state.nbytes if isinstance(state, np.ndarray) else 0
