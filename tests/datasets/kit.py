"""Policies to record, and datasets made and read by Minari alone."""

import json
from pathlib import Path

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

LINE = spaces.Box(-10, 10, (1,)), spaces.Discrete(2)


def policy(name):
    return f"{__file__}:{name}"


def balance(observation):
    return int(observation[2] + observation[3] > 0)


def first_legal(observation, mask):
    return int(np.argmax(mask))


def at_random(observation, env):
    env.action_space.seed(int(env.np_random.integers(1000)))
    return env.action_space.sample()


def names_the_cue(observation, env):
    return env.cue if env.t == 2 else 0


def record(cli, env, name, *flags, episodes=3, out="data"):
    words = "record", env, "-o", out, "--policy", policy(name), "--episodes", episodes, "--json"
    result = cli(*words, *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read(folder="data"):
    return list(minari.MinariDataset(Path(folder, "data").resolve()))


def episode(actions=(0, 1, 1), ends="terminations", **changes):
    """The observation counts the steps, and each pays its action."""
    steps = len(actions)
    flags = {key: np.zeros(steps, bool) for key in ("terminations", "truncations")}
    if ends:
        flags[ends][-1] = True
    seen = np.arange(steps + 1, dtype=np.float32)[:, None]
    fields = {
        "observations": seen,
        "actions": np.array(actions),
        "rewards": np.array(actions, float),
    }
    return EpisodeBuffer(**fields | flags | changes)


def write(episodes, own_spaces=LINE, folder="data", **how):
    Path(folder).mkdir(parents=True)
    MinariStorage.new(Path(folder, "data").resolve(), *own_spaces, **how).update_episodes(episodes)
    return folder


def message(result):
    return " ".join(result.stderr.split())
