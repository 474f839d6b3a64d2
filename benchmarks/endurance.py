"""Measure memory and speed during a long run: python -m benchmarks.endurance

It trains the small workload in a subprocess for ten times its usual length, with evaluations and
saves turned on.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks.commands import WORKLOADS, machine
from benchmarks.watching import reports, watch
from qtool.backend import BACKENDS
from qtool.recipe.reader import read_recipe

RECIPE = WORKLOADS / "small.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    backend = parser.parse_args().backend
    recipe = read_recipe(RECIPE)
    usual = recipe.train.steps or 0
    settings = [f"train.steps={10 * usual}", f"eval.every_steps={usual}", "eval.episodes=5"]
    settings += [f"train.{event}_every_steps={usual}" for event in ("report", "checkpoint")]
    with tempfile.TemporaryDirectory() as out:
        words = ["train", str(RECIPE), "--out", out, "--backend", backend]
        words += [word for setting in settings for word in ("--set", setting)]
        resident = watch(words, Path(out), lambda process: process.memory_info().rss, 0.2)
        rows = [{"step": "0", "seconds": "0"}, *reports(Path(out))]
    print(f"On {backend}, {machine()}. The replay buffer holds {recipe.plan.capacity:,} steps.")
    print(f"{'up to step':>12}{'steps/s':>10}{'peak MB':>10}")
    for part, (before, after) in enumerate(pairwise(rows)):
        rate = usual / (float(after["seconds"]) - float(before["seconds"]))
        print(f"{int(after['step']):12,}{rate:10,.0f}{max(resident[part]) / 1e6:10,.1f}")


if __name__ == "__main__":
    main()
