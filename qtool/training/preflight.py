"""The checks before a run, which `train`, `resume`, `check`, `experiment` and `tune` all share.

None of them imports Keras, so a mistake is reported at once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from qtool import seeds
from qtool.acting.environments import make_environment
from qtool.acting.evaluation import Evaluator
from qtool.backend import choose_backend, prepare_for_keras
from qtool.errors import InputError
from qtool.extras import require_packages
from qtool.plugin import Environment, Setup, Spaces
from qtool.recipe.recipe import Recipe
from qtool.runs.formatting import gigabytes
from qtool.runs.loading import weights_to_start_from
from qtool.training.transforms import RandomShift, reward_transforms

PROGRAM_BYTES = 10**9
"""The memory that Python, Keras and a small network take."""


class ReplayTooLarge(InputError):
    """The replay buffer does not fit in memory."""

    needed_bytes: int


@dataclass(frozen=True, kw_only=True)
class Checked:
    """The open environments of a recipe that has passed the checks."""

    environment: Environment
    evaluator: Evaluator | None
    setup: Setup
    replay_bytes: int
    set_weights: Callable[[Any], None] | None
    """Gives a Q-model the weights of `train.init_from`."""


@contextmanager
def preflight(recipe: Recipe, *, resumed_spaces: Spaces | None = None) -> Iterator[Checked]:
    """Open the recipe's environments, and raise `InputError` if its parts do not suit them.

    Within the block, Python's and NumPy's global generators are seeded for the run.
    """
    prepare_for_keras(choose_backend(recipe.backend))  # the environment's file may import it
    if recipe.train.tensorboard:
        require_packages("train.tensorboard", {"tensorboardX": "tensorboardX"})
    with seeds.globals_set_aside(recipe.seed), ExitStack() as stack:
        environment = stack.enter_context(closing(make_environment(recipe.env)))
        spaces, set_weights = environment.spaces, None
        evaluator = _open_evaluator(recipe, spaces, stack) if recipe.eval.every_steps else None
        if resumed_spaces is None:
            set_weights = weights_to_start_from(recipe, spaces)
        elif resumed_spaces != spaces:  # the bounds count too, as inputs are scaled by them
            before, now = resumed_spaces.describe(), spaces.describe()
            raise InputError(
                f"The run was trained on {before}, but its environment now has "
                f"{'other bounds' if now == before else now}. "
                "Put the spaces back as they were, or begin a new run."
            )
        setup = reset_and_describe(recipe, environment)
        for reason in network_misfits(recipe, spaces):
            raise InputError(f"{recipe.network.origin}: {reason}")
        reward_transforms(recipe.env, spaces.actions.count)  # making the transforms checks them
        RandomShift(spaces.leaves, recipe.train.random_shift, setup.rng)
        yield Checked(
            environment=environment,
            evaluator=evaluator,
            setup=setup,
            replay_bytes=_check_the_memory(recipe, setup),
            set_weights=set_weights,
        )


def reset_and_describe(recipe: Recipe, environment: Environment) -> Setup:
    """Seed the environment, and return what the other plugins are told about the run."""
    count = recipe.env.core.count
    environment.reset(seeds.integers(recipe.seed, "environment", count))
    return Setup(
        spaces=environment.spaces,
        rng=seeds.generator(recipe.seed, "warmup"),
        masked=not environment.is_real_time  # observing it would start the game
        and environment.observe(np.arange(count)).observations.masks is not None,
        **asdict(recipe.plan),
    )


def _open_evaluator(recipe: Recipe, trained_on: Spaces, stack: ExitStack) -> Evaluator:
    most = max(recipe.eval.episodes, recipe.eval.final_episodes or 0)
    choice = recipe.eval_env.with_core(count=min(recipe.eval_env.core.count, most))
    with seeds.globals_set_aside(recipe.seed):  # evaluating must not change what is learned
        environment = stack.enter_context(closing(make_environment(choice)))
    if (given := environment.spaces.describe()) != (expected := trained_on.describe()):
        raise InputError(
            f"{choice.origin}: eval.env has {given}, but the network is built for "
            f"{expected}. Change only settings that keep the spaces as they are."
        )
    return Evaluator(environment, choice.core, cap_steps=recipe.eval.cap_steps)


def network_misfits(recipe: Recipe, spaces: Spaces) -> Iterator[str]:
    """Yield the reasons why the recipe's network cannot take these observations."""
    kind, core = recipe.network.kind, recipe.network.core
    if kind.plugin.needs_a_picture and not core.convolve:
        yield f"network.kind = `{kind.name}` would get no image. Set network.convolve = true."
    if all(leaf.picture_axis is None for leaf in spaces.leaves):
        lack = f"and there is none in {spaces.describe()}"
        if kind.plugin.needs_a_picture:
            yield (
                f"network.kind = `{kind.name}` is for images, {lack}. "
                'Set network.kind = "mlp", or give it a larger image.'
            )
        if core.center_pictures or core.picture_gain != 1:
            yield (
                f"network.center_pictures and network.picture_gain are for images, {lack}. "
                "Set them to false and 1."
            )
    yield from kind.plugin.misfits(recipe.network.options, spaces)


def _check_the_memory(recipe: Recipe, setup: Setup) -> int:
    needed, limit = replay_bytes(recipe, setup), memory_limit()
    room = max(limit - PROGRAM_BYTES, limit // 4)
    if needed <= room:
        return needed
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


def memory_limit(root: Path = Path("/")) -> int:
    """Return this machine's memory in bytes, or less where a container limits it."""
    return min(psutil.virtual_memory().total, *_container_limits(root), 2**63)


def _container_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's cgroups and their parents, in versions 1 and 2."""
    groups = ["/"]
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
        groups += [line.split(":", 2)[2] for line in lines]
    for group in (Path(name.lstrip("/")) for name in groups):
        for level in (group, *group.parents):
            for file in (level / "memory.max", "memory" / level / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    yield int((root / "sys/fs/cgroup" / file).read_text(encoding="utf-8"))
