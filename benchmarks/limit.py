"""Time a run's parts without the training loop: python -m benchmarks.limit RECIPE BACKEND

It prints the seconds that the run's steps take in the bare environment, and the seconds that its
updates take on one reused batch, with as many as possible in each compiled call. Compilation is not
timed. The sum gives the ceiling on speed that `benchmarks.speed` reports.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np

from benchmarks.peers import is_atari
from qtool.acting.environments import make_environment
from qtool.backend import choose_backend, start_keras
from qtool.recipe.reader import read_recipe
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import from_overrides
from qtool.training.assembly import assemble
from qtool.training.timing import updates_by

SAMPLE_SECONDS = 1.0


def seconds_per_call(function: Callable[[], object]) -> float:
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SAMPLE_SECONDS:
        function()
        calls += 1
    return elapsed / calls


def seconds_per_step(recipe: Recipe) -> float:
    if is_atari(recipe):  # step through the plugin, so that resizing the frames is timed too
        with closing(make_environment(recipe.env)) as game:
            game.reset([0])
            return seconds_per_call(lambda: game.step(game.observe(np.arange(1)).copies))
    spec = gymnasium.spec(recipe.env.options.model_dump()["id"])
    env = gymnasium.make(replace(spec, order_enforce=False), disable_env_checker=True)
    env.reset(seed=0)
    actions = [int(env.action_space.sample()) for _ in range(1000)]

    def play() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return seconds_per_call(play) / len(actions)


def seconds_per_update(path: str, backend: str) -> float:
    start_keras(choose_backend(backend))
    from qtool.learner.assembly import MAX_FUSED_UPDATES

    most = 1 if is_atari(read_recipe(path)) else MAX_FUSED_UPDATES
    recipe = read_recipe(path, [from_overrides({"backend": backend, "train.updates": most}, path)])
    with closing(make_environment(recipe.env)) as environment:
        loop = assemble(recipe, environment)
        next(episodes for episodes in loop.run() if loop.progress.updates)
    learner, fused = loop.learner, loop.learner.fused_updates
    _, batch = next(loop.trainer.replay.batches([fused], learner.q, loop.progress))
    return seconds_per_call(lambda: learner.update(batch, 1e-5)) / fused


def untimed_steps(recipe: Recipe) -> int:
    return recipe.train.warmup_steps if is_atari(recipe) else 0


def main() -> None:
    path, backend = sys.argv[1:]
    recipe = read_recipe(path)
    steps = recipe.train.steps or 0
    seconds = {
        "steps": (steps - untimed_steps(recipe)) * seconds_per_step(recipe),
        "updates": updates_by(recipe.plan, steps) * seconds_per_update(path, backend),
    }
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
