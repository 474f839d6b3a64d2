"""Trains a peer's DQN once. `peers.py` runs this file in the peers' own environment."""

import json
import os
import sys
import time
from typing import Any

import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack


def dqn_class(peer: str, threads: int) -> Any:
    torch.set_num_threads(threads)
    if peer == "SBX":
        os.environ["PJRT_NPROC"] = str(threads)  # how many threads JAX computes with
        from sbx import DQN

        return DQN
    from stable_baselines3 import DQN

    # The first optimizer imports much of PyTorch, which a rate of steps must not include.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    return DQN


def atari(game: str, seed: int) -> Any:
    import ale_py  # noqa: F401  (registers the games)

    return VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=seed), 4)


class Umpire:
    """Called after each step. It ends the run by qtool's rule: two evaluations in a row pass."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._job, self._goal = job, job["goal"]
        self.started, self.is_solved = time.perf_counter(), False
        if self._goal:
            copies, seed = self._goal["copies"], 10_000 * (job["settings"]["seed"] + 1)
            self._env = make_vec_env(job["env"], copies, seed=seed)

    def __call__(self, model: Any) -> bool:
        step = model.num_timesteps
        if step == self._job["timed_from_step"]:
            self.started = time.perf_counter()
        if self._goal and step > model.learning_starts and step % self._goal["every_steps"] == 0:
            self.is_solved = self._passes(model) and self._passes(model)
        is_late = self._goal and time.perf_counter() - self.started > self._goal["most_seconds"]
        return not (self.is_solved or is_late)

    def _passes(self, model: Any) -> bool:
        mean, _ = evaluate_policy(model, self._env, self._goal["episodes"], deterministic=True)
        return bool(mean >= self._goal["stop_at"])


def main() -> None:
    job = json.loads(sys.argv[1])
    dqn, settings = dqn_class(job["peer"], job["threads"]), job["settings"]
    env = atari(job["env"], settings["seed"]) if job["is_atari"] else job["env"]
    umpire = Umpire(job)
    model = dqn("CnnPolicy" if job["is_atari"] else "MlpPolicy", env, device="cpu", **settings)
    has_a_say = job["goal"] or job["timed_from_step"]
    model.learn(job["steps"], (lambda *_: umpire(model)) if has_a_say else None)
    seconds = time.perf_counter() - umpire.started
    print(
        json.dumps({"steps": model.num_timesteps, "seconds": seconds, "solved": umpire.is_solved})
    )


if __name__ == "__main__":
    main()
