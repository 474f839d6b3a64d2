"""Train d3rlpy's discrete CQL on a Minari dataset, in d3rlpy's own venv, and score it."""

import json
import sys
import time
from contextlib import redirect_stdout
from typing import Any

started = time.perf_counter()

import d3rlpy  # noqa: E402
import gymnasium  # noqa: E402
import h5py  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402


def read(folder: str) -> list[object]:
    episodes = []
    with h5py.File(f"{folder}/data/main_data.hdf5") as file:
        for own in file.values():
            seen, is_terminal = own["observations"][()], bool(own["terminations"][-1])
            actions, rewards = (
                np.append(own[key][()], 0)[:, None] for key in ("actions", "rewards")
            )
            end = -1 if is_terminal else None  # d3rlpy needs a final observation only to bootstrap
            arrays = seen[:end], actions[:end], rewards[:end].astype(np.float32)
            episodes.append(d3rlpy.dataset.Episode(*arrays, is_terminal))
    return episodes


def score(agent: Any, name: str, seeds: list[int]) -> float:
    env, total = gymnasium.make(name), 0.0
    for seed in seeds:
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, *ends, _ = env.step(int(agent.predict(observation[None])[0]))
            total, is_over = total + float(reward), any(ends)
    return total / len(seeds)


def main() -> None:
    """Print the seconds so far, without scoring, and the score after each part of the updates."""
    job, results, scoring = json.loads(sys.argv[1]), [], 0.0
    torch.set_num_threads(1)
    d3rlpy.seed(job["seed"])
    with redirect_stdout(sys.stderr):
        data = d3rlpy.dataset.create_infinite_replay_buffer(read(job["dataset"]))
        agent = d3rlpy.algos.DiscreteCQLConfig().create()
        quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
        for _ in agent.fitter(data, job["parts"] * job["updates"], job["updates"], **quiet):
            began = time.perf_counter()
            results.append((began - started - scoring, score(agent, job["env"], job["starts"])))
            scoring += time.perf_counter() - began
    print(json.dumps(results))


if __name__ == "__main__":
    main()
