"""How much memory this process can have."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """Return this machine's memory in bytes, or less where a container limits it."""
    return min(psutil.virtual_memory().total, *_container_limits(root), 2**63)


def _container_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's cgroups and their parents, in versions 1 and 2."""
    groups = ["/"]
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
        groups += [line.split(":", 2)[2] for line in lines]
    for group in (Path(name.lstrip("/")) for name in groups):
        for level in (group, *group.parents):
            for file in (level / "memory.max", "memory" / level / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    yield int((root / "sys/fs/cgroup" / file).read_text(encoding="utf-8"))
