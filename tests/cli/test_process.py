"""What only a process of its own can show."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import pytest

import qtool
from qtool.runs.checkpoint import read_description
from tests.helpers import OWN_CONSOLE, QUICK, press_ctrl_c, python, weights

HEAVY = {"keras", "tensorflow", "jax", "torch", "mss", "pyautogui"}


def imported(result):
    lines = (line for line in result.stderr.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--help"], 0),
        (["plugins"], 0),
        (["train", "cartpole", "--set", "network.hiden=[3]"], 2),
        (["train", "cartpole", "--set", "optimizer.beta1=0.5"], 2),
        (["train", "cartpole", "--set", "env.bins=3"], 2),
        (["eval", "missing.keras"], 2),
    ],
)
def test_help_plugins_and_mistakes_import_no_keras(words, status):
    result = python("-X", "importtime", "-m", "qtool", *words)
    assert result.returncode == status
    assert "typer" in imported(result)
    assert not imported(result) & HEAVY


def test_importing_qtool_sets_no_seed_and_no_backend():
    program = """
import os, random, sys, numpy
before = dict(os.environ)
import qtool, qtool.plugin
assert dict(os.environ) == before and "keras" not in sys.modules
print(random.random(), numpy.random.random())
"""
    first, second = (python("-c", program) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert len({*first.stdout.split(), *second.stdout.split()}) == 4


@pytest.mark.every_backend
def test_another_process_is_quiet_and_trains_the_same_run():
    here = qtool.train(QUICK, out="here", quiet=True)
    backend = keras.backend.backend()
    flags = ["--out", "there", "--backend", backend]
    variables = {"KERAS_BACKEND": "numpy", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    result = python("-m", "qtool", "train", QUICK, *flags, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    assert f"on {backend}" in result.stdout
    assert "\x1b" not in result.stdout
    assert Path("there/episodes.csv").read_bytes() == (here.run_dir / "episodes.csv").read_bytes()
    assert (weights("there/last.keras") == weights("here/last.keras")).all()


@pytest.mark.every_backend
def test_the_backend_of_a_process_cannot_change():
    other = "jax" if keras.backend.backend() == "tensorflow" else "tensorflow"
    with pytest.raises(qtool.InputError, match=f"KERAS_BACKEND={other}"):
        qtool.train(QUICK, backend=other)


@pytest.mark.parametrize(
    ("number", "status"),
    [
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.every_backend),
        pytest.param(
            signal.SIGTERM, 143, marks=pytest.mark.skipif(os.name == "nt", reason="kills")
        ),
    ],
)
def test_a_signal_saves_and_exits_with_its_status(number, status):
    words = ["train", str(QUICK), "--out", "run", "--json", "--set", "train.steps=1e9"]
    words += ["--set", "env.workers=1"]  # which must outlive the signal, for the save
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **OWN_CONSOLE}
    with subprocess.Popen([sys.executable, "-m", "qtool", *words], **pipes) as process:
        try:
            log, deadline = Path("run/episodes.csv"), time.monotonic() + 200
            while not (log.exists() and log.stat().st_size > 500):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            press_ctrl_c(process) if number == signal.SIGINT else process.send_signal(number)
            stdout, stderr = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == status
    assert b"Traceback" not in stderr
    assert read_description(Path("run/last.keras")).steps == json.loads(stdout)["steps"]
