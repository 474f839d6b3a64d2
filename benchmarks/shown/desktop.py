"""Time learning Dodge with and without demonstrations: python -m benchmarks.shown.desktop DIR

A scripted player is recorded first, unless DIR has its games already. Each run is timed until its
last 10 games average each goal. It all runs in real time, so keep the machine otherwise idle.
"""

import argparse
import math
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import deque
from pathlib import Path
from statistics import fmean, median

import numpy as np
import pandas

from benchmarks.commands import machine, qtool
from qtool.plugin import Callback, Episode
from qtool_plugins.screen.desktop import private_display

RECIPE = Path(__file__).with_name("dodge.toml")
GOALS, GAMES, FIRST_SEED = (150, 200), 10, 1003
STEPS_PER_SECOND = tomllib.loads(RECIPE.read_text("utf-8"))["env"]["steps_per_second"]


class StopAtTheGoal(Callback):
    def on_start(self) -> None:
        self._returns: deque[float] = deque(maxlen=GAMES)

    def on_episode(self, episode: Episode) -> None:
        self._returns.append(episode.total_reward)
        if len(self._returns) == GAMES and fmean(self._returns) >= max(GOALS):
            self.run.stop()


def record(data: Path, minutes: float) -> None:
    """Record on a display that stands for the user's desktop."""
    words = [sys.executable, "-m", "qtool", "record", str(RECIPE), "-o", str(data)]
    playing = [sys.executable, "-m", "benchmarks.shown.scripted_player"]
    with (
        tempfile.TemporaryDirectory() as folder,
        private_display((800, 600), Path(folder)),
        subprocess.Popen(playing) as player,
        subprocess.Popen([*words, "--set", "env.countdown_seconds=0"]) as recording,
    ):
        try:
            time.sleep(60 * minutes)
        finally:
            recording.send_signal(signal.SIGINT)
            player.terminate()


def seconds_to_the_goals(run: Path, total: float) -> dict[str, float]:
    """Return when the games that met each goal began and ended, since the command's start."""
    games, progress = (pandas.read_csv(run / f"{name}.csv") for name in ("episodes", "progress"))
    clock = progress["seconds"] + total - progress["seconds"].iloc[-1]
    ends = np.interp(games["step"], progress["step"], clock)
    starts = ends - games["length"].to_numpy() / STEPS_PER_SECOND
    means, found = games["return"].rolling(GAMES).mean(), {}
    for goal in GOALS:
        last = next(iter(np.flatnonzero(means >= goal)), None)
        began = math.inf if last is None else starts[last + 1 - GAMES : last + 1].min()
        found[f"{goal}: began"] = began
        found[f"{goal}: ended"] = math.inf if last is None else ends[last]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    if not given.data.exists():
        record(given.data, given.minutes)
    print(f"Seconds since the command's start, on {machine()}.")
    results: dict[str, list[dict[str, float]]] = {"with": [], "without": []}
    for seed in range(FIRST_SEED, FIRST_SEED + given.runs):
        for name, data in (("with", given.data), ("without", "false")):
            settings = (
                f"train.demonstrations={data}",
                f"callbacks.goal.kind={__file__}:StopAtTheGoal",
            )
            flags = [word for text in settings for word in ("--set", text)]
            with tempfile.TemporaryDirectory() as out:
                _, seconds = qtool("train", RECIPE, "--seed", seed, "--out", out, *flags)
                results[name].append(found := seconds_to_the_goals(Path(out), seconds))
            each = ", ".join(f"{key} {value:.0f}" for key, value in found.items())
            print(f"{name:8}seed {seed}, {seconds:.0f} in all. {each}", flush=True)
    for name, runs in results.items():
        each = ", ".join(f"{key} {median(run[key] for run in runs):.0f}" for key in runs[0])
        print(f"{name:8}medians. {each}")


if __name__ == "__main__":
    main()
