"""Write into folders that the user shares, without losing a file that qtool cannot make again."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from xxhash import xxh3_128_hexdigest as digest

from qtool.errors import warn
from qtool.runs.atomic import replacing, writing

_RECORD = ".written"
"""Holds the hashes of the files that `write_files` has written in its folder, one on each line."""


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Move some of a folder's files into a new subfolder, earlier-N, and return that."""
    names = (folder / f"earlier-{number}" for number in count(1))
    place = next(name for name in names if not name.exists())
    with writing(place):
        for path in paths:
            (new := place / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(new)
    return place


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files, given by relative path. One that the user has made or edited is set aside."""
    hashes = {folder / name: digest(content) for name, content in files.items()}
    with writing(folder):
        known = set(hashes.values())
        with suppress(FileNotFoundError):
            known.update((folder / _RECORD).read_text("ascii", errors="ignore").split())
        foreign = [path for path in hashes if path.exists() and hash_of(path) not in known]
    if foreign:
        more = f" and {len(foreign) - 1:,} more" if foreign[1:] else ""
        place = set_aside(folder, foreign)
        warn(f"Moved {foreign[0]}{more} to {place}: qtool overwrites only what it knows it wrote.")
    with replacing(folder / _RECORD) as partial:  # first, in case the rest is interrupted
        partial.write_text("".join(f"{line}\n" for line in sorted(known)), "ascii")
    for name, content in files.items():
        with writing(parent := (folder / name).parent):
            parent.mkdir(exist_ok=True)
        with replacing(folder / name) as partial:
            partial.write_bytes(content)


def hash_of(path: Path) -> str | None:
    """Hash a file's content. Return None if there is no such file."""
    return digest(path.read_bytes()) if path.is_file() else None
