"""The tasks, and one way to score every tool. It imports no qtool, which the peers lack."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np

from benchmarks.untuned import environments

LEARNED = 0.8
"""The share of the way from random or idle play to the good policy at which a task is learned."""
_FIRST_SEED = 10**6
Act = Callable[[Any, dict[str, Any]], Any]


@dataclass(frozen=True)
class Task:
    id: str
    """A registered id, or a name in environments.py."""
    kind: str
    good: float | None
    """The return of a good known policy. None: play the environment's `rule`."""
    source: str
    is_unseen: bool = False
    """qtool's choices were not developed on it."""
    module: str = ""
    kwargs: dict[str, Any] = field(default_factory=dict)
    limit: int | None = None
    """A time limit for every tool, where episodes would otherwise never end."""
    episodes: int = 100

    @property
    def name(self) -> str:
        return self.id.replace("/", "-")

    @property
    def reference(self) -> str:
        """What `qtool train` takes."""
        is_own = hasattr(environments, self.id)
        return f"{Path(environments.__file__)}:{self.id}" if is_own else self.id

    def make(self) -> Any:
        if hasattr(environments, self.id):
            return getattr(environments, self.id)()
        module = importlib.import_module(self.module or "gymnasium")
        if self.id not in gymnasium.registry:  # MinAtar registers only when it is asked to
            module.register_envs()
        return gymnasium.make(self.id, max_episode_steps=self.limit, **self.kwargs)

    def score(self, env: Any, act: Act, reset: Callable[[], None] = lambda: None) -> float:
        returns = []
        for seed in range(_FIRST_SEED, _FIRST_SEED + self.episodes):
            (observation, info), total, is_over = env.reset(seed=seed), 0.0, False
            reset()
            while not is_over:
                observation, reward, *ends, info = env.step(act(observation, info))
                total, is_over = total + float(reward), any(ends)
            returns.append(total)
        return fmean(returns)

    def ends(self) -> tuple[float, float]:
        """Return the better of random and idle play, and the good policy's return."""
        env, rng = self.make(), np.random.default_rng(0)
        random = self.score(env, lambda *_: int(rng.integers(env.action_space.n)))
        good = self.score(env, lambda *_: env.rule()) if self.good is None else self.good
        return max(random, self.score(env, lambda *_: 0)), good


_OPTIMAL, _SHIPPED, _RULE = "the optimal policy", "the shipped recipe", "a simple rule"
_MINATAR, _DIRECT = "DQN in MinAtar's paper", "the shortest path, if nothing were in the way"
TASKS = (
    Task("CartPole-v1", "control", 500, _OPTIMAL),
    Task("MountainCar-v0", "sparse goal", -103, _SHIPPED),
    Task("LunarLander-v3", "control", 243, _SHIPPED),
    Task("FrozenLake8x8-v1", "table", 0.91, _OPTIMAL, episodes=1000),
    Task("CliffWalking-v1", "table", -13, _OPTIMAL, limit=200),
    Task("MiniGrid-DoorKey-6x6-v0", "sparse goal", 0.97, _OPTIMAL, module="minigrid"),
    Task("MinAtar/Breakout-v1", "image", 18, _SHIPPED, module="minatar.gym", limit=5000),
    Task(
        "gymnasium_2048/TwentyFortyEight-v0",
        "board",
        2927,
        _RULE,
        module="gymnasium_2048",
        limit=2000,
    ),
    Task("Snake", "board", None, _RULE),
    Task("Shop", "stock-keeping", None, _RULE),
    Task("Maze", "sparse goal", None, _OPTIMAL),
    Task("Catch", "image", None, _OPTIMAL),
    Task("Blackjack-v1", "cards", -0.043, _OPTIMAL, episodes=20_000),
    Task("jacks_car_rental", "stock-keeping", 5068, _OPTIMAL, episodes=300),
    Task("MinAtar/Freeway-v1", "image", 50, _MINATAR, module="minatar.gym"),
    Task(
        "FlappyBird-v0",
        "control",
        122,
        "a flight without a crash",
        module="flappy_bird_gymnasium",
        kwargs={"use_lidar": False},
        limit=1000,
    ),
    Task("Acrobot-v1", "control", -80, _SHIPPED, True),
    Task("pendulum", "control", -157, "SAC in RL Zoo, with any torque", True),
    Task("Taxi-v4", "masks", 7.9, _OPTIMAL, True),
    Task("windy_gridworld", "table", -23.8, _OPTIMAL, True, episodes=1000),
    Task("MiniGrid-LavaGapS7-v0", "sparse goal", 0.95, _OPTIMAL, True, "minigrid"),
    Task("MiniGrid-Dynamic-Obstacles-6x6-v0", "sparse goal", 0.956, _DIRECT, True, "minigrid"),
    Task("MinAtar/SpaceInvaders-v1", "image", 45, _MINATAR, True, "minatar.gym", limit=5000),
    Task("popgym-HigherLowerEasy-v0", "cards", 0.5, "POPGym's paper", True, "popgym"),
)
BY_NAME = {task.name: task for task in TASKS}
