"""Compare offline learning with d3rlpy's discrete CQL: python -m benchmarks.shown.offline PYTHON

PYTHON is that of a venv with d3rlpy, gymnasium[box2d] and h5py. d3rlpy has its default settings.
Neither tool sees the environment before its last weights are scored, on the same 100 episodes.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.commands import machine, qtool, run
from benchmarks.shown.online import FIRST_SEED, record
from qtool import seeds
from qtool.backend import BACKENDS

DATASETS = {"CartPole-v1": ("mixed_pole", 400), "LunarLander-v3": ("mixed_lander", 200)}
PEER_UPDATES, PEER_PARTS, EPISODES = 10_000, 3, 100


def compare(env: str, python: Path, count: int, folder: Path) -> None:
    data, results = folder / "data", dict[str, list[list[float]]]()
    print(env, record(env, *DATASETS[env], FIRST_SEED, data), flush=True)
    job = {"dataset": str(data), "env": env, "updates": PEER_UPDATES, "parts": PEER_PARTS}
    job["starts"] = seeds.integers(0, "scoring", EPISODES)
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        script = Path(__file__).with_name("d3rlpy_job.py")
        printed, _ = run(python, script, json.dumps(job | {"seed": seed}))
        for part, result in enumerate(json.loads(printed), 1):
            results.setdefault(f"d3rlpy, {part * PEER_UPDATES:,} updates", []).append(result)
        for backend in BACKENDS:
            out = folder / f"{backend}-{seed}"
            _, seconds = qtool("train", data, "--seed", seed, "--backend", backend, "--out", out)
            score, _ = qtool("eval", out, "--set", f"env.id={env}", "--episodes", EPISODES)
            results.setdefault(f"qtool on {backend}", []).append([seconds, score["mean"]])
    for tool, own in results.items():
        times, scores = zip(*own, strict=True)
        each = ", ".join(f"{score:.0f}" for score in scores)
        print(f"{env:16}{tool:26}{median(times):6.1f} s  score {median(scores):.0f} ({each})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("--envs", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    print(f"Medians on {machine()}. The seconds include starting and reading the data.")
    for env in given.envs:
        with tempfile.TemporaryDirectory() as folder:
            compare(env, given.python, given.seeds, Path(folder))


if __name__ == "__main__":
    main()
