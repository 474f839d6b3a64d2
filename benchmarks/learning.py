"""How well a recipe learns over several seeds: python -m benchmarks.learning RECIPE

Each seed is a whole `qtool train` command, and its best.keras is then scored afresh.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import machine, qtool, run
from benchmarks.frozenlake_value import exact_value
from qtool import load
from qtool.backend import BACKENDS
from qtool.recipe.reader import read_recipe


def score(recipe: str, folder: Path) -> float:
    """The exact value on the usual FrozenLake; elsewhere the mean of 100 episodes."""
    if read_recipe(recipe).env.options == read_recipe("frozenlake").env.options:
        agent = load(folder)
        return exact_value([agent.act(state) for state in range(16)])
    return qtool("eval", folder, "--episodes", 100)[0]["mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--first-seed", type=int, default=1000, help="recipes are tuned on lower ones"
    )
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    arguments = parser.parse_args()
    importing = statistics.median(run(sys.executable, "-c", "import keras")[1] for _ in range(3))
    print(
        f"{arguments.recipe} on {arguments.backend}, {machine()}; import keras: {importing:.1f} s"
    )
    print(f"{'seed':>8}{'score':>10}{'steps':>10}{'seconds':>10}")
    rows = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        with tempfile.TemporaryDirectory() as out:
            flags = ("--seed", seed, "--backend", arguments.backend, "--out", out)
            result, seconds = qtool("train", arguments.recipe, *flags)
            rows.append((score(arguments.recipe, Path(out)), result["steps"], seconds))
        print_row(seed, *rows[-1])
    print_row("median", *map(statistics.median, zip(*rows, strict=True)))


def print_row(label: object, value: float, steps: float, seconds: float) -> None:
    print(f"{label!s:>8}{value:10.4g}{steps:10,.0f}{seconds:10.1f}", flush=True)


if __name__ == "__main__":
    main()
