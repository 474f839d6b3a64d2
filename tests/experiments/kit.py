"""A user's project whose runs can be slowed down in mid-run, and helpers to wait for them."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.helpers import OWN_CONSOLE

WORLD = '''
import os, time
from pathlib import Path
import gymnasium

class World(gymnasium.Env):
    """While the gate is shut, a run crawls from its 150th step on."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)

    def __init__(self, gate, fault=False):
        from prices import PRICE
        self.gate, self.fault, self.steps = Path(gate), fault, 0
        self.pay = PRICE * float(Path("data.txt").read_text())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.random(2, "float32")
        return self.state, {}

    def step(self, action):
        self.steps += 1
        if self.steps == 150 and self.fault:
            os._exit(9) if self.fault == "crash" else 1 / 0
        if self.steps >= 150 and (self.gate / "shut").exists():
            (self.gate / f"{os.getpid()}.held").write_text(__file__)
            time.sleep(0.5)
        return self.state, self.pay * self.state[action], True, False, {}
'''
RECIPE = """
[env]
id = "world.py:World"
kwargs = {{ gate = {gate} }}

[network]
kind = "linear"

[train]
steps = 400
warmup_steps = 50

[eval]
every_steps = 100
episodes = 3
"""


def write_project(folder, name="world"):
    """Write the project, and return its gate folder. A file "shut" there slows the runs down."""
    folder.mkdir(exist_ok=True)
    (gate := folder.resolve() / "gate").mkdir()
    (folder / "world.py").write_text(WORLD, encoding="utf-8")
    (folder / "prices.py").write_text("PRICE = 2", encoding="utf-8")
    (folder / "data.txt").write_text("5", encoding="utf-8")
    recipe = RECIPE.format(gate=json.dumps(str(gate)))
    (folder / f"{name}.toml").write_text(recipe, encoding="utf-8")
    return gate


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.1)
    return found


def held(gate):
    """Map the process id of each slowed run to the file that its environment came from."""
    return {int(mark.stem): mark.read_text() for mark in gate.glob("*.held") if mark.read_text()}


@contextmanager
def started(module, *words, folder=Path()):
    command = [sys.executable, "-m", module, *map(str, words)]
    folder.mkdir(exist_ok=True)
    with (folder / "stderr.log").open("w") as log:
        streams = {"stdout": subprocess.PIPE, "stderr": log}
        process = subprocess.Popen(command, cwd=folder, **streams, **OWN_CONSOLE)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()
