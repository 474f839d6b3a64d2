"""Logs that cannot be written for a while."""

import errno
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

import qtool
from qtool.runs.logs import CsvLog, ReplacedCsv, TensorBoardWriter
from tests.helpers import rows

pytestmark = pytest.mark.filterwarnings("error::qtool.QtoolWarning")
LOG = Path("log.csv")


@contextmanager
def locked(path):
    """Refuse to write or replace the file, as Windows does while Excel has it open."""
    open_, replace = Path.open, Path.replace

    def refuse(target):
        if target == path:
            raise PermissionError(errno.EACCES, "Permission denied")

    def guarded_open(self, mode="r", *arguments, **keywords):
        if mode not in ("r", "rb"):
            refuse(self)
        return open_(self, mode, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(Path, "open", guarded_open)
        patch.setattr(Path, "replace", lambda self, to: refuse(to) or replace(self, to))
        yield
    assert len(caught) == 1
    assert "Close any program that has it open" in str(caught[0].message)


def begin(count=0, columns=("step",)):
    log = CsvLog(LOG, columns)
    log.rows = count
    log.begin()
    return log


def add(log, *steps, **cells):
    for step in steps:
        log.write({"step": step, **cells})
        log.flush()
        log.sync()


def files():
    return {file.name: file.read_text() for file in Path().iterdir()}


def test_rows_wait_beside_a_locked_log_also_with_a_new_column():
    add(log := begin(), 1)
    with locked(LOG):
        add(log, 2)
        add(log, 3, loss=0.5)
        assert files()["log.from-row-2.csv"] == "step,loss\n2,\n3,0.5\n"
    log.flush()
    assert files() == {"log.csv": "step,loss\n1,\n2,\n3,0.5\n"}


@pytest.mark.parametrize("saved", [1, 2, 3, 4])
def test_a_resume_takes_the_waiting_rows_up_to_its_save_even_if_the_lock_stays(saved):
    add(log := begin(), 1, 2)
    with locked(LOG):
        add(log, 3, 4)
    with locked(LOG):
        add(begin(saved), 9)
    add(begin(saved + 1), 10)
    assert [int(row["step"]) for row in rows(LOG)] == [*range(1, saved + 1), 9, 10]
    assert list(files()) == ["log.csv"]


def test_a_log_that_is_changed_or_deleted_meanwhile_stays_a_table():
    add(log := begin(), 1)
    LOG.write_bytes(b"\xef\xbb\xbfstep\r\n1\r\n2")  # saved by a spreadsheet, or half a row
    add(log, 22)
    assert files() == {"log.csv": "step\n1\n22\n"}
    LOG.unlink()
    with pytest.warns(qtool.QtoolWarning, match="has lost 2 of its rows"):
        add(log, 3)
    assert (files(), log.rows) == ({"log.csv": "step\n3\n"}, 1)


def test_a_locked_map_is_replaced_later():
    (file := ReplacedCsv(LOG)).write(["x"], [[1]])
    with locked(LOG):
        file.write(["x"], [[2]])
        file.write(["x"], [[3]])
    assert files() == {"log.csv": "x\n1\n", "log.new.csv": "x\n3\n"}
    ReplacedCsv(LOG).flush()
    assert files() == {"log.csv": "x\n3\n"}


def test_tensorboards_events_are_written_later():
    (folder := Path("events")).touch()
    with pytest.warns(qtool.QtoolWarning, match="keeps the events in memory"):
        writer = TensorBoardWriter(folder, first_step=1)
    writer.write_row("episode", {"step": 1, "return": 2.0})
    writer.flush()
    folder.unlink()
    writer.close()
    assert [b"episode/return" in file.read_bytes() for file in folder.iterdir()] == [True]
