"""Measure what demonstrations add to training: python -m benchmarks.shown.online TASK...

Each seed records demonstrations of its own. Apart from them, both runs have the same settings.
"""

import argparse
import csv
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.commands import qtool
from qtool.backend import BACKENDS

FIRST_SEED = 1000
TEACHERS = Path(__file__).with_name("teachers.py")
HEURISTIC = "gymnasium.envs.box2d.lunar_lander:heuristic"


def record(env: object, policy: str, episodes: int, seed: int, out: Path) -> str:
    policy = policy if ":" in policy else f"{TEACHERS}:{policy}"
    flags = "--policy", policy, "--episodes", episodes, "--seed", seed
    result, _ = qtool("record", env, "-o", out, *flags)
    return f"{result['steps']:,} steps with a mean return of {fmean(result['returns']):.1f}"


class Trial:
    def __init__(self, folder: Path, seed: int, backend: str) -> None:
        self.folder, self.seed, self.data = folder, seed, folder / "data"
        self._backend = backend

    def train(self, recipe: object, name: str, *settings: str) -> dict[str, Any]:
        """Train with the demonstrations if `name` is "with"."""
        settings += (f"train.demonstrations={self.data}",) * (name == "with")
        flags = "--seed", self.seed, "--backend", self._backend, "--out", self.folder / name
        return qtool("train", recipe, *flags, *(w for own in settings for w in ("--set", own)))[0]

    def score(self, checkpoint: str) -> float:
        return qtool("eval", self.folder / checkpoint, "--trust")[0]["mean"]


def lock(trial: Trial) -> dict[str, float]:
    recipe = Path(__file__).with_name("lock.toml")
    record(recipe, "locksmith", 5, trial.seed, trial.data)
    for name in ("with", "without"):
        trial.train(recipe, name)
    with (trial.folder / "without" / "episodes.csv").open(encoding="utf-8") as file:
        found = sum(float(row["return"]) for row in csv.DictReader(file))
    return {"last score with": trial.score("with/last.keras"), "rewards found without": found}


def heuristic(trial: Trial) -> dict[str, float]:
    record("lunarlander", HEURISTIC, 20, trial.seed, trial.data)
    results = {}
    for name in ("with", "without"):
        run = trial.train("lunarlander", name, "eval.stop_at=200", "eval.every_steps=2000")
        is_solved = run["stop_reason"] == "stop_at"
        results[f"steps to 200 {name}"] = run["steps"] if is_solved else math.inf
        results[f"score then {name}"] = trial.score(name)
    return results


def weak(trial: Trial) -> dict[str, float]:
    record("lunarlander", "squinting", 20, trial.seed, trial.data)
    run = trial.train("lunarlander", "with", "eval.stop_at=false")
    teacher = run["demonstrations"]["mean_return"]
    return {"teacher": teacher, "last score": trial.score("with/last.keras")}


TASKS: dict[str, Callable[[Trial], dict[str, float]]] = {
    task.__name__: task for task in (lock, heuristic, weak)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--backend", choices=BACKENDS, default="jax")
    given = parser.parse_args()
    for task in given.tasks:
        results = []
        for seed in range(FIRST_SEED, FIRST_SEED + given.seeds):
            with tempfile.TemporaryDirectory() as folder:
                results.append(TASKS[task](Trial(Path(folder), seed, given.backend)))
        for name in results[0]:
            values = [result[name] for result in results]
            each = ", ".join(f"{value:.6g}" for value in values)
            print(f"{task:10}{name:24}median {median(values):.6g} ({each})", flush=True)


if __name__ == "__main__":
    main()
