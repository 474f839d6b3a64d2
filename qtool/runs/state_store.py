"""A run's state on disk: JSON values and arrays, in chunks that are named by their content.

A chunk that is already there is not written again, so a save costs only what has changed. The
index is replaced last and names the chunks of one whole state, so a save can be cut off anywhere.
"""

import base64
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest as digest

from qtool.errors import InputError, RunError
from qtool.experience.records import Array, State
from qtool.runs import formats
from qtool.runs.atomic import WriteError, replacing, sync_folder, writing

CHUNK_BYTES = 2**20
_LARGEST_INLINE_BYTES = 2**16
_ARRAY = "$array"


@dataclass(frozen=True)
class _Unread:
    """A large array that is still on the disk."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: list[str]


class StateStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder / "index.json"
        self._needed: set[str] = set()
        """The files of the latest save."""

    def exists(self) -> bool:
        return self._index.exists()

    def save(self, state: State) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            self._old = {file.name for file in self.folder.iterdir()}
            previous, self._needed = self._needed, {self._index.name}
            try:
                root = self._write(memoryview(json.dumps(state, default=self._encode).encode()))
                sync_folder(self.folder)
                with replacing(self._index) as partial:
                    index = {"format": formats.STATE, "root": root}
                    partial.write_text(json.dumps(index), "utf-8")
            except WriteError:
                self._delete(self._needed - self._old)  # give a full disk its space back
                raise
            sync_folder(self.folder)
            unused = self._old - self._needed
            self._delete({name for name in unused if name in previous or self._is_ours(name)})

    def outline(self) -> State:
        """Read the state in the current format, without its large arrays, which `fill` reads."""
        try:
            index = json.loads(self._index.read_bytes())
            formats.refuse_if_newer(self.folder, index["format"], formats.STATE)
            state = json.loads(b"".join(map(self._read, index["root"])), object_hook=_decode)
            return formats.state_from_format_1(state) if index["format"] == 1 else state
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise self._damaged(self._index.name) from error

    def fill(self, outline: Any, live: Any) -> Any:
        """Read an outline's large arrays, straight into the live state's arrays where they fit."""
        if isinstance(outline, dict):
            own = live if isinstance(live, dict) else {}
            return {key: self.fill(value, own.get(key)) for key, value in outline.items()}
        if isinstance(outline, list):
            own = dict(enumerate(live)) if isinstance(live, list) else {}
            return [self.fill(value, own.get(index)) for index, value in enumerate(outline)]
        if not isinstance(outline, _Unread):
            return outline
        fits = isinstance(live, np.ndarray) and live.flags.c_contiguous and live.flags.writeable
        if not (fits and (live.dtype, live.shape) == (outline.dtype, outline.shape)):
            live = np.zeros(outline.shape, outline.dtype)
        for piece, name in zip(_pieces(_bytes_of(live)), outline.chunks, strict=True):
            if digest(piece) != name:  # unused parts of an array take no memory until written
                piece[:] = self._read(name)
        return live

    def _encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        _check_is_an_array(value, "A plugin")
        content = _bytes_of(np.ascontiguousarray(value))
        is_small = len(content) <= _LARGEST_INLINE_BYTES
        stored = base64.b64encode(content).decode() if is_small else self._write(content)
        return {_ARRAY: stored, "dtype": value.dtype.str, "shape": value.shape}

    def _write(self, content: memoryview) -> list[str]:
        names = []
        for piece in _pieces(content):
            names.append(name := digest(piece))
            if name not in self._old and name not in self._needed:
                with replacing(self.folder / name) as partial:
                    partial.write_bytes(piece)
            self._needed.add(name)
        return names

    def _read(self, name: str) -> bytes:
        try:
            if _is_a_chunk(name) and digest(content := (self.folder / name).read_bytes()) == name:
                return content
        except OSError:
            pass
        raise self._damaged(name)

    def _is_ours(self, name: str) -> bool:
        """Tell a chunk from a user's file that happens to be named like one."""
        with suppress(InputError):
            return name.startswith(".partial-") or bool(self._read(name))
        return False

    def _delete(self, names: set[str]) -> None:
        for name in names:
            if _is_a_chunk(name.removeprefix(".partial-")):
                with suppress(OSError):  # a later save tries again
                    (self.folder / name).unlink()

    def _damaged(self, name: str) -> InputError:
        return InputError(
            f"{self.folder / name} is missing or damaged. Copy the whole run folder again, "
            "or begin a new run from its last.keras with `qtool train --init-from`."
        )


def check_can_store(state: State, *, owner: str) -> None:
    json.dumps(state, default=lambda value: _check_is_an_array(value, owner))


def _check_is_an_array(value: Any, owner: str) -> None:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OV":
        raise RunError(
            f"{owner} gave {repr(value)[:80]} from `get_state`, which cannot be saved. "
            "Give only dicts, lists, text, numbers and NumPy arrays of numbers."
        )


def _is_a_chunk(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", name) is not None


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _pieces(content: memoryview) -> list[memoryview]:
    return [content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES)]


def _decode(table: dict[str, Any]) -> Any:
    if _ARRAY not in table:
        return table
    stored, dtype, shape = table[_ARRAY], np.dtype(table["dtype"]), tuple(table["shape"])
    if isinstance(stored, list):
        return _Unread(dtype, shape, stored)
    return np.frombuffer(base64.b64decode(stored), dtype).reshape(shape).copy()
