"""Estimating how long a run will take, by timing a few rounds of its training."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from qtool.errors import QtoolWarning
from qtool.recipe.recipe import Recipe
from qtool.training.launch import build_loop
from qtool.training.preflight import Checked, reset_and_describe

_MOST_UPDATES_IN_A_ROUND, _MOST_WARMUP_STEPS = 64, 1000
_SECONDS_TIMED, _MOST_SECONDS = 1.0, 20.0


def steps_per_second(checked: Checked, seconds_per_env_step: float) -> float | None:
    """Train briefly, with the recipe's updates per step. Return None if that takes too long."""
    recipe, train = checked.recipe, checked.recipe.train
    parts = math.ceil(train.updates / _MOST_UPDATES_IN_A_ROUND)
    shorter = {
        "warmup_steps": min(
            train.warmup_steps, _MOST_WARMUP_STEPS, int(2 / (seconds_per_env_step or 1))
        ),
        "every_steps": math.ceil(train.every_steps / parts),
        "updates": train.updates // parts,
        "pretrain_updates": 0,
    }
    brief = replace(recipe, train=train.model_copy(update=shorter))
    if not any(any(p.kind.plugin.conflicts(p.options, brief.plan)) for p in brief.plugins.values()):
        recipe = brief
    setup = reset_and_describe(recipe, checked.environment)
    loop = build_loop(recipe, replace(checked, setup=setup), None)
    rounds: list[tuple[int, float]] = []
    updates, progress, stopwatch = 0, loop.progress, loop.stopwatch
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QtoolWarning)  # `check` has its own findings for them
        for _ in loop.run():
            if progress.updates > updates:
                updates = progress.updates
                rounds.append((progress.steps, stopwatch.elapsed))
            # The first two rounds compile the update, and the forward pass.
            is_enough = len(rounds) > 2 and rounds[-1][1] - rounds[1][1] > _SECONDS_TIMED
            if is_enough or stopwatch.elapsed - stopwatch.seconds["compiling"] > _MOST_SECONDS:
                break
    if len(rounds) < 3:
        return None
    return (rounds[-1][0] - rounds[1][0]) / (rounds[-1][1] - rounds[1][1])


def seconds_to_a_limit(recipe: Recipe, rate: float, lengths: Sequence[int]) -> float | None:
    """Return the time to the first limit, if episodes stay as long as these."""
    train = recipe.train
    steps = train.steps, train.episodes and lengths and train.episodes * fmean(lengths)
    limits = [count / rate for count in steps if count] + [60 * (train.max_minutes or 0)]
    return min(filter(None, limits), default=None)
