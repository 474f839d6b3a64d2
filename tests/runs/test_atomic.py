import os
import threading
from pathlib import Path

import pytest

from qtool.runs.atomic import WriteError, replacing


def write(text):
    with replacing(Path("file.txt")) as partial:
        partial.write_text(text)


def test_a_file_is_replaced_although_another_program_reads_it_for_a_moment():
    write("old")
    reader = Path("file.txt").open()  # noqa: SIM115
    threading.Timer(0.1, reader.close).start()
    write("new")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"file.txt": "new"}


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses")
def test_a_file_that_stays_open_is_named_and_kept():
    write("old")
    with Path("file.txt").open(), pytest.raises(WriteError, match=r"file.txt.*Close any program"):
        write("new")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"file.txt": "old"}
