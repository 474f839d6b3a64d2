"""Measure an experiment's speed-up from parallel jobs: python -m benchmarks.parallel"""

import argparse
import tempfile

from benchmarks.commands import machine, qtool
from qtool.backend import BACKENDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="frozenlake")
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    arguments = parser.parse_args()
    print(f"{arguments.runs} runs of {arguments.recipe} on {arguments.backend}, {machine()}")
    seconds, scores = [], []
    for jobs in (1, arguments.jobs):
        with tempfile.TemporaryDirectory() as out:
            flags = ("--seeds", arguments.runs, "--jobs", jobs, "--backend", arguments.backend)
            result, taken = qtool("experiment", arguments.recipe, *flags, "--out", out)
        seconds.append(taken)
        scores.append(result["recipes"][0]["scores"])
        print(f"--jobs {jobs}: {taken:.1f} s", flush=True)
    same = "the same" if scores[0] == scores[1] else "DIFFERENT"
    print(f"{seconds[0] / seconds[1]:.2f} times as fast, with {same} scores")


if __name__ == "__main__":
    main()
