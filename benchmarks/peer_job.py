"""Times Stable-Baselines3's DQN. `speed.py` runs this in the peers' own environment."""

import json
import sys
import time

import torch
from stable_baselines3 import DQN


def main() -> None:
    job = json.loads(sys.argv[1])
    torch.set_num_threads(job["threads"])
    # The first optimizer imports much of PyTorch, and imports are timed for neither side.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    started = time.perf_counter()
    DQN("MlpPolicy", device="cpu", **job["settings"]).learn(job["steps"])
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main()
