"""Real processes, killed at random moments and in the middle of saves."""

import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

import qtool
from qtool.experiments.jobs import whole_lines
from tests.helpers import QUICK, outcome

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


def is_caught_writing(writer, pattern):
    """If so, it is left frozen in the act."""
    if not any(Path("run").glob(pattern)):
        return False
    writer.suspend()
    time.sleep(0.05)
    if any(Path("run").glob(pattern)):
        return True
    writer.resume()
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
            wait_until(process, lambda: whole_lines(log).read().count("\n") > reports)
            # On Windows, the process that was started is a launcher of this one.
            (marker,) = Path("run").glob(".writer-*")
            writer = psutil.Process(int(marker.name.split("-")[1]))
            if trial % 3 < len(BEING_WRITTEN):
                wait_until(process, lambda: is_caught_writing(writer, BEING_WRITTEN[trial % 3]))
            else:
                time.sleep(rng.uniform(0, 0.1))
            with pytest.raises(qtool.InputError, match="Another process"):
                qtool.resume("run")
            writer.kill()
            assert process.wait(60) != 0
        finally:
            process.kill()
    qtool.resume("run", quiet=True)
    assert outcome("run") == outcome(whole)
    assert not list(Path("run").rglob(".partial-*"))
