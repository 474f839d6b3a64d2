"""Files as a release stores them, and the values that they gave then.

For a new format: python -m tests.promises.stored format-2
A folder that is there is never made again.
"""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
import tomli_w

import qtool
from qtool.backend import choose_backend

# Random play, so that another machine's rounding cannot change what is played.
RECIPE = {
    "env": {"id": "CartPole-v1", "count": 2, "history": 2},
    "network": {"hidden": [4], "layer_norm": True, "normalize_inputs": True},
    "replay": {"capacity": 100},
    "exploration": {"kind": "ez_greedy", "start": 1, "end": 1},
    "optimizer": {"learning_rate": 0.01},
    "train": {"steps": 200, "warmup_steps": 40, "batch_size": 8, "report_every_steps": 100},
    "eval": {"every_steps": 100, "episodes": 2},
}
RUNS = {
    "run": {
        "replay.kind": "prioritized",
        "replay.capacity": 5000,  # so that its frames are in chunks
        "train.target_sync_updates": 7,
        "train.average_tau": 0.5,
    },
    **{
        f"run-{kind}": {"replay.kind": kind}
        for kind in ("episodes", "sweep", "lambda_cache", "rollout")
    },
}
CHECKPOINTS = {
    "tuple.keras": {
        "env.id": "Blackjack-v1",
        "network": {"dueling": True, "noisy": True},
        "agent": {"kind": "c51", "atoms": 5},
    },
    "picture.keras": {
        "env.id": "MinAtar/Breakout-v1",
        "network": {"kind": "cnn", "convolutions": [[2, 3, 2]], "center_pictures": True},
        "agent": {"kind": "iqn", "quantiles": 4, "cosines": 4},
    },
}
FACTORED = {
    "env": {"id": "LunarLanderContinuous-v3", "count": 2, "bins": [3, 5], "factored": True},
    "network.active_bins": 4,
}
WITH_MEMORY = {
    "network": {"memory": "lstm", "memory_units": 3, "memory_inputs": ["action", "reward"]},
    "replay": {"sequence_steps": 4, "burn_in_steps": 2},
}
"""Like `FACTORED`, it is stored since format 2."""
SEARCHED = {
    "env": {
        "id": "FrozenLake-v1",
        "kwargs": {"is_slippery": False, "desc": ["SF", "FG"]},
        "max_episode_steps": 3,
    },
    "network": {"kind": "linear"},
    "replay": {"capacity": 50},
    "train": {"steps": 200, "warmup_steps": 40, "batch_size": 8, "report_every_steps": 100},
    "eval": {"every_steps": 100, "episodes": 2, "epsilon": 0.5},
    "tune": {"optimizer.learning_rate": {"low": 1e-3, "high": 1e-1, "log": True}},
}
COMMANDS = {
    "experiment": "experiment small.toml --seeds 2 --episodes 20 --out experiment",
    "study": "tune small.toml --trials 2 --seeds 1 --episodes 20 --out study",
}


def q_values(checkpoint, observations):
    agent, values = qtool.load(checkpoint), []
    for observation in observations:
        values.append(agent.q_values(observation).tolist())
        agent.act(observation)
    return values


def sample(env_id):
    (space := gymnasium.make(env_id).observation_space).seed(0)
    return [np.clip(space.sample(), -1, 30).tolist() for _ in range(3)]


def extended(run):
    """The last weights' values and the episodes, after 100 more steps."""
    qtool.resume(run, overrides={"train.steps": 300}, backend=choose_backend(None), quiet=True)
    episodes = (run / "episodes.csv").read_text("utf-8").splitlines()
    return {"q_values": q_values(run / "last.keras", [[0.1, -0.5, 0.05, 1]]), "episodes": episodes}


def played(run):
    """The last weights' values and action, after 100 more steps."""
    qtool.resume(run, overrides={"train.steps": 300}, backend=choose_backend(None), quiet=True)
    agent, seen = qtool.load(run / "last.keras"), np.linspace(-1, 1, 8)
    return {"q_values": agent.q_values(seen).tolist(), "action": agent.act(seen).tolist()}


def make_run(name, changes, values_of):
    with TemporaryDirectory() as scratch:  # a run stores the folder that it was made in
        run = qtool.train(RECIPE, out=Path(scratch, "run"), overrides=changes, quiet=True)
        shutil.copytree(run.run_dir, name, ignore=shutil.ignore_patterns(".*"))
        return {name: values_of(run.run_dir)}


def remembered(run):
    """The last weights' values along an episode, after 100 more steps."""
    qtool.resume(run, overrides={"train.steps": 300}, backend=choose_backend(None), quiet=True)
    agent, seen, values = qtool.load(run / "last.keras"), np.linspace(-1, 1, 4), []
    for reward in range(3):
        values += agent.q_values(seen, reward=reward).tolist()
        agent.act(seen, mask=[reward % 2, 1 - reward % 2], reward=reward)
    return values


def make_the_dataset():
    """Record a dataset, and train on it. Both are stored since format 2."""
    with TemporaryDirectory() as scratch:
        teacher = qtool.train(RECIPE, out=Path(scratch, "run"), quiet=True).run_dir
        words = "record", "CartPole-v1", "--policy", teacher, "--episodes", "2", "-o", "dataset"
        subprocess.run([sys.executable, "-m", "qtool", *words], check=True)
        copy = shutil.copytree("dataset", Path(scratch, "dataset"))
        shown = {"train.demonstrations": str(copy), "train.pretrain_updates": 16}
        return make_run("run-shown", shown, shown_again)


def shown_again(run):
    """The last weights' values, after 100 more steps beside the dataset."""
    overrides = {"train.steps": 300, "train.demonstrations": "dataset"}
    qtool.resume(run, overrides=overrides, backend=choose_backend(None), quiet=True)
    return q_values(run / "last.keras", [[0.1, -0.5, 0.05, 1]])[0]


def make():
    values = make_run("run-factored", FACTORED, played) | make_the_dataset()
    values |= make_run("run-memory", WITH_MEMORY, remembered)
    with TemporaryDirectory() as scratch:
        for name, changes in CHECKPOINTS.items():
            run = qtool.train(RECIPE, out=Path(scratch, name), overrides=changes, quiet=True)
            shutil.copyfile(run.run_dir / "last.keras", name)
            seen = sample(changes["env.id"])
            values[name] = {"observations": seen, "q_values": q_values(name, seen)}
        for name, changes in RUNS.items():
            qtool.train(RECIPE, out=name, overrides=changes, quiet=True)
            values[name] = extended(shutil.copytree(name, Path(scratch, name)))
    Path("small.toml").write_text(tomli_w.dumps(SEARCHED), "utf-8")
    for name, command in COMMANDS.items():
        words = [sys.executable, "-m", "qtool", *command.split(), "--json"]
        values[name] = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    Path("values.json").write_text(json.dumps(values) + "\n", "utf-8")
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    (folder := Path(__file__).with_name(sys.argv[1])).mkdir()
    with chdir(folder):
        make()
