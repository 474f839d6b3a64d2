"""What priorities, copies and a larger replay cost: python -m benchmarks.scaling

Each is the small workload with one setting changed, in turns with the workload as it is.
"""

import argparse
import resource
import sys
import tempfile
from collections import defaultdict
from statistics import median

from benchmarks.commands import WORKLOADS, machine, qtool
from qtool.backend import BACKENDS

PLAYING = ("environment", "acting")
STEADY = (*PLAYING, "replay", "learning", "reporting")
USUAL = "replay.kind=uniform"
COMPARED = {
    "replay.kind=prioritized": STEADY,
    "env.count=16": PLAYING,
    "replay.capacity=1_000_000": STEADY,
}
"""The phases of a run whose time is compared."""


def timings(setting: str, seed: int, backend: str) -> dict[str, float]:
    """Microseconds per step, by phase."""
    with tempfile.TemporaryDirectory() as out:
        flags = ("--set", setting, "--seed", seed, "--backend", backend, "--out", out)
        result, _ = qtool("train", WORKLOADS / "small.toml", *flags)
    return {phase: 1e6 * seconds / result["steps"] for phase, seconds in result["timings"].items()}


def peak_megabytes() -> float:
    """Of the largest run so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="tensorflow")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    runs = defaultdict(list)
    for seed in range(arguments.repeats):
        for setting in (USUAL, *COMPARED):
            runs[setting].append(timings(setting, seed, arguments.backend))
    print(f"On {arguments.backend}, {machine()}: median (range) of {arguments.repeats}")
    for setting, phases in COMPARED.items():
        usual, changed = (
            [sum(map(r.__getitem__, phases)) for r in runs[s]] for s in (USUAL, setting)
        )
        ratios = [after / before for before, after in zip(usual, changed, strict=True)]
        print(
            f"{setting:27}{median(changed):5.0f} us a step against {median(usual):4.0f}:"
            f"{median(ratios):6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    by_phase = (f"{phase} {median(run[phase] for run in runs[USUAL]):.0f}" for phase in STEADY)
    print(f"The usual step, in us: {', '.join(by_phase)}")
    print(f"Peak memory of all these runs: {peak_megabytes():,.0f} MB")


if __name__ == "__main__":
    main()
