"""CSV logs."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from qtool.runs.atomic import replacing


class CsvLog:
    """Rows of numbers. A name that first comes in a later row becomes a new column."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path = path
        self._columns = list(columns)
        self._open("x")
        self._writer.writerow(self._columns)

    def write(self, row: Mapping[str, float | None]) -> None:
        if new := [name for name in row if name not in self._columns]:
            self._add_columns(new)
        self._writer.writerow([row.get(name) for name in self._columns])

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _open(self, mode: str) -> None:
        self._file = self._path.open(mode, encoding="utf-8", newline="")
        self._writer = csv.writer(self._file, lineterminator="\n")

    def _add_columns(self, names: list[str]) -> None:
        # An agent's metrics, for one, are known only after its first update.
        self.close()
        self._columns += names
        rows = self._path.read_text(encoding="utf-8").splitlines()[1:]
        with replacing(self._path) as partial, partial.open("w", encoding="utf-8", newline="") as f:
            csv.writer(f, lineterminator="\n").writerow(self._columns)
            f.writelines(f"{row}{',' * len(names)}\n" for row in rows)
        self._open("a")
