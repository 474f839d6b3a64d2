"""A run whose files are locked, damaged, moved or deleted, or whose terminal closes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qtool
from qtool.plugin import Callback
from qtool.runs.atomic import writing
from qtool.runs.checkpoint import read_description
from qtool.runs.folder import RunFolder
from qtool.runs.state_store import StateStore
from qtool.signals import StopRequest, signal_of
from tests.helpers import QUICK, contents, outcome, rows, weights

posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGHUP, and moves no open file")
BRIEF = {
    "network.hidden": [8],
    "train": {"steps": 200, "checkpoint_every_steps": 100, "keep_checkpoints": 2},
    "eval": {"every_steps": 100, "baseline": False},
}


class At(Callback):
    """Calls a function once, at step 150."""

    every_steps = 150

    def __init__(self, function):
        self._function = function

    def on_interval(self):
        self._function()


def train(out, midway=lambda: None):
    return qtool.train(QUICK, out=out, overrides=BRIEF, quiet=True, callbacks=[At(midway)])


def resume(**overrides):
    with pytest.warns(qtool.QtoolWarning) as caught:
        run = qtool.resume("run", overrides=overrides, quiet=True, callbacks=[At(lambda: None)])
    return run, [str(warning.message) for warning in caught]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole")).run_dir


def cut_short(path):
    path.write_bytes(content := path.read_bytes()[:50])
    return content


def test_logs_that_stay_locked_to_the_end_lose_no_row(whole):
    logs = [Path(f"run/{name}.csv") for name in ("episodes", "progress", "evaluations", "values")]

    def lock():
        for log in logs:
            log.rename(log.name)
            log.mkdir()

    with pytest.warns(qtool.QtoolWarning, match="keeps new rows in .*from-row") as caught:
        assert train("run", lock).steps == 200
    assert len([w for w in caught if w.category is qtool.QtoolWarning]) == len(logs)
    for log in logs:
        log.rmdir()
        Path(log.name).rename(log)
    resume()
    assert outcome("run") == outcome(whole)
    assert not list(Path("run").glob("*from-row*"))


@posix
def test_a_run_follows_its_folder_and_leaves_another_of_that_name_alone(whole):
    def rename():
        Path("run").rename("renamed")
        Path("run").mkdir()
        Path("run/episodes.csv").write_text("another run's")

    with pytest.warns(qtool.QtoolWarning, match="run was renamed or moved to .*renamed"):
        assert train("run", rename).run_dir == Path("renamed").resolve()
    assert outcome("renamed") == outcome(whole)
    assert contents("run") == {Path("run/episodes.csv"): b"another run's"}
    assert not list(Path("renamed").glob(".writer-*"))


@posix
def test_a_deleted_folder_is_made_again(whole):
    with pytest.warns(qtool.QtoolWarning) as caught:
        train("run", lambda: shutil.rmtree("run"))
    assert any("run was deleted" in str(warning.message) for warning in caught)
    assert (weights("run/last.keras") == weights(whole / "last.keras")).all()
    assert rows("run/episodes.csv")[-1] == rows(whole / "episodes.csv")[-1]
    assert resume()[0].steps == 200


@pytest.mark.parametrize(
    ("number", "fix"),
    [
        (errno.ENOSPC, "Make room"),
        (errno.ENOENT, "renamed, moved or deleted"),
        (errno.EROFS, "Make the disk writable"),
        (errno.EACCES, "Close any program"),
        (errno.ENAMETOOLONG, "shorter name"),
    ],
)
def test_a_failed_write_gives_its_own_cause(number, fix):
    with pytest.raises(qtool.RunError, match=fix) as failure, writing(Path("file")):
        raise OSError(number, "")
    assert ("room" in str(failure.value)) == (number == errno.ENOSPC)


def test_damaged_files_are_named_first_and_mended(whole):
    run = Path(shutil.copytree(whole, "run"))
    remains = cut_short(run / "best.keras")
    cut_short(run / "run.json")
    (run / "last.keras").unlink()
    result, messages = resume()
    assert [message.partition(". ")[0] for message in messages[:3]] == [
        f"{run / 'best.keras'} is cut short or damaged",
        f"{run / 'last.keras'} is missing",
        f"{run / 'run.json'} is cut short or damaged",
    ]
    assert outcome(run) == outcome(whole)
    assert result.best_return == RunFolder(whole).read_manifest()["result"]["best_return"]
    assert (run / "best.old-1.keras").read_bytes() == remains


def test_best_weights_that_are_in_no_other_file_give_way_to_the_latest(whole):
    run = Path(shutil.copytree(whole, "run"))
    saved = (store := StateStore(run / "state")).outline()
    saved = store.fill(saved, None)
    saved["session"]["callbacks"]["qtool/evaluation"]["best"] |= {"step": 7, "threshold": 1e9}
    store.save(saved)
    cut_short(run / "best.keras")
    result, messages = resume(**{"train.steps": 210})
    assert any("of step 7, are in no other file" in message for message in messages)
    assert result.best_step == read_description(run / "best.keras").steps == 210


def test_resuming_deletes_no_file_of_the_users(whole):
    run = Path(shutil.copytree(whole, "run"))
    names = "checkpoints/step-000000000100 (good).keras", "checkpoints/step-0.keras"
    theirs = [run / name for name in (*names, f"state/{'a' * 32}", "state/notes", "notes.csv")]
    for file in theirs:
        file.write_text("mine")
    recipe = (run / "recipe.toml").read_text() + "# my notes\n"
    (run / "recipe.toml").write_text(recipe)
    resume(**{"train.steps": 300})
    assert [file.read_text() for file in theirs] == ["mine"] * 5
    assert (run / "recipe.old-1.toml").read_text() == recipe
    assert [RunFolder(run).numbered_at(n).exists() for n in (100, 200, 300)] == [False, True, True]


def test_weights_or_logs_without_a_state_are_not_overwritten(whole):
    run = Path(shutil.copytree(whole, "run"))
    StateStore(run / "state").save({})  # as after a kill before the first save
    resume(**{"train.steps": 60})
    assert (run / "best.old-1.keras").read_bytes() == (whole / "best.keras").read_bytes()
    shutil.rmtree(run / "state")
    for checkpoint in run.glob("*.keras"):
        checkpoint.unlink()
    before = contents(run)
    with pytest.raises(qtool.InputError, match="missing or damaged"):
        qtool.resume(run)
    assert contents(run) == before


@posix
@pytest.mark.parametrize(
    ("before", "first", "reason"),
    [
        (signal.SIG_DFL, "SIGHUP", "terminated"),
        (signal.SIG_DFL, "SIGINT", "interrupted"),
        (signal.SIG_IGN, "SIGHUP", None),  # under nohup
    ],
)
def test_a_hang_up_asks_to_stop_and_never_cuts_a_save_short(before, first, reason):
    usual = signal.signal(signal.SIGHUP, before)
    try:
        with StopRequest() as request:
            assert callable(signal.getsignal(signal.SIGHUP)) == bool(reason)
            signal.raise_signal(getattr(signal, first))
            assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
            signal.raise_signal(signal.SIGHUP)
        assert (request.reason, signal.getsignal(signal.SIGHUP)) == (reason, before)
        assert not reason or signal_of(reason) == getattr(signal, first)
    finally:
        signal.signal(signal.SIGHUP, usual)


@posix
@pytest.mark.slow
def test_a_run_is_saved_when_its_terminal_closes():
    ours, theirs = os.openpty()
    program = "import os; os.login_tty(0); from qtool.cli import main; main()"
    words = ["train", str(QUICK), "--out", "run", "--set", "train.steps=10_000_000"]
    words += ["--set", "train.report_every_steps=100"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([sys.executable, "-c", program, *words], **streams) as process:
        try:
            os.close(theirs)
            log, deadline = Path("run/progress.csv"), time.monotonic() + 200
            while not (log.exists() and len(rows(log)) > 2):
                assert time.monotonic() < deadline
                os.read(ours, 2**16)
            os.close(ours)
            assert process.wait(100) == 128 + signal.SIGHUP
        finally:
            process.kill()
    result = json.loads(Path("run/run.json").read_bytes())["result"]
    assert result["stop_reason"] == "terminated"
    assert read_description(Path("run/last.keras")).steps == result["steps"] > 200


@pytest.mark.skipif(os.name != "nt", reason="only Windows has Ctrl-Break")
def test_ctrl_break_saves_and_stops():
    with StopRequest() as request:
        signal.raise_signal(signal.SIGBREAK)
        assert signal.getsignal(signal.SIGBREAK) == signal.SIG_DFL
    assert (request.reason, signal_of("terminated")) == ("terminated", signal.SIGBREAK)
