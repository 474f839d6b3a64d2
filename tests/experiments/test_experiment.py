"""Through the command line, with a real process for each run."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import qtool
from qtool.experiments.experiment import read_variants
from qtool.experiments.shares import usable_cores
from qtool.recipe.recipe import changes_since
from qtool.runs.formatting import number
from tests.experiments.kit import held, started, wait_for, write_project
from tests.helpers import QUICK, contents, outcome, press_ctrl_c, quick_recipe, rows

NAME = "[red]=1+1" if os.name == "nt" else "<script>[red]=1+1"


def test_it_stops_resumes_keeps_and_refuses(cli):
    gate = write_project(Path(), NAME)
    words = ["experiment", f"{NAME}.toml", "--seeds", 2, "--jobs", 2, "--out", "out"]
    (gate / "shut").touch()
    with started("qtool", *words) as process:
        jobs = list(map(psutil.Process, wait_for(lambda: held(gate))))
        shares = [job.cpu_affinity() for job in jobs if sys.platform != "darwin"]
        if os.name == "nt":
            press_ctrl_c(process)
        else:
            for each in (*jobs, process):  # as at a shutdown
                each.send_signal(signal.SIGTERM)
        assert process.wait(120) == (130 if os.name == "nt" else 143)
    assert all(len(share) < len(usable_cores()) or len(share) == 1 for share in shares)
    assert not any(map(psutil.pid_exists, held(gate)))
    (gate / "shut").unlink()

    result = cli(*words, "--json")
    (found,) = json.loads(result.stdout)["recipes"]
    assert (result.exit_code, found["name"], found["failed"]) == (0, NAME, 0)
    assert f"{NAME}, seed 1: score" in result.stderr
    assert "too few to tell" in result.stderr
    (run,) = Path("out").glob("*/seed-1")
    assert any(": terminated" in log.read_text() for log in Path("out").rglob("output.log"))
    assert outcome(run) == outcome(qtool.train(f"{NAME}.toml", seed=1, quiet=True).run_dir)
    fresh = json.loads(cli("eval", run, "--seed", 1, "--trust", "--json").stdout)
    assert found["scores"][1] == fresh["mean"]
    assert fresh["mean"] not in [float(row["mean"]) for row in rows(run / "evaluations.csv")]

    shutil.copy("world.py", "other.py")
    before = contents("out")
    assert cli(*words, "--json").stdout == result.stdout
    for change, message in [
        (["--set", "agent.gamma=0.5"], "with another agent.gamma"),
        (["--set", "env.id=other.py:World"], "with another env.id"),
        (["--episodes", 7], "are of 100 episodes"),
    ]:
        refusal = cli(*words, *change)
        assert (refusal.exit_code, message in refusal.stderr) == (2, True)
    # The value stays, because this folder stays on sys.path and later tests may import from it.
    Path("prices.py").write_text("PRICE = 1 + 1")
    assert "has changed since" in cli(*words).stderr
    assert contents("out") == before


def test_runs_that_fail_are_counted_and_the_others_go_on(cli):
    write_project(Path())
    vary = "env.kwargs.fault=raise,crash,false"
    result = cli("experiment", "world.toml", "--vary", vary, "--seeds", 1, "--out", "out", "--json")
    recipes = json.loads(result.stdout)["recipes"]
    assert result.exit_code == 1
    assert [(r["failed"], len(r["scores"])) for r in recipes] == [(1, 0), (1, 0), (0, 1)]
    assert "ZeroDivisionError" in result.stderr
    assert "world.py, line" in result.stderr
    assert "ended with status 9" in result.stderr
    assert "Traceback" not in result.stderr
    assert cli("report", "out").exit_code == 0
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "2 failed, 1 finished" in page
    assert f"<td>{number(recipes[2]['mean'])}</td>" in page
    (row,) = rows("out/figures/scores.csv")
    assert float(row["score"]) == pytest.approx(recipes[2]["mean"])


@pytest.mark.slow
def test_its_runs_save_and_end_when_it_is_killed():
    gate = write_project(Path())
    (gate / "shut").touch()
    with started("qtool", "experiment", "world.toml", "--seeds", 1, "--out", "out") as process:
        (run,) = map(psutil.Process, wait_for(lambda: held(gate)))
        process.kill()
        wait_for(lambda: not run.is_running() or run.status() == psutil.STATUS_ZOMBIE)
    assert ": terminated" in Path("out/world/seed-0/output.log").read_text()


@pytest.mark.slow
def test_a_project_that_has_moved_is_scored_from_its_new_place(cli, monkeypatch, tmp_path):
    write_project(tmp_path / "old")
    words = ["experiment", "world.toml", "--seeds", 1, "--out", "out", "--json"]
    monkeypatch.chdir("old")
    expected = cli(*words).stdout
    Path("out/world/seed-0/outcome.json").unlink()
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert cli(*words).stdout == expected


def test_a_key_that_a_later_release_adds_is_no_change_at_its_default():
    stored = quick_recipe({}).to_tables()
    del stored["network"]["picture_gain"], stored["agent"]["munchausen_tau"]
    assert changes_since(stored, quick_recipe({})) == []
    gained = quick_recipe({"network.picture_gain": 2})
    assert changes_since(stored, gained) == ["network.picture_gain"]


def test_every_combination_of_varied_values_is_a_variant():
    vary = ["network.hidden=[8, 8],[4]", 'env.id = "Acrobot-v1", CartPole-v1']
    variants = read_variants([str(QUICK)], [], vary, Path("out"))
    assert [
        (variant.network.options.hidden, variant.env.options.id[0]) for variant in variants
    ] == [
        ([8, 8], "A"),
        ([8, 8], "C"),
        ([4], "A"),
        ([4], "C"),
    ]
    assert variants[3].name == "quick network.hidden=[4] env.id=CartPole-v1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seeds", 0], "at least 1"),
        (["--seeds", 10**9], "limit is 10,000"),
        (["--seeds", 2, "--vary", "replay.n_step"], "write KEY=A,B"),
        (["--seeds", 2, "--vary", "replay.n_step=1,0"], "--vary: replay.n_step = 0"),
        (["--seeds", 2, "--vary", "seed=1,2"], "by --seeds"),
        (["--seeds", 2, QUICK], "is there twice"),
        (["--seeds", 2, "--set", "env.id=CartPol-v1"], "Did you mean `CartPole-v1`?"),
        (["--seeds", 2, "--scheduler", "127.0.0.1:port"], "No Dask scheduler answers"),
        (["--seeds", 2, "--scheduler", ""], "No Dask scheduler answers"),
        (["--seeds", 2, "--scheduler", "", "--send", "nothing"], "no such file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, words, message):
    result = cli("experiment", QUICK, "--out", "out", *words)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("experiment.json", '{"format": 2}', "Install a newer qtool"),
        ("experiment.json", '{"form', "is damaged"),
        ("study.json", "{}", "was written by `qtool tune`"),
    ],
)
def test_a_folder_that_is_not_this_experiments_is_left_alone(cli, name, text, message):
    Path(name).write_text(text)
    result = cli("experiment", QUICK, "--seeds", 1, "--out", ".")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert Path(name).read_text() == text
