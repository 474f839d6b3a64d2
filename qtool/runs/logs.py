"""Writing logs: CSV files, and event files for TensorBoard."""

import csv
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

from qtool.errors import InputError, warn
from qtool.runs.atomic import replacing, writing

_HISTOGRAM_BINS = 30


class CsvLog:
    """A CSV file that is appended to. A name that first appears in a later row adds a column."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.rows = 0
        self.columns = list(columns)
        self._path = path
        self._waiting: list[list[float | str | None]] = []

    def begin(self) -> None:
        """Create the file, or truncate it to the `rows` and `columns` of the resumed state."""
        expected, self.rows = self.rows, self._rewrite()
        if self.rows < expected:
            lost = expected - self.rows
            warn(f"{self._path} has lost {lost:,} of its rows. The run goes on without them.")

    def write(self, row: Mapping[str, Any]) -> None:
        # An agent's metrics, for one, are known only after its first update.
        if new := [name for name in row if name not in self.columns]:
            self.flush()
            self.columns += new
            self._rewrite()
        self._waiting.append([row.get(name) for name in self.columns])
        self.rows += 1

    def flush(self) -> None:
        if not self._waiting:
            return
        with writing(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
            rows, self._waiting = self._waiting, []
            csv.writer(file, lineterminator="\n").writerows(rows)

    def sync(self) -> None:
        """Wait until what was flushed is on the disk."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self) -> int:
        """Write the file again with the current columns. Return how many rows were kept."""
        kept = 0
        with replacing(self._path) as partial, partial.open("w", encoding="utf-8", newline="") as f:
            writer = csv.DictWriter(f, self.columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            with (
                suppress(FileNotFoundError),
                self._path.open(encoding="utf-8-sig", errors="replace") as old,
            ):
                for row in islice(csv.DictReader(old), self.rows):
                    if self.columns[0] not in row:
                        raise InputError(
                            f"{self._path} is no longer as qtool wrote it. Save it as UTF-8 with "
                            "commas, or move it away to go on without its rows."
                        )
                    writer.writerow(row)
                    kept += 1
        return kept


class TensorBoardWriter:
    """Writes event files. A `SummaryWriter` would hang the run if its thread met a full disk."""

    def __init__(self, folder: Path, *, first_step: int) -> None:
        """TensorBoard hides what earlier files hold from `first_step` on, as a resume redoes it."""
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
            # Files are named by the second and read in order, and a resume may come within one.
            suffix = f".{len(list(folder.iterdir())):06}"
            self._file = EventsWriter(str(folder.resolve() / "events"), suffix)
        self._write(first_step, session_log={"status": "START"})

    def write_row(self, group: str, row: Mapping[str, Any]) -> None:
        values = [
            {"tag": f"{group}/{name}", "simple_value": float(value)}
            for name, value in row.items()
            if name != "step" and isinstance(value, Real)
        ]
        self._write(row["step"], summary={"value": values})

    def write_weights(self, model: Any, step: int) -> None:
        from tensorboardX.summary import histogram

        for number, weight in enumerate(model.trainable_weights):
            tag = f"weights/{number:02}_{weight.name}"
            self._write(step, summary=histogram(tag, weight.numpy(), _HISTOGRAM_BINS))

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder):
            self._file.write_event(Event(wall_time=time.time(), step=step, **content))

    def flush(self) -> None:
        with writing(self._folder):
            self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # the last flush has reported it
            self._file.close()
