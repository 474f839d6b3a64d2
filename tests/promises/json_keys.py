"""The keys that each command prints with --json, found by running it on tiny inputs.

After adding a key: python -m tests.promises.json_keys
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from qtool.backend import choose_backend, start_keras
from qtool.cli import app
from tests.helpers import QUICK
from tests.promises.stored import COMMANDS
from tests.promises.surface import record

# In this order, in one folder. The arguments leave no nested list or table empty.
ARGUMENTS = {
    "train": [QUICK, "--out", "new"],
    "resume": ["new", "--set", "train.steps=600"],
    "eval": ["new", "--episodes", 2],
    "export": ["new", "-o", "new.onnx", "--policy"],
    "check": [QUICK, "--set", "env.id=CliffWalking-v1"],
    "experiment": ["twin.toml", *COMMANDS["experiment"].split()[1:]],
    "tune": COMMANDS["study"].split()[1:],
    "record": [QUICK, "-o", "shown", "--policy", "new", "--episodes", 2],
    "convert": ["log.csv", "-o", "logged"],
    "plugins": [],
    "plugins test": ["qtool:greedy"],
    "recipes": [],
}
OFFLINE = ["logged", "--set", "train.steps=50"]
NAMED_BY_THE_USER = ("info", "options", "settings", "columns", "labels")


def paths(value, path=""):
    """Yield the path of every key in a JSON value, as in ".trials[].state"."""
    if isinstance(value, list):
        for item in value:
            yield from paths(item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(".default"):  # a default is only a value
        for key, item in value.items():
            inner = f"{path}.{'*' if path.endswith(NAMED_BY_THE_USER) else key}"
            yield inner
            yield from paths(item, inner)


def copy_finished_runs():
    """Copy the stored experiment and study here, so that those commands need not train.

    The experiment's recipe is duplicated, because only two recipes give a comparison.
    """
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)
    shutil.copy("small.toml", "twin.toml")
    shutil.copytree("experiment/small", "experiment/twin")
    manifest = json.loads((path := Path("experiment/experiment.json")).read_bytes())
    manifest["arms"].append(manifest["arms"][0] | {"name": "twin", "folder": "twin"})
    path.write_text(json.dumps(manifest), "utf-8")


def json_keys():
    """Run the commands in the current folder, on TensorFlow, and return surface.txt's lines."""
    copy_finished_runs()
    Path("log.csv").write_text("state,action,reward,terminated\n0,up,1,1\n1,down,0,1\n", "utf-8")
    lines = set()
    for command, arguments in [*ARGUMENTS.items(), ("train", OFFLINE)]:
        words = [*command.split(), *map(str, arguments), "--json"]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, (command, result.stderr)
        lines |= {f"json qtool {command} {path}" for path in paths(json.loads(result.stdout))}
    return lines


if __name__ == "__main__":
    start_keras(choose_backend("tensorflow"))
    with TemporaryDirectory() as folder, chdir(folder):
        record(json_keys())
