"""Writing a file so that it is at all times either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. The file there replaces `path` if the block ends without an error."""
    partial = path.with_name(f".partial-{path.name}")  # Keras insists on the suffix
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
