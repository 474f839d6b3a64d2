"""Measure how single settings change the time per step: python -m benchmarks.scaling

The variants of the small workload have prioritized replay, 16 parallel environments, or a larger
replay buffer. All are built in one process and take turns of a few thousand steps, so that
changes in the machine's speed affect them equally.
"""

import argparse
import resource
import sys
import tempfile
from statistics import median, quantiles

from benchmarks.commands import WORKLOADS, machine, qtool
from qtool.acting.environments import make_environment
from qtool.backend import BACKENDS
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.training.assembly import assemble
from qtool.training.loop import Loop

RECIPE = WORKLOADS / "small.toml"
TURNS, TURN_STEPS, SETTLING_STEPS = 20, 2000, 6000
PLAYING = ("environment", "acting")
ALL = (*PLAYING, "replay", "learning")
CHANGES: dict[str, tuple[dict[str, object], tuple[str, ...]]] = {
    "unchanged": ({}, ALL),
    "prioritized": ({"replay.kind": "prioritized"}, ALL),
    "16 envs, act + step": ({"env.count": 16}, PLAYING),
    "buffer of 1,000,000": ({"replay.capacity": 10**6, "train.warmup_steps": 10**6}, ALL),
}
"""Each variant's settings, and the phases of a step whose time is compared."""


def play(loop: Loop, steps: int) -> dict[str, float]:
    """Train for some steps, and return the microseconds per step of each phase."""
    loop.stopwatch.lap("waiting")
    loop.stopwatch.seconds.clear()
    end = loop.progress.steps + steps
    next(episodes for episodes in loop.run() if loop.progress.steps >= end)
    return {phase: 1e6 * seconds / steps for phase, seconds in loop.stopwatch.seconds.items()}


def settled(settings: dict[str, object], backend: str) -> Loop:
    """Build a training loop, and run it past its warm-up, its compilation and the decay of ε."""
    everything = {"backend": backend, "train.steps": 2 * 10**6, "exploration.decay_steps": 5000}
    recipe = read_recipe(RECIPE, [from_overrides(everything | settings, "the benchmark")])
    loop = assemble(recipe, make_environment(recipe.env))
    play(loop, recipe.train.warmup_steps + SETTLING_STEPS)
    return loop


def peak_megabytes(backend: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        qtool("train", RECIPE, "--backend", backend, "--out", out)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    backend = parser.parse_args().backend
    print(f"On {backend}, {machine()}. Peak memory is {peak_megabytes(backend):,.0f} MB.")
    loops = {name: settled(settings, backend) for name, (settings, _) in CHANGES.items()}
    turns = [{name: play(loop, TURN_STEPS) for name, loop in loops.items()} for _ in range(TURNS)]
    print(f"Median of {TURNS} turns: relative time per step (quartiles), and microseconds by phase")
    for name, (_, phases) in CHANGES.items():
        low, middle, high = quantiles(
            sum(turn[name][p] for p in phases) / sum(turn["unchanged"][p] for p in phases)
            for turn in turns
        )
        costs = ", ".join(f"{p} {median(turn[name][p] for turn in turns):.0f}" for p in ALL)
        print(f"{name:20}{middle:5.2f}x ({low:.2f} to {high:.2f})   {costs}")


if __name__ == "__main__":
    main()
