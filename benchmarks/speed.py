"""Compare steps per second with Stable-Baselines3 and SBX: python -m benchmarks.speed

All use the same network, batch size and number of updates, except that SBX has no linear network
and uses two layers of 16 units on `online`. A run is timed from building the network (on Atari,
from the end of the warm-up) to the last update, which includes compilation but not imports.
JAX's cache of compiled programs is off, unless you pass --cached. The
runs are interleaved, so that changes in the machine's speed affect them equally.

The workload `vector` has no peer. It is compared with the rate of its environment alone.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import median

import gymnasium

from benchmarks import peers
from benchmarks.commands import WORKLOADS, machine, qtool, run, spread
from benchmarks.limit import seconds_per_call, untimed_steps
from benchmarks.watching import reports
from qtool.backend import BACKENDS, is_installed
from qtool.recipe.reader import read_recipe
from qtool.recipe.recipe import Recipe

NAMES = ("small", "online", "zoo", "pong", "vector")
RELEASED_BACKENDS = ("tensorflow", "jax")
MIN_RELATIVE_SPEED = 1 / 3
"""A peer is not run in full if its short trial is below this fraction of the other peer's speed."""


def our_seconds(
    path: Path, seed: int, backend: str, from_step: int, python: object = sys.executable
) -> float:
    with tempfile.TemporaryDirectory() as out:
        result, _ = qtool(
            "train", path, "--seed", seed, "--backend", backend, "--out", out, python=python
        )
        clock = {int(row["step"]): float(row["seconds"]) for row in reports(Path(out))}
    return result["seconds"] - (clock[from_step] if from_step else 0)


def bare_rate(recipe: Recipe) -> float:
    """Return the steps per second of a vector environment alone, with random actions."""
    count = recipe.env.core.count
    env = gymnasium.make_vec(recipe.env.options.model_dump()["id"], count)
    env.reset(seed=0)
    actions = cycle([env.action_space.sample() for _ in range(100)])
    return count / seconds_per_call(lambda: env.step(next(actions)))


def compare_with_the_environment(path: Path, backends: list[str], repeats: int) -> None:
    recipe, rates = read_recipe(path), defaultdict(list)
    for seed in range(repeats):
        rates["the environment"].append(bare_rate(recipe))
        for backend in backends:
            rates[backend].append((recipe.train.steps or 0) / our_seconds(path, seed, backend, 0))
    for name, measured in rates.items():
        share = median(rates["the environment"]) / median(measured)
        print(f"{path.stem:8}{name:19}{spread(measured):>42}   1/{share:.1f}", flush=True)


def compare(
    path: Path, backends: list[str], peer_python: Path, before: Path | None, repeats: int
) -> None:
    recipe = read_recipe(path)
    start = untimed_steps(recipe)
    steps = (recipe.train.steps or 0) - start
    trials = dict(peers.fastest_peer(name, peer_python, recipe) for name in peers.PEERS)
    rivals = [peer for peer in trials if trials[peer] > MIN_RELATIVE_SPEED * max(trials.values())]
    rates = defaultdict(list)
    for seed in range(repeats):
        for peer in rivals:
            result, _ = peer.train(recipe, seed, timed_from_step=start)
            rates[peer.name].append((result["steps"] - start) / result["seconds"])
        for backend in backends:
            rates[backend].append(steps / our_seconds(path, seed, backend, start))
            if before and backend in RELEASED_BACKENDS:
                seconds = our_seconds(path, seed, backend, start, before)
                rates[f"{backend}, before"].append(steps / seconds)
    to_beat = max(median(rates[peer.name]) for peer in rivals)
    for name, measured in rates.items():
        print(f"{path.stem:8}{name:19}{spread(measured):>30}{median(measured) / to_beat:6.1f}x")
    for peer in trials.keys() - rivals:
        print(f"{path.stem:8}{peer.name:19}{trials[peer]:30,.0f}   short trial only")
    for backend in backends:
        parts = json.loads(run(sys.executable, "-m", "benchmarks.limit", path, backend)[0])
        limit = steps / sum(parts.values())
        print(
            f"{path.stem:8}{f'ceiling, {backend}':19}{limit:30,.0f}{limit / to_beat:6.1f}x"
            f"   {parts['steps']:.1f} s of steps + {parts['updates']:.1f} s of updates",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS)
    parser.add_argument("--before", type=Path, help="A Python with an earlier qtool, to compare.")
    parser.add_argument("--cached", action="store_true", help="Let JAX reuse compiled programs.")
    peers.add_flag(parser)
    arguments = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = str(arguments.cached)
    backends = arguments.backends or list(filter(is_installed, BACKENDS))
    peer_python = cache(lambda: arguments.peer_python or peers.install())
    print(f"Steps per second on {machine()}: median (range) of {arguments.repeats}")
    for name in arguments.workloads:
        path = WORKLOADS / f"{name}.toml"
        if name == "vector":
            compare_with_the_environment(path, backends, arguments.repeats)
        else:
            compare(path, backends, peer_python(), arguments.before, arguments.repeats)


if __name__ == "__main__":
    main()
