import csv
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from qtool.acting.environments import make_environment
from qtool.backend import choose_backend
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.training.assembly import assemble

REPOSITORY = Path(__file__).parents[1]
ENVS = Path(__file__).with_name("envs.py")
OWN_PARTS = Path(__file__).with_name("own_parts.py")
QUICK = Path(__file__).with_name("quick.toml")


def cannot_trace_iqn():
    """This Keras repeats a tensor on PyTorch by a count that is itself a tensor."""
    return choose_backend(None) == "torch" and version("keras").startswith("3.13.")


def env(name):
    return f"{ENVS}:{name}"


def quick_recipe(overrides):
    return read_recipe(QUICK, [from_overrides(overrides, "overrides")])


def make_loop(overrides):
    recipe = replace(quick_recipe(overrides), backend=choose_backend(None))
    return assemble(recipe, make_environment(recipe.env))


def advance(loop, steps):
    """Run up to a step, and give the episodes on the way."""
    finished = []
    for episodes in loop.run():
        finished += episodes
        if loop.progress.steps >= steps:
            return finished
    raise AssertionError


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def weights(checkpoint):
    import keras

    return np.concatenate([w.ravel() for w in keras.saving.load_model(checkpoint).get_weights()])


def outcome(folder):
    """All of a run that does not depend on the clock."""
    folder = Path(folder)
    return {
        "progress": [row | {"seconds": None} for row in rows(folder / "progress.csv")],
        **{
            log: (folder / f"{log}.csv").read_bytes()
            for log in ("episodes", "evaluations", "values")
        },
        **{name: weights(folder / f"{name}.keras").tobytes() for name in ("best", "last")},
    }


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def python(*arguments, timeout=300, **environment):
    """A new process, that has not inherited this one's settings for TensorFlow."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TF")}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env={**inherited, "PYTHONUTF8": "1", **environment},
        timeout=timeout,
    )
    if version("tensorflow").startswith("2.21."):  # it prints these at any log level
        result.stderr = re.sub(r"(?m)^(WARNING: All log messages|I0000 ).*\n", "", result.stderr)
    return result


OWN_CONSOLE = {"creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0)}
"""The arguments of `Popen` for a process that `press_ctrl_c` can reach."""
CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    """On Windows it reaches every process of that console, as a real one does."""
    if os.name == "nt":
        subprocess.run([sys.executable, "-c", CTRL_C, str(process.pid)], check=True)
    else:
        process.send_signal(signal.SIGINT)


def theirs(name):
    return f"{Path(__file__).with_name('written_by_others.py')}:{name}"


def sets(*settings):
    return [word for text in settings for word in ("--set", text)]
