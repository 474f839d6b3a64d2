"""CSV logs."""

import csv
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from qtool.errors import InputError, QtoolWarning
from qtool.runs.atomic import replacing, writing


class CsvLog:
    """A name that first comes in a later row becomes a new column."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.rows = 0
        self.columns = list(columns)
        self._path = path
        self._waiting: list[list[float | str | None]] = []

    def begin(self) -> None:
        """Make the file, or cut it back to `rows` and `columns`."""
        expected, self.rows = self.rows, self._rewrite()
        if self.rows < expected:
            warnings.warn(
                f"{self._path} has lost {expected - self.rows:,} of its rows. It goes on without.",
                QtoolWarning,
                stacklevel=1,
            )

    def write(self, row: Mapping[str, float | str | None]) -> None:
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
        """The number of rows that were there to keep."""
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
