"""Take others' games from `calibrate` to a score: python -m benchmarks.desktop_games DIR [GAME...]

Nobody plays or answers, and the recipe is not edited. It all runs in real time, about 25 minutes
for each game, so keep the machine otherwise idle. `madbomber` is Debian's package of that name.
"""

import argparse
import shlex
import statistics
import sys
import tomllib
from pathlib import Path

from benchmarks.commands import machine, qtool, run
from benchmarks.watching import reports

PYTHON = shlex.quote(sys.executable)
GAMES = {
    "flappy": f"{PYTHON} -m freegames.flappy",
    "aliens": f"{PYTHON} -m pygame.examples.aliens",
    "pacman": f"{PYTHON} -m freegames.pacman",
    "avoid": f"{PYTHON} -m freegames.avoid",
    "madbomber": "/usr/games/madbomber",
}
EPISODES = 20


def measure(name: str, folder: Path, seed: int) -> str:
    recipe, out = folder / f"{name}-{seed}.toml", folder / f"{name}-{seed}"
    words = "screen", "calibrate", recipe, "--launch", GAMES[name], "--random", "--yes"
    said, seconds = run(sys.executable, "-m", "qtool", *words)
    print(said, flush=True)
    qtool("train", recipe, "--out", out, "--seed", seed, "--set", "eval.every_steps=0")
    trained, at_random = (
        qtool("eval", out, "--trust", "--episodes", EPISODES, "--epsilon", epsilon)[0]["returns"]
        for epsilon in (0, 1)
    )
    last, means = reports(out)[-1], [statistics.fmean(r) for r in (at_random, trained)]
    count = tomllib.loads(recipe.read_text("utf-8"))["env"]["count"]
    return (
        f"| {name} | {seconds:.0f} s | {count} | {int(last['step']):,} "
        f"| {float(last['late_share']):.1%} | {means[0]:.1f} "
        f"| {means[1]:.1f} ({min(trained):g} to {max(trained):g}) | {means[1] / means[0]:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("games", nargs="*", default=list(GAMES))
    parser.add_argument("--seed", type=int, default=1000)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(f"On {machine()}.")
    print("| Game | Calibration | In parallel | Steps | Late | Random | Trained | Ratio |")
    for name in given.games:
        print(measure(name, given.folder, given.seed), flush=True)


if __name__ == "__main__":
    main()
