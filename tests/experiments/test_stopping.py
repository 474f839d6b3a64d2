"""However an experiment ends, a job that hangs leaves no process behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import pytest

from qtool.experiments import executor
from qtool.experiments.jobs import Job
from tests.experiments.kit import started, wait_for

HANG = '''
import ctypes, os, psutil, signal, subprocess, sys

def hang():
    """Start a deaf orphan in a session of its own, and then hang while holding the GIL."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
    sleeper = f"import subprocess as s; print(s.Popen({sleep}, stdout=s.DEVNULL).pid)"
    orphan = subprocess.check_output([sys.executable, "-c", sleeper], start_new_session=True)
    with open("pids", "a") as file:
        file.write(f"{os.getpid()} {psutil.Process().ppid()} {int(orphan)} ")
    while not os.environ.get("CRASH"):
        ctypes.PyDLL("kernel32").Sleep(-1) if os.name == "nt" else ctypes.PyDLL(None).sleep(300)
    os._exit(9)
'''
GAME = """
import gymnasium, time

class Game(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    steps = 0

    def __init__(self, hangs=True):
        self.hangs = hangs

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.steps == 150 and self.hangs:
            hang()
        while self.steps == 150 and not os.path.exists("go"):
            time.sleep(0.1)
        return 0, 1.0, True, False, {}
"""
RECIPE = """
env = { id = "game.py:Game", single_instance = false }
network.kind = "linear"
train = { steps = 200, warmup_steps = 50 }
eval = { every_steps = 100, episodes = 1 }
"""
JOB = Job(name="a", tables={"seed": 0}, folder=Path("run"), episodes=1)


def pids():
    return Path("pids").read_text().split() if Path("pids").exists() else []


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def hanging():
    """Wait until a job hangs, and yield its processes. They are ended even if the test fails."""
    processes = [psutil.Process(int(pid)) for pid in wait_for(pids)]
    try:
        yield processes
    finally:
        for process in filter(alive, processes):
            process.kill()


@pytest.mark.parametrize("how", ["stop", "kill", "crash"])
def test_a_job_that_is_stopped_or_killed_or_crashes_leaves_no_process(monkeypatch, how):
    monkeypatch.setattr(executor, "_JOB", f"{HANG}\nhang()")
    monkeypatch.setattr(executor, "SECONDS_TO_STOP", 0.2 if how == "stop" else 100)
    began = time.monotonic()
    with pytest.warns(match="killed before it saved") if how != "crash" else nullcontext():
        executor.run_in_subprocess(
            JOB,
            lambda progress: None,
            lambda: how != "crash" and bool(pids()),
            must_kill=lambda: how == "kill",
            variables={"CRASH": "1" * (how == "crash")},
        )
    assert [psutil.pid_exists(int(pid)) for pid in pids()] == [False] * 3
    assert time.monotonic() - began < 60
    assert JOB.outcome() is None if how != "crash" else "status 9" in JOB.outcome().error


@pytest.mark.parametrize(("error", "is_killed"), [(KeyboardInterrupt, True), (SystemExit, False)])
def test_a_second_ctrl_c_kills_the_jobs_and_a_closed_pipe_lets_them_save(error, is_killed):
    class Waiting(executor.Executor):
        def _run(self, job, on_progress):
            self._stopping.wait(60)
            seen.append((self._stopping.is_set(), self._killing.is_set()))

    def tick():
        raise error

    seen, waiting = [], Waiting(1)
    with pytest.raises(error):
        waiting.run_tasks(iter([lambda: waiting._run(JOB, None)]), print, tick)
    assert seen == [(True, is_killed)]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals")
@pytest.mark.parametrize(
    ("signals", "workers", "seconds"),
    [
        (["SIGINT", "SIGINT"], 0, 15),
        (["SIGINT", "SIGINT"], 1, 15),
        (["SIGTERM"], 0, 60),
        (["SIGHUP"], 0, 60),
        (["SIGKILL"], 1, 60),
    ],
)
def test_no_process_outlives_an_experiment_whose_environment_hangs(signals, workers, seconds):
    Path("game.py").write_text(HANG + GAME)
    Path("game.toml").write_text(RECIPE)
    words = "experiment", "game.toml", "--seeds", 1, "--out", "out", f"--set=env.workers={workers}"
    with started("qtool", *words) as process, hanging() as processes:
        processes += psutil.Process(process.pid).children(recursive=True)
        for name in signals:
            process.send_signal(signal.Signals[name])
            time.sleep(0.5)
        assert abs(process.wait(seconds)) % 128 == signal.Signals[name]
        wait_for(lambda: not any(map(alive, processes)), seconds if name == "SIGKILL" else 0)
    assert "Traceback" not in Path("stderr.log").read_text()


@pytest.mark.slow
def test_no_process_outlives_an_experiment_whose_output_is_closed():
    Path("game.py").write_text(HANG + GAME)
    Path("game.toml").write_text(RECIPE)
    words = "game.toml", "--vary=env.kwargs.hangs=true,false", "--seeds=1", "--jobs=2", "--out=out"
    command = [sys.executable, "-m", "qtool", "experiment", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, hanging() as processes:
        process.stdout.close()
        Path("go").touch()  # the other run ends, which the command tries to print
        process.wait(120)
        assert not any(map(alive, processes))
