"""Take measurements of a training subprocess while it runs."""

import csv
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

Sample = TypeVar("Sample")


def reports(folder: Path) -> list[dict[str, str]]:
    with suppress(FileNotFoundError), (folder / "progress.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
    return []


def watch(
    words: list[str], out: Path, measure: Callable[[psutil.Process], Sample], every_seconds: float
) -> dict[int, list[Sample]]:
    """Run a qtool command and sample `measure`, keyed by the number of progress.csv rows so far."""
    samples = defaultdict(list)
    process = psutil.Popen([sys.executable, "-m", "qtool", *words], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            samples[len(reports(out))].append(measure(process))
        time.sleep(every_seconds)
    if process.returncode:
        sys.exit(f"The run failed with status {process.returncode}.")
    return samples
