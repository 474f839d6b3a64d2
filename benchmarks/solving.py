"""Compare the time to solve a task with Stable-Baselines3: python -m benchmarks.solving

qtool trains its shipped recipe, and Stable-Baselines3 uses RL Zoo's settings. Both stop when two
evaluations in a row reach the recipe's eval.stop_at. The time includes start-up and evaluations.
"""

import argparse
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.commands import machine, qtool
from qtool.backend import BACKENDS, is_installed
from qtool.recipe.reader import read_recipe

NAMES = ("cartpole", "mountaincar")
FIRST_SEED = 1000


def compare(name: str, peer_python: Path, seeds: int, most_seconds: float) -> None:
    ours, zoo = read_recipe(name), read_recipe(peers.HERE / "zoo" / f"{name}.toml")
    goal = ours.eval.model_dump(include={"every_steps", "episodes", "stop_at"})
    goal |= {"num_envs": ours.eval_env.core.count, "most_seconds": most_seconds}
    peer, _ = peers.fastest_peer(peers.SB3, peer_python, zoo)
    runs = defaultdict(list)
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        result, seconds = peer.train(zoo, seed, goal=goal)
        runs[peer.name].append((seconds, result["solved"]))
        for backend in filter(is_installed, BACKENDS):
            with tempfile.TemporaryDirectory() as out:
                flags = ("--seed", seed, "--backend", backend, "--out", out)
                result, seconds = qtool("train", name, *flags)
            runs[backend].append((seconds, result["stop_reason"] == "stop_at"))
    medians = {who: median(seconds for seconds, _ in own) for who, own in runs.items()}
    for who, own in runs.items():
        each = ", ".join(f"{seconds:.1f}{'' if solved else '*'}" for seconds, solved in own)
        ratio = medians[peer.name] / medians[who]
        print(f"{name:13}{who:19}{medians[who]:7.1f}{ratio:6.1f}x   {each}", flush=True)
    for who, own in runs.items():
        if median(seconds if solved else math.inf for seconds, solved in own) > medians[who]:
            print(f"{name:13}{who}'s median is only a lower bound of its time to solve.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--most-seconds",
        type=float,
        default=math.inf,
        help="Stop a Stable-Baselines3 run after this many seconds.",
    )
    peers.add_flag(parser)
    arguments = parser.parse_args()
    peer_python = arguments.peer_python or peers.install()
    print(f"Seconds on {machine()}: the median, then each seed. * marks an unsolved run.")
    for name in arguments.recipes:
        compare(name, peer_python, arguments.seeds, arguments.most_seconds)


if __name__ == "__main__":
    main()
