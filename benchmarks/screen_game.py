"""A game on the screen, from scratch to 20 greedy games: python -m benchmarks.screen_game dino

It plays in real time, so nothing else may compute meanwhile.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.commands import machine, qtool
from benchmarks.endurance import reports
from qtool.backend import BACKENDS

PARTS = 10


def megabytes(processes: list[psutil.Process]) -> float:
    """Shared pages count for each process that has them, which is enough to show a trend."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def train(words: list[str], out: Path) -> dict[int, list[tuple[float, float]]]:
    """The memory of the run and of its games, by the number of reports until then."""
    memory = defaultdict(list)
    process = psutil.Popen([sys.executable, "-m", "qtool", *words], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            sample = megabytes([process]), megabytes(process.children(recursive=True))
            memory[len(reports(out))].append(sample)
        time.sleep(3)
    if process.returncode:
        sys.exit(f"The run failed with status {process.returncode}.")
    return memory


def print_the_course(out: Path, memory: dict[int, list[tuple[float, float]]]) -> None:
    table, rows = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n"), reports(out)
    logged = ["step", "seconds", "mean_return", "game_rate", "late_share", "skipped_updates"]
    table.writerow([*logged, "run_mb", "games_mb"])
    for part in range(PARTS):
        first, end = len(rows) * part // PARTS, len(rows) * (part + 1) // PARTS
        samples = [sample for report in range(first, end) for sample in memory[report]]
        figures = [float(rows[end - 1].get(column) or 0) for column in logged]
        figures += map(statistics.median, zip(*samples, strict=True))
        table.writerow(f"{figure:g}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--out", type=Path, default="runs/screen-benchmark")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    given = parser.parse_args()
    print(f"On {given.backend}, {machine()}.", flush=True)
    words = ["train", given.recipe, "--out", given.out, "--seed", given.seed]
    started = time.perf_counter()
    memory = train([*map(str, words), "--backend", given.backend], given.out)
    print(f"The command took {(time.perf_counter() - started) / 60:.1f} minutes.")
    print_the_course(given.out, memory)
    sys.stdout.flush()
    print(json.dumps(qtool("eval", given.out, "--trust", "--episodes", 20)[0]))


if __name__ == "__main__":
    main()
