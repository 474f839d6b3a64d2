"""Train d3rlpy's discrete CQL on a Minari dataset, in d3rlpy's own venv, and score it."""

import json
import sys
import time
from contextlib import redirect_stdout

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


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    d3rlpy.seed(job["seed"])
    settings = job["settings"]
    if hidden := settings.pop("hidden", None):
        settings["encoder_factory"] = d3rlpy.models.VectorEncoderFactory(hidden)
        settings["observation_scaler"] = d3rlpy.preprocessing.StandardObservationScaler()
    with redirect_stdout(sys.stderr):
        data = d3rlpy.dataset.create_infinite_replay_buffer(read(job["dataset"]))
        agent = d3rlpy.algos.DiscreteCQLConfig(**settings).create()
        quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
        agent.fit(data, n_steps=job["updates"], n_steps_per_epoch=job["updates"], **quiet)
    seconds, env, total = time.perf_counter() - started, gymnasium.make(job["env"]), 0.0
    for seed in job["episode_seeds"]:
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, *ends, _ = env.step(int(agent.predict(observation[None])[0]))
            total, is_over = total + float(reward), any(ends)
    print(json.dumps({"seconds": seconds, "score": total / len(job["episode_seeds"])}))


if __name__ == "__main__":
    main()
