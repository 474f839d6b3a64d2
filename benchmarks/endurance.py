"""Memory and speed along a run of ten times the usual length: python -m benchmarks.endurance

The small workload, with its evaluations and saves turned on, is watched from outside.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.commands import machine
from qtool.backend import BACKENDS
from qtool.recipe.reader import read_recipe

RECIPE = Path(__file__).parent / "workloads" / "small.toml"


def reports(folder: Path) -> list[dict[str, str]]:
    with suppress(FileNotFoundError), (folder / "progress.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    backend = parser.parse_args().backend
    recipe = read_recipe(RECIPE)
    usual = recipe.train.steps or 0
    settings = [f"train.steps={10 * usual}", f"eval.every_steps={usual}", "eval.episodes=5"]
    settings += [f"train.{event}_every_steps={usual}" for event in ("report", "checkpoint")]
    resident: dict[int, int] = {}  # the most bytes seen, by the number of reports until then
    with tempfile.TemporaryDirectory() as out:
        words = ["train", str(RECIPE), "--out", out, "--backend", backend]
        words += [word for setting in settings for word in ("--set", setting)]
        process = psutil.Popen([sys.executable, "-m", "qtool", *words], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            part = len(reports(Path(out)))
            with suppress(psutil.Error):
                resident[part] = max(resident.get(part, 0), process.memory_info().rss)
            time.sleep(0.2)
        if process.returncode:
            sys.exit(f"The run failed with status {process.returncode}.")
        rows = [{"step": "0", "seconds": "0"}, *reports(Path(out))]
    print(f"On {backend}, {machine()}. The replay is full at {recipe.plan.capacity:,} steps.")
    print(f"{'up to step':>12}{'steps/s':>10}{'peak MB':>10}")
    for part, (before, after) in enumerate(pairwise(rows)):
        rate = usual / (float(after["seconds"]) - float(before["seconds"]))
        print(f"{int(after['step']):12,}{rate:10,.0f}{resident[part] / 1e6:10,.1f}")


if __name__ == "__main__":
    main()
