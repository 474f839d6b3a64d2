"""Train and score one tool on one task: `python -m benchmarks.untuned.job TOOL TASK SEED ...`."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium

from benchmarks.commands import qtool as run_qtool
from benchmarks.untuned.tasks import BY_NAME, Task

_TRIAL_SECONDS = 5.0
_SMALLEST_IMAGE = 36  # what Stable-Baselines3's CNN takes


def with_qtool(task: Task, seed: int, folder: Path) -> dict[str, Any]:
    import qtool

    settings = {f"env.kwargs.{key}": value for key, value in task.kwargs.items()}
    settings |= {"env.max_episode_steps": task.limit} if task.limit else {}
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    result, seconds = run_qtool("train", task.reference, "--seed", seed, "--out", folder, *flags)
    agent = qtool.load(folder)

    def act(observation: Any, info: dict[str, Any]) -> Any:
        return agent.act(observation, info.get("action_mask"))

    return {
        "score": task.score(task.make(), act, agent.reset),
        "seconds": seconds,
        "diagnosis": [found["name"] for found in result["diagnosis"]],
        **{key: result[key] for key in ("steps", "stop_reason", "backend")},
    }


def with_a_peer(tool: str, task: Task, seed: int, seconds: float) -> dict[str, Any]:
    """Train at the defaults. Starting is not counted, and the better of two policies is."""
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    shape = task.make().observation_space.shape or ()
    is_an_image = len(shape) == 3 and min(shape[:2]) >= _SMALLEST_IMAGE

    def make() -> Any:
        env = task.make()
        if isinstance(env.observation_space, gymnasium.spaces.Dict):
            env = gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
        return env if is_an_image else gymnasium.wrappers.FlattenObservation(env)

    def train(seconds: float, steps: int) -> Any:
        policy = "CnnPolicy" if is_an_image else "MlpPolicy"
        model = getattr(stable_baselines3, tool)(policy, make(), seed=seed, device="cpu")
        end = time.perf_counter() + seconds
        return model.learn(steps, lambda *_: time.perf_counter() < end)

    # DQN's ε falls over a share of the planned steps, so a short trial finds how many will fit.
    steps = 10**9
    if tool == "DQN":
        steps = int(1.5 * train(_TRIAL_SECONDS, steps).num_timesteps * seconds / _TRIAL_SECONDS)
    model = train(seconds, steps)

    def score(is_greedy: bool) -> float:
        return task.score(make(), lambda o, _: int(model.predict(o, deterministic=is_greedy)[0]))

    return {"score": max(score(True), score(False)), "steps": model.num_timesteps}


def main() -> None:
    tool, name, seed, core, more = sys.argv[1:]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(core)]})
    task = BY_NAME[name]
    if tool == "qtool":
        print(json.dumps(with_qtool(task, int(seed), Path(more))))
    else:
        print(json.dumps(with_a_peer(tool, task, int(seed), float(more))))


if __name__ == "__main__":
    main()
