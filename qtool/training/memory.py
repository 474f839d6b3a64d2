"""Whether a replay will fit, found out before it is made."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from qtool.errors import InputError
from qtool.plugin.base import Setup
from qtool.recipe.recipe import Recipe

PROGRAM_BYTES = 10**9
"""What Python, Keras and a small network take."""


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def replay_bytes(recipe: Recipe, setup: Setup) -> int:
    """The arrays of two small replays of the same kind, extrapolated."""
    unit = 2 * setup.count
    small, twice = (
        _array_bytes(recipe.replay.create(replace(setup, capacity=capacity)).get_state())
        for capacity in (unit, 2 * unit)
    )
    return small + (twice - small) * (setup.capacity - unit) // unit


def memory_limit(root: Path = Path("/")) -> int:
    """This machine's memory, or less where a container limits it."""
    return min(psutil.virtual_memory().total, *_container_limits(root), 2**63)


def check_that_the_replay_fits(recipe: Recipe, setup: Setup) -> None:
    needed, limit = replay_bytes(recipe, setup), memory_limit()
    room = max(limit - PROGRAM_BYTES, limit // 4)
    if needed > room:
        fitting = int(float(f"{0.8 * setup.capacity * room / needed:.1e}"))
        raise InputError(
            f"{recipe.replay.origin}: replay.capacity = {setup.capacity:,} needs "
            f"{gigabytes(needed)} of memory, and there is {gigabytes(limit)} in all. "
            f"Lower it to {fitting:_} or less, or make the observations smaller."
        )


def _array_bytes(state: Any) -> int:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list):
        return sum(map(_array_bytes, state))
    return state.nbytes if isinstance(state, np.ndarray) else 0


def _container_limits(root: Path) -> Iterator[int]:
    """Of this process's control groups and all above them, in both of Linux's versions."""
    groups = ["/"]
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
        groups += [line.split(":", 2)[2] for line in lines]
    for group in (Path(name.lstrip("/")) for name in groups):
        for level in (group, *group.parents):
            for file in (level / "memory.max", "memory" / level / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # no such group, or "max"
                    yield int((root / "sys/fs/cgroup" / file).read_text(encoding="utf-8"))
