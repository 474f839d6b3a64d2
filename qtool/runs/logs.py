"""Writing logs: CSV files, and event files for TensorBoard. A failure never stops a run."""

import csv
import io
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse, islice, repeat
from numbers import Real
from pathlib import Path
from typing import Any, TextIO

from qtool.errors import InputError, warn
from qtool.runs.atomic import WriteError, replacing, writing
from qtool.runs.lock import current_path

_HISTOGRAM_BINS = 30
_SECONDS_BETWEEN_EVENT_FILES = 30

Row = Sequence[float | str | None]
"""The cells of the columns that the log had when the row was written."""


class CsvLog:
    """A CSV file that is appended to. A name that first appears in a later row adds a column.

    While NAME.csv cannot be written, its new rows go to NAME.from-row-N.csv.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.rows = 0
        self.columns = list(columns)
        self._file = _CsvFile(path)
        self._waiting: list[Row] = []
        """The rows that are not in the file yet."""
        self._overflow: _CsvFile | None = None
        """The file beside the log that has the waiting rows, if the last flush failed."""
        self._has_warned = self._has_warned_of_loss = False

    def begin(self) -> None:
        """Create the file, or truncate it to the `rows` and `columns` of the resumed state."""
        self._file.rows = self.rows
        for start, path in self._overflow_files():
            with suppress(OSError, InputError):
                rows = list(_read(path, self.columns, max(self.rows - start, 0)))
                if rows and start + len(rows) == self.rows:
                    self._file.rows, self._waiting = start, list(rows)
        self._flush(WriteError)
        if not self._overflow:
            self._delete_overflow_files()

    def write(self, row: Mapping[str, Any]) -> None:
        # An agent's metrics, for one, are known only after its first update.
        self.columns += [name for name in row if name not in self.columns]
        self._waiting.append([row.get(name) for name in self.columns])
        self.rows += 1

    def write_columns(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Write as many rows as each of these columns has values."""
        self.columns += filterfalse(self.columns.__contains__, columns)
        before, empty = len(self._waiting), repeat(repeat(None))
        self._waiting += zip(*map(columns.get, self.columns, empty), strict=False)
        self.rows += len(self._waiting) - before

    def flush(self) -> None:
        if self._waiting or self._overflow:
            self._flush(WriteError, InputError)

    def sync(self) -> None:
        """Wait until what was flushed is on the disk."""
        with suppress(OSError), _open((self._overflow or self._file).path, "r+") as file:
            os.fsync(file.fileno())

    def _flush(self, *tolerated: type[Exception]) -> None:
        try:
            self._file.extend(self._waiting, self.columns)
        except tolerated as error:
            self._keep_beside(error)
            return
        if lost := self.rows - self._file.rows:
            warn(f"{self._file.path} has lost {lost:,} of its rows. The run goes on without them.")
        self.rows, self._waiting = self._file.rows, []
        if self._overflow:
            self._overflow = None
            self._delete_overflow_files()

    def _keep_beside(self, error: Exception) -> None:
        path = self._file.path
        beside = path.with_stem(f"{path.stem}.from-row-{self._file.rows + 1}")
        overflow = self._overflow = self._overflow or _CsvFile(beside)
        try:
            overflow.extend(self._waiting[overflow.rows :], self.columns)
        except (WriteError, InputError):
            overflow.rows = 0
            if not self._has_warned_of_loss:
                warn(f"{error} The run goes on, but has the new rows only in memory.")
            self._has_warned_of_loss = True
            return
        if not self._has_warned:
            warn(
                f"{error} The run goes on, and meanwhile keeps new rows in {beside.name}. "
                "If it ends first, `qtool resume` adds them to the log."
            )
        self._has_warned = True

    def _overflow_files(self) -> list[tuple[int, Path]]:
        """Return each file of waiting rows, after the number of rows that precede it."""
        path = self._file.path
        files = path.parent.glob(f"{path.stem}.from-row-*.csv")
        matches = ((re.fullmatch(r".*\.from-row-([1-9]\d*)", f.stem), f) for f in files)
        return sorted((int(match[1]) - 1, file) for match, file in matches if match)

    def _delete_overflow_files(self) -> None:
        for _, path in self._overflow_files():
            with suppress(OSError):
                path.unlink()


class _CsvFile:
    """A CSV file whose first `rows` rows are kept, whatever has happened to it since."""

    def __init__(self, path: Path) -> None:
        self.rows = 0
        self._path = path
        self._as_left: tuple[int, int] | None = None
        """Its numbers of columns and of bytes after the last write."""

    @property
    def path(self) -> Path:
        return current_path(self._path.parent) / self._path.name

    def extend(self, rows: Sequence[Row], columns: Sequence[str]) -> None:
        """Append the rows. The file is written anew if it or the columns have changed."""
        path, width = self.path, len(columns)
        padded = rows
        if rows and len(rows[0]) < width:  # columns are only ever added
            padded = [[*row, *[None] * (width - len(row))] for row in rows]
        with writing(path), suppress(FileNotFoundError), _open(path, "r+") as file:
            if self.rows and self._as_left == (width, file.seek(0, os.SEEK_END)):
                csv.writer(text := io.StringIO(), lineterminator="\n").writerows(padded)
                file.write(text.getvalue())  # at once, as each write to this file runs Python
                file.flush()
                self.rows, self._as_left = self.rows + len(rows), (width, file.tell())
                return
        kept = 0
        with replacing(path) as partial, _open(partial, "w") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(columns)
            for row in _read(path, columns, self.rows):
                writer.writerow(row)
                kept += 1
            writer.writerows(padded)
            size = file.tell()
        self.rows, self._as_left = kept + len(rows), (width, size)


def _open(path: Path, mode: str) -> TextIO:
    if path.exists() and not path.is_file():  # a pipe or a device could block for ever
        raise OSError("it is not a regular file. Move it away")
    encoding, errors = ("utf-8-sig", "replace") if mode == "r" else ("utf-8", "strict")
    file: Any = path.open(mode, encoding=encoding, errors=errors, newline="")
    return file


def _read(path: Path, columns: Sequence[str], most: int) -> Iterator[Row]:
    """Yield the first rows of a file, in the given columns. A missing file has none."""
    changed = InputError(
        f"{path} is no longer as qtool wrote it. Save it as UTF-8 with commas, "
        "or move it away to go on without its rows."
    )
    try:
        with suppress(FileNotFoundError), _open(path, "r") as file:
            for row in islice(csv.DictReader(file), most):
                if columns[0] not in row:
                    raise changed
                yield [row.get(name) for name in columns]
    except csv.Error as error:
        raise changed from error


class ReplacedCsv:
    """A CSV file that is replaced whole. While that fails, the new one is NAME.new.csv."""

    def __init__(self, path: Path) -> None:
        self._file, self._new = _CsvFile(path), _CsvFile(path.with_stem(f"{path.stem}.new"))
        self._has_warned = False

    def write(self, columns: Sequence[str], rows: Sequence[Row]) -> None:
        self._new.rows = 0
        try:
            self._new.extend(rows, columns)
        except WriteError as error:
            self._warn_once(f"{error} The run goes on, and {self._file.path.name} stays as it is.")
        self.flush()

    def flush(self) -> None:
        path, new = self._file.path, self._new.path
        try:
            with writing(path), suppress(FileNotFoundError):
                new.replace(path)
        except WriteError as error:
            self._warn_once(f"{error} The run goes on, and meanwhile keeps it as {new.name}.")

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)


class TensorBoardWriter:
    """Writes event files. A `SummaryWriter` would hang the run if its thread met a full disk."""

    def __init__(self, folder: Path, *, first_step: int) -> None:
        """TensorBoard hides what earlier files hold from `first_step` on, as a resume redoes it."""
        self._folder = folder
        self._file: Any = None
        self._waiting: list[Any] = []
        self._retry_at = 0.0
        self._write(first_step, session_log={"status": "START"})
        self.flush()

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

        self._waiting.append(Event(wall_time=time.time(), step=step, **content))

    def flush(self) -> None:
        if time.monotonic() >= self._retry_at:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._close_the_file()

    def _flush(self) -> None:
        if not (events := self._waiting[:]):  # a copy, as the trainer's thread adds to them
            return
        folder = current_path(self._folder.parent) / self._folder.name
        try:
            with writing(folder):
                if not (self._file and folder.is_dir()):
                    self._begin_a_file(folder)
                for event in events:
                    self._file.write_event(event)
                self._file.flush()
            del self._waiting[: len(events)]
        except WriteError as error:
            self._close_the_file()  # it may end in half an event
            if not self._retry_at:
                warn(f"{error} The run goes on, and meanwhile keeps the events in memory.")
            self._retry_at = time.monotonic() + _SECONDS_BETWEEN_EVENT_FILES

    def _begin_a_file(self, folder: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._close_the_file()
        folder.mkdir(exist_ok=True)
        # Files are named by the second and read in order, and a resume may come within one.
        suffix = f".{len(list(folder.iterdir())):06}"
        self._file = EventsWriter(str(folder.resolve() / "events"), suffix)

    def _close_the_file(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):  # a flush has reported it
            if file:
                file.close()
