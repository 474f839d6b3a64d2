"""Compare steps per second with Stable-Baselines3 and SBX: python -m benchmarks.speed

All use the same network, batch size and number of updates, except that SBX has no linear network
and uses two layers of 16 units on `online`. A run is timed from building the network (on Atari,
from the end of the warm-up) to the last update, which includes compilation but not imports. The
runs are interleaved, so that changes in the machine's speed affect them equally.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.commands import WORKLOADS, machine, qtool, run, spread
from benchmarks.limit import untimed_steps
from benchmarks.watching import reports
from qtool.backend import BACKENDS, is_installed
from qtool.recipe.reader import read_recipe

NAMES = ("small", "online", "zoo", "pong")
MIN_RELATIVE_SPEED = 1 / 3
"""A peer is not run in full if its short trial is below this fraction of the other peer's speed."""


def our_seconds(path: Path, seed: int, backend: str, from_step: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        result, _ = qtool("train", path, "--seed", seed, "--backend", backend, "--out", out)
        clock = {int(row["step"]): float(row["seconds"]) for row in reports(Path(out))}
    return result["seconds"] - (clock[from_step] if from_step else 0)


def compare(path: Path, peer_python: Path, repeats: int) -> None:
    recipe, backends = read_recipe(path), list(filter(is_installed, BACKENDS))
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
    peers.add_flag(parser)
    arguments = parser.parse_args()
    peer_python = arguments.peer_python or peers.install()
    print(f"Steps per second on {machine()}: median (range) of {arguments.repeats}")
    for name in arguments.workloads:
        compare(WORKLOADS / f"{name}.toml", peer_python, arguments.repeats)


if __name__ == "__main__":
    main()
