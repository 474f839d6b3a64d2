import sys
import time
from pathlib import Path

import psutil
import pytest

import qtool
from tests.helpers import ENVS, QUICK, env, outcome


def child_pythons():
    """Windows also gives a process helpers of its own."""
    return [child for child in psutil.Process().children() if "python" in child.name().lower()]


def train(out, overrides):
    return qtool.train(QUICK, out=out, overrides={"env.count": 3, **overrides}, quiet=True)


@pytest.mark.parametrize(
    "env_id", ["Taxi-v4", pytest.param(env("Composed"), marks=pytest.mark.slow)], ids=["a", "b"]
)
def test_workers_give_the_same_run_and_resume_it_and_end(env_id):
    same = {"env.id": env_id, "env.max_episode_steps": 15, "eval.every_steps": 0}
    train("one", same)
    qtool.resume("one", overrides={"train.steps": 500}, quiet=True)
    train("two", same | {"env.workers": 2})
    qtool.resume("two", overrides={"train.steps": 500}, quiet=True)
    assert outcome("one") == outcome("two")
    assert not child_pythons()


def test_an_exception_in_a_worker_names_the_users_line():
    faulty = {"env.id": env("Faulty"), "env.kwargs.fault": "raises", "train.steps": 900}
    with pytest.raises(qtool.RunError, match="ZeroDivisionError") as failure:
        train("run", faulty | {"env.workers": 1, "eval.every_steps": 0})
    assert f"{ENVS}, line" in str(failure.value)
    assert not child_pythons()


def test_a_worker_that_dies_is_reported_and_the_run_is_saved():
    faulty = {"env.id": env("Faulty"), "env.kwargs.fault": "crashes", "train.steps": 600}
    with pytest.raises(qtool.RunError, match=r"(?s)ended with status 3.*from step 450"):
        train("run", faulty | {"env.workers": 1, "eval.every_steps": 0})
    assert qtool.resume("run", quiet=True).steps == 600


def test_a_workers_global_generators_resume_too():
    same = {"env.id": env("LuckyAtTheEnd"), "env.kwargs.draws_globally_at": 7, "env.workers": 1}
    train("run", same | {"eval.every_steps": 0})
    qtool.train("run/recipe.toml", out="whole", overrides={"train.steps": 500}, quiet=True)
    qtool.resume("run", overrides={"train.steps": 500}, quiet=True)
    assert outcome("run") == outcome("whole")


STUCK = """
import pathlib, subprocess, sys, time
from gymnasium.envs.classic_control import CartPoleEnv
class Stuck(CartPoleEnv):
    def reset(self, **_):
        self.simulator = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
        pathlib.Path("stuck").touch()
        time.sleep(200)
"""


def test_a_stuck_worker_and_its_simulator_end_with_a_killed_run():
    Path("stuck.py").write_text(STUCK)
    settings = ["--set", "env.id=stuck.py:Stuck", "--set", "env.workers=1"]
    with psutil.Popen([sys.executable, "-m", "qtool", "train", QUICK, *settings]) as run:
        while not Path("stuck").exists() and run.poll() is None:
            time.sleep(0.1)
        started = run.children(recursive=True)
        run.kill()
    deadline = time.monotonic() + 60
    while (left := list(filter(is_at_work, started))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert len(started) >= 2
    assert not left


def is_at_work(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
