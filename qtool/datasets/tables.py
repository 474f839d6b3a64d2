"""Reading a CSV or Parquet file as a table of text and numbers, as people save such files."""

import csv
import re
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from qtool.errors import InputError
from qtool.experience.records import Array
from qtool.extras import require_packages

MAX_BYTES = 2 * 2**30
_SEPARATORS, _MOST_LINES_ABOVE_THE_HEADER = ",;\t|", 30
_TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_MISSING = {"", "nan", "na", "n/a", "none", "null", "<na>"}
_AROUND_NUMBERS = re.compile(r"dtype=[\w.']+|(?:np\.)?(?:array|tensor|u?int\d+|float\d+|bool_?)\(")
_WITH_A_UNIT = re.compile(r"-?[$€£¥]\s?-?\d[\d.,]*|-?\d[\d.,]*(\s\D{1,8}|[%$€£¥])")
_KEY = re.compile(r"""['"]([^'"]{1,100})['"]\s*:""")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


class Table:
    """The columns of a file. Its rows are known by their line, or in Parquet by their number."""

    def __init__(self, path: Path, is_a_header: Callable[[Sequence[str]], bool]) -> None:
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        needed = {"pandas": "pandas"} | ({"pyarrow": "pyarrow"} if is_parquet else {})
        require_packages("Reading a table", needed)
        import pandas

        self.path, self._unit, self._separator = path, "row" if is_parquet else "line", ","
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise InputError(f"{path} is a workbook. Save the sheet as CSV in UTF-8.")
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB. Convert it in parts.")
            if is_parquet:
                frame = pandas.read_parquet(path)
                frame = frame.reset_index(drop=not any(frame.index.names))
                frame.index += 1
            else:
                frame = self._read_csv(pandas, is_a_header)
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
        except (ValueError, csv.Error) as error:
            reason = " ".join(str(error).split())[:200].rstrip(".")
            raise InputError(f"{path} is no table, or is damaged: {reason}.") from error
        frame.columns = [str(name).strip() for name in frame.columns]
        frame = frame.dropna(how="all").dropna(axis=1, how="all")
        if not frame.empty:
            frame = pandas.concat([_expanded(pandas, own) for _, own in frame.items()], axis=1)
        if twice := list(frame.columns[frame.columns.duplicated()]):
            raise InputError(f"{path} has two columns called `{twice[0]}`. Rename one.")
        if frame.empty:
            raise InputError(f"{path} has no rows. Put one step in each, below the columns' names.")
        self._frame = frame

    def _read_csv(self, pandas: Any, is_a_header: Callable[[Sequence[str]], bool]) -> Any:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, _MOST_LINES_ABOVE_THE_HEADER))
        if lines and "\0" in lines[0]:
            raise UnicodeError
        splits = (
            (number, max((_cells(line, sep) for sep in _SEPARATORS), key=lambda own: len(own[1])))
            for number, line in enumerate(lines)
        )
        wide = [(number, *own) for number, own in splits if len(list(filter(None, own[1]))) > 1]
        found = [line for line in wide if is_a_header(line[2])] or wide or [(0, ",", [])]
        above, self._separator, names = found[0]
        self._refuse_a_cut_line(len(names))
        frame = pandas.read_csv(
            self.path,
            sep=self._separator,
            encoding="utf-8-sig",
            skiprows=above,
            skip_blank_lines=False,
            skipinitialspace=True,
            index_col=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
        frame.columns = [own or f"Unnamed: {index}" for index, own in enumerate(names)]
        frame.index += above + 2
        is_the_header = frame.iloc[:, 0].astype(str).str.strip() == frame.columns[0]
        return frame[~is_the_header]  # as where logs were appended to one file

    def _refuse_a_cut_line(self, columns: int) -> None:
        """A logger that is stopped leaves half a line, whose missing cells would read as empty."""
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - 1, 0))
            if file.read() in (b"", b"\n", b"\r"):
                return
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=self._separator, skipinitialspace=True)
            (last,) = deque(reader, maxlen=1)
        if "".join(last).strip() and len(last) < columns:
            raise InputError(
                f"{self.path}, line {reader.line_num:,} is cut short: it has {len(last)} of the "
                f"{columns} cells. Complete it or remove it."
            )

    @property
    def names(self) -> list[str]:
        return list(self._frame.columns)

    def __len__(self) -> int:
        return len(self._frame)

    def place(self, row: int) -> str:
        return f"{self.path}, {self._unit} {self._frame.index[row]:,}"

    def labels(self, name: str) -> list[Any]:
        """Return a column's values as they are, with None for an empty cell."""
        column = self._frame[name].astype(object)
        values = column.where(column.notna(), None).tolist()
        return [value.strip() or None if isinstance(value, str) else value for value in values]

    def is_text(self, name: str) -> bool:
        """Return whether no cell of a column reads as numbers, even beside a unit."""
        if self._frame[name].dtype.kind in "biuf":
            return False
        values = self.labels(name)
        others = [value for value in values if str(value).lower() not in _TRUTHS]
        if len(others) < len(values) and all(str(value).lower() in _MISSING for value in others):
            return False
        for value in others:  # among words, N may be north
            try:
                if not np.isnan(self._read(value)).all():
                    return False
            except (TypeError, ValueError):
                if _WITH_A_UNIT.fullmatch(str(value)):
                    return False
        return True

    def dates(self, name: str) -> Array | None:
        """Return a column of ISO dates or times as [rows, 1] seconds, or None if it is another."""
        import pandas

        column = self._frame[name]
        if column.dtype.kind != "M" and not re.match(r"\d{4}-\d\d", str(column.dropna().iloc[0])):
            return None
        try:
            dates = pandas.to_datetime(column, format="ISO8601", utc=True)
        except ValueError:
            return None
        return (dates - dates.min()).dt.total_seconds().to_numpy(float)[:, None]

    def numbers(self, name: str) -> Array:
        """Return a column as [rows, n] floats, with NaN for an empty cell. A cell may be a list."""
        if (column := self._frame[name]).dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)[:, None]
        rows: list[list[float]] = []
        for row, value in enumerate(self.labels(name)):
            try:
                rows.append(self._read(value))
            except (TypeError, ValueError):
                fix = (
                    "Print all of an array's numbers"
                    if "..." in str(value)
                    else "Write plain numbers"
                )
                raise InputError(
                    f"{self.place(row)}: `{name}` is `{str(value)[:60]}`, which is no number or "
                    f"list of numbers. {fix}, such as 1234.5 or [0.5, 2]."
                ) from None
        width = next((len(own) for own in rows if own), 1)
        for row in (row for row, own in enumerate(rows) if len(own) not in (0, width)):
            raise InputError(
                f"{self.place(row)}: `{name}` has {len(rows[row])} numbers, and {width} further "
                "up. Give each row equally many."
            )
        return np.array([own or [np.nan] * width for own in rows])

    def _read(self, value: Any) -> list[float]:
        if isinstance(value, np.ndarray | list | tuple):
            if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                return value.ravel().tolist()
            return [number for inner in value for number in self._read(inner)]
        if not isinstance(value, str):
            return [] if value is None else [float(value)]
        if (text := value.lower().replace("−", "-")) in _MISSING:
            return []
        if text[-1] in "])":
            words = re.findall(r"[^\s,;()\[\]]+", _AROUND_NUMBERS.sub(" ", text))
            if text[0] == "(" and len(words) == 1 and "," not in text:  # an accountant's minus
                raise ValueError
            return [
                float(_TRUTHS.get(word.removeprefix("np.").rstrip("_"), word)) for word in words
            ]
        if self._separator != ";" and _THOUSANDS.fullmatch(text):  # 1,234 may be either
            raise ValueError
        return [float(_TRUTHS.get(text, text if "." in text else text.replace(",", ".")))]


def _expanded(pandas: Any, column: Any) -> Any:
    """Replace a column of dicts, or of their text, with a column for each key."""
    first = column.dropna().iloc[0]
    if not (isinstance(first, dict) or (isinstance(first, str) and first.startswith("{"))):
        return column

    def items(cell: Any) -> dict[str, Any]:
        if isinstance(cell, dict):
            return cell
        _, *pieces = _KEY.split(str(cell))
        return {
            k: v.strip(" ,{}'\"") or None for k, v in zip(pieces[::2], pieces[1::2], strict=True)
        }

    parts = pandas.DataFrame(list(map(items, column)), column.index).dropna(axis=1, how="all")
    return column if parts.empty else parts.add_prefix(f"{column.name}_")


def _cells(line: str, separator: str) -> tuple[str, list[str]]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return separator, [cell.strip() for cell in cells]
