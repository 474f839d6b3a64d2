"""Real processes, killed with SIGKILL at random moments and in the middle of saves."""

import os
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import keras
import numpy as np
import pytest

import qtool
from tests.helpers import QUICK, outcome

pytestmark = pytest.mark.skipif(os.name == "nt", reason="it needs SIGSTOP and SIGKILL")

REPLAYS = ("prioritized", "lambda_cache", "uniform", "episodes", "sweep")
BEING_WRITTEN = ("state/.partial-*", ".partial-*.keras")
REPORTS = 100


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @cache
    def train(replay):
        overrides = {
            "env.count": 3,
            "replay": {"kind": replay, "capacity": 2000},
            "train": {"steps": 6000, "every_steps": 32, "checkpoint_every_steps": 450},
            "eval.every_steps": 1000,
        }
        out = tmp_path_factory.mktemp(replay)
        return qtool.train(QUICK, out=out, overrides=overrides, quiet=True).run_dir

    return train


def wait_until(process, condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, "it ended before it could be killed"
        assert time.monotonic() < deadline
        time.sleep(0.0001)


def is_caught_writing(process, pattern):
    """If so, it is left frozen in the act."""
    if not any(Path("run").glob(pattern)):
        return False
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    if any(Path("run").glob(pattern)):
        return True
    process.send_signal(signal.SIGCONT)
    return False


@pytest.mark.parametrize(
    "trial", [pytest.param(n, marks=pytest.mark.slow if n else ()) for n in range(30)]
)
def test_a_killed_run_resumes_to_the_unbroken_result(unbroken, trial):
    whole, rng = unbroken(REPLAYS[trial % 5]), np.random.default_rng(trial)
    words = ["train", whole / "recipe.toml", "--out", "run", "--backend", keras.backend.backend()]
    log, reports = Path("run/progress.csv"), rng.integers(REPORTS // 2)
    command = [sys.executable, "-m", "qtool", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(process, lambda: time.sleep(0.01) or log.exists())
            wait_until(process, lambda: log.read_bytes().count(b"\n") > reports)
            if trial % 3 < len(BEING_WRITTEN):
                wait_until(process, lambda: is_caught_writing(process, BEING_WRITTEN[trial % 3]))
            else:
                time.sleep(rng.uniform(0, 0.1))
            with pytest.raises(qtool.InputError, match="Another process"):
                qtool.resume("run")
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    qtool.resume("run", quiet=True)
    assert outcome("run") == outcome(whole)
    assert not list(Path("run").rglob(".partial-*"))
