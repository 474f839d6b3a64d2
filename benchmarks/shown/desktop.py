"""Time learning Dodge with and without demonstrations: python -m benchmarks.shown.desktop DIR

A scripted player is recorded first, unless DIR has its games already. Each run is timed until its
last 10 games average 150 points. It all runs in real time, so keep the machine otherwise idle.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import fmean, median

from benchmarks.commands import machine, qtool
from benchmarks.shown.online import FIRST_SEED
from qtool.plugin import Callback, Episode
from qtool_plugins.screen.desktop import private_display

RECIPE = Path(__file__).with_name("dodge.toml")
GOAL, GAMES = 150, 10


class StopAtTheGoal(Callback):
    def on_start(self) -> None:
        self._returns: deque[float] = deque(maxlen=GAMES)

    def on_episode(self, episode: Episode) -> None:
        self._returns.append(episode.total_reward)
        if len(self._returns) == GAMES and fmean(self._returns) >= GOAL:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    if not given.data.exists():
        record(given.data, given.minutes)
    print(f"Seconds of the whole command on {machine()}. * marks a run that ended below the goal.")
    times: dict[str, list[float]] = {}
    for seed in range(FIRST_SEED, FIRST_SEED + given.runs):
        for name, data in (("with", given.data), ("without", "false")):
            settings = (
                f"train.demonstrations={data}",
                f"callbacks.goal.kind={__file__}:StopAtTheGoal",
            )
            flags = [word for text in settings for word in ("--set", text)]
            with tempfile.TemporaryDirectory() as out:
                result, seconds = qtool("train", RECIPE, "--seed", seed, "--out", out, *flags)
            times.setdefault(name, []).append(seconds)
            mark = "*" * (result["stop_reason"] != "callback")
            print(
                f"{name:8}seed {seed}: {seconds:.0f}{mark}, {result['steps']:,} steps", flush=True
            )
    for name, own in times.items():
        print(f"{name:8}median {median(own):.0f}")


if __name__ == "__main__":
    main()
