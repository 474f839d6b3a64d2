"""Time prioritized replay as the replay buffer grows: python -m benchmarks.priorities

It times sampling 64 transitions from a full sum tree and updating their priorities.
"""

import statistics
import time

import numpy as np

from benchmarks.commands import machine
from qtool_plugins.replay.transitions import SumTree

CAPACITIES = (10_000, 1_000_000)
BATCH = 64
CALLS = 2000
REPEATS = 7


def microseconds(tree: SumTree, rng: np.random.Generator) -> float:
    strata = (np.arange(BATCH) + rng.random((CALLS, BATCH))) / BATCH
    priorities = rng.exponential(size=(CALLS, BATCH))
    started = time.perf_counter()
    for shares, new in zip(strata, priorities, strict=True):
        tree.set(tree.find(shares), new)
    return (time.perf_counter() - started) / CALLS * 1e6


def main() -> None:
    rng, trees = np.random.default_rng(0), [SumTree(capacity) for capacity in CAPACITIES]
    for tree in trees:
        tree.set_all(rng.exponential(size=len(tree.leaves)))
    turns = [[microseconds(tree, rng) for tree in trees] for _ in range(REPEATS)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    print(f"Sampling and updating {BATCH} priorities on {machine()}: median of {REPEATS}")
    for capacity, median in zip(CAPACITIES, medians, strict=True):
        print(f"capacity {capacity:9,}{median:8.0f} us{median / medians[0]:6.2f}x")


if __name__ == "__main__":
    main()
