"""Steps per second beside Stable-Baselines3, at equal settings: python -m benchmarks.speed

Both sides are timed from building the network to the last update, compilation included and
imports not. The runs take turns, so that a busy moment of the machine falls on all alike.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.commands import machine, qtool, run
from qtool.backend import BACKENDS, is_installed
from qtool.recipe.reader import read_recipe

HERE = Path(__file__).parent
WORKLOADS = ("small", "online", "zoo")
PEER = "Stable-Baselines3"
TRIAL_STEPS = 4000


def install_peer() -> Path:
    folder = HERE / ".peers"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    print(f"Making sure that {PEER} is installed in {folder}", file=sys.stderr)
    run(sys.executable, "-m", "venv", folder)
    run(python, "-m", "pip", "install", "torch==2.13.0")
    run(python, "-m", "pip", "install", "stable-baselines3")
    return python


def peer_settings(tables: dict[str, Any], seed: int) -> dict[str, Any]:
    """A resolved recipe in the peer's terms. Its loss is Huber's and its optimizer Adam too."""
    train, exploration = tables["train"], tables["exploration"]
    steps_per_sync = train["target_sync_updates"] * train["every_steps"] // train["updates"]
    return {
        "env": tables["env"]["id"],
        "seed": seed,
        "policy_kwargs": {"net_arch": tables["network"]["hidden"]},
        "buffer_size": tables["replay"]["capacity"],
        "gamma": tables["agent"]["gamma"],
        "learning_rate": tables["optimizer"]["learning_rate"],
        "max_grad_norm": tables["optimizer"]["clip_norm"],
        "exploration_fraction": exploration["decay_steps"] / train["steps"],
        "exploration_final_eps": exploration["end"],
        "learning_starts": train["warmup_steps"],
        "batch_size": train["batch_size"],
        "train_freq": train["every_steps"],
        "gradient_steps": train["updates"],
        "target_update_interval": steps_per_sync,
    }


def measure(recipe: Path, peer_python: Path, repeats: int) -> dict[str, list[float]]:
    tables = read_recipe(recipe).to_tables()

    def peer_rate(threads: int, steps: int, seed: int = 0) -> float:
        job = {"threads": threads, "steps": steps, "settings": peer_settings(tables, seed)}
        return steps / float(run(peer_python, HERE / "peer_sb3.py", json.dumps(job))[0])

    thread_counts = {1, 2, os.cpu_count() or 1}
    threads = max(thread_counts, key=lambda count: peer_rate(count, TRIAL_STEPS))
    print(f"{recipe.stem}: {PEER} is fastest with {threads} thread(s)", file=sys.stderr)
    rates: dict[str, list[float]] = {}
    for seed in range(repeats):
        rates.setdefault(PEER, []).append(peer_rate(threads, tables["train"]["steps"], seed))
        for backend in filter(is_installed, BACKENDS):
            with tempfile.TemporaryDirectory() as out:
                result, _ = qtool(
                    "train", recipe, "--seed", seed, "--backend", backend, "--out", out
                )
            rates.setdefault(backend, []).append(result["steps"] / result["seconds"])
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer-python", type=Path, help=f"a Python that already has {PEER}")
    arguments = parser.parse_args()
    peer_python = arguments.peer_python or install_peer()
    print(f"Steps per second on {machine()}: median (range) of {arguments.repeats}")
    for workload in arguments.workloads:
        rates = measure(HERE / "workloads" / f"{workload}.toml", peer_python, arguments.repeats)
        for name, measured in rates.items():
            median = statistics.median(measured)
            spread = f"({min(measured):,.0f} to {max(measured):,.0f})"
            ratio = median / statistics.median(rates[PEER])
            print(f"{workload:8}{name:19}{median:8,.0f} {spread:20}{ratio:5.1f}x", flush=True)


if __name__ == "__main__":
    main()
