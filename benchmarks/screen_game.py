"""Train a screen game, then play 20 greedy games: python -m benchmarks.screen_game dino

The game runs in real time, so keep the machine otherwise idle.
"""

import argparse
import csv
import json
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.commands import machine, qtool
from benchmarks.watching import reports, watch
from qtool.backend import BACKENDS

PARTS = 10


def megabytes(processes: list[psutil.Process]) -> float:
    """Sum the resident memory. Shared pages count once per process, which still shows a trend."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def run_and_game_memory(run: psutil.Process) -> tuple[float, float]:
    return megabytes([run]), megabytes(run.children(recursive=True))


def print_progress(out: Path, memory: dict[int, list[tuple[float, float]]]) -> None:
    table, rows = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n"), reports(out)
    logged = ["step", "seconds", "mean_return", "game_rate", "late_share", "skipped_updates"]
    table.writerow([*logged, "run_mb", "games_mb"])
    for part in range(PARTS):
        first, end = len(rows) * part // PARTS, len(rows) * (part + 1) // PARTS
        samples = [sample for report in range(first, end) for sample in memory[report]]
        values = [float(rows[end - 1].get(column) or 0) for column in logged]
        values += map(statistics.median, zip(*samples, strict=True))
        table.writerow(f"{value:g}" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--out", type=Path, default="runs/screen-benchmark")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    parser.add_argument("--games", type=int, help="how many play in parallel")
    given = parser.parse_args()
    print(f"On {given.backend}, {machine()}.", flush=True)
    words = ["train", given.recipe, "--out", str(given.out), "--seed", str(given.seed)]
    count = ["--set", f"env.count={given.games}"] if given.games else []
    words += [*count, "--set", "eval.every_steps=0"]
    started = time.perf_counter()
    memory = watch([*words, "--backend", given.backend], given.out, run_and_game_memory, 3)
    print(f"The command took {(time.perf_counter() - started) / 60:.1f} minutes.")
    print_progress(given.out, memory)
    sys.stdout.flush()
    print(json.dumps(qtool("eval", given.out, "--trust", "--episodes", 20)[0]))


if __name__ == "__main__":
    main()
