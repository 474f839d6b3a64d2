"""What priorities, copies and a larger replay cost: python -m benchmarks.scaling

Each is the small workload with a setting changed. All are built in one process, and then take
turns of a few thousand steps, so that a busy moment of the machine falls on all alike.
"""

import argparse
import resource
import sys
import tempfile
from statistics import median, quantiles

from benchmarks.commands import WORKLOADS, machine, qtool
from qtool.backend import BACKENDS
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.training.assembly import assemble, make_environment
from qtool.training.loop import Loop

RECIPE = WORKLOADS / "small.toml"
TURNS, TURN_STEPS, SETTLING_STEPS = 20, 2000, 6000
PLAYING = ("environment", "acting")
ALL = (*PLAYING, "replay", "learning")
CHANGES: dict[str, tuple[dict[str, object], tuple[str, ...]]] = {
    "as it is": ({}, ALL),
    "prioritized": ({"replay.kind": "prioritized"}, ALL),
    "16 copies, playing": ({"env.count": 16}, PLAYING),
    "1,000,000 stored": ({"replay.capacity": 10**6, "train.warmup_steps": 10**6}, ALL),
}
"""The settings, and the phases of a step whose time is compared."""


def play(loop: Loop, steps: int) -> dict[str, float]:
    """Microseconds per step, by phase."""
    loop.stopwatch.lap("waiting")
    loop.stopwatch.seconds.clear()
    end = loop.progress.steps + steps
    next(episodes for episodes in loop.run() if loop.progress.steps >= end)
    return {phase: 1e6 * seconds / steps for phase, seconds in loop.stopwatch.seconds.items()}


def settled(settings: dict[str, object], backend: str) -> Loop:
    """Past its warm-up, its compilation and the fall of its ε."""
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
    print(f"On {backend}, {machine()}. The command peaks at {peak_megabytes(backend):,.0f} MB.")
    loops = {name: settled(settings, backend) for name, (settings, _) in CHANGES.items()}
    turns = [{name: play(loop, TURN_STEPS) for name, loop in loops.items()} for _ in range(TURNS)]
    print(f"Median of {TURNS} turns: the ratio (its quartiles), and microseconds per step")
    for name, (_, phases) in CHANGES.items():
        low, middle, high = quantiles(
            sum(turn[name][p] for p in phases) / sum(turn["as it is"][p] for p in phases)
            for turn in turns
        )
        costs = ", ".join(f"{p} {median(turn[name][p] for turn in turns):.0f}" for p in ALL)
        print(f"{name:20}{middle:5.2f}x ({low:.2f} to {high:.2f})   {costs}")


if __name__ == "__main__":
    main()
