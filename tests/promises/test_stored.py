"""What any release has stored opens, resumes and gives the values that it gave then."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from qtool.runs import formats
from tests.helpers import rows
from tests.promises.stored import (
    CHECKPOINTS,
    COMMANDS,
    RUNS,
    extended,
    played,
    q_values,
    remembered,
    shown_again,
)

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
as_stored = pytest.mark.skipif(
    os.environ["KERAS_BACKEND"] != "tensorflow", reason="it keeps its backend"
)


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def values(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("values.json").read_bytes())


def test_the_newest_format_has_its_files():
    newest = max(formats.CHECKPOINT, formats.RUN_FOLDER, formats.STATE, formats.EXPERIMENT)
    assert {folder.name for folder in FOLDERS} >= {f"format-{n + 1}" for n in range(newest)}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint(cli, values, name):
    given = q_values(name, values[name]["observations"])
    assert np.array(given) == pytest.approx(np.array(values[name]["q_values"]), abs=1e-4)
    scored = cli("eval", name, "--episodes", 2, "--backend", os.environ["KERAS_BACKEND"], "--json")
    assert json.loads(scored.stdout)["episodes"] == 2


@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
@pytest.mark.parametrize("name", RUNS)
def test_a_run(values, name):
    given, stored = extended(Path(name)), values[name]
    assert given["episodes"] == stored["episodes"]
    assert given["q_values"][0] == pytest.approx(stored["q_values"][0], abs=1e-3)


@pytest.mark.parametrize("values", FOLDERS[1:], indirect=True, ids=lambda folder: folder.name)
def test_a_run_with_factored_bins(values):
    given, stored = played(Path("run-factored")), values["run-factored"]
    assert given["action"] == stored["action"]
    assert given["q_values"] == pytest.approx(stored["q_values"], abs=1e-2)


@pytest.mark.parametrize("values", FOLDERS[1:], indirect=True, ids=lambda folder: folder.name)
def test_a_run_with_memory(values):
    assert remembered(Path("run-memory")) == pytest.approx(values["run-memory"], abs=1e-2)


@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
@pytest.mark.parametrize("values", FOLDERS[1:], indirect=True, ids=lambda folder: folder.name)
def test_a_dataset_and_a_run_that_learned_from_it(values):
    assert shown_again(Path("run-shown")) == pytest.approx(values["run-shown"], abs=1e-2)


@as_stored
def test_an_experiment(cli, values):
    Path("experiment/small/seed-1/outcome.json").unlink()  # so that this run is taken up again
    given = json.loads(cli(*COMMANDS["experiment"].split(), "--json").stdout)
    assert given["recipes"][0].items() >= values["experiment"]["recipes"][0].items()


@as_stored
def test_a_study(cli, values):
    given = json.loads(cli(*COMMANDS["study"].split(), "--json").stdout)
    assert given.items() >= values["study"].items()


@as_stored
@pytest.mark.slow
def test_a_study_searches_on_and_all_is_reported(cli, values):
    given = json.loads(cli(*COMMANDS["study"].split(), "--trials", 3, "--json").stdout)
    assert given["trials"][:2] == values["study"]["trials"]
    assert given["trials"][2]["state"] == "complete"
    assert cli("report", "experiment", "study", "run").exit_code == 0
    assert rows("experiment/figures/scores.csv")
