"""The value and the action all over a state space of two dimensions."""

import csv
from pathlib import Path

import numpy as np

from qtool.experience.leaf import Leaf
from qtool.experience.records import Array, Observations
from qtool.plugin.base import QFunction
from qtool.plugin.environment import Environment
from qtool.runs.atomic import replacing

_POINTS_PER_RANGE = 48
_MOST_CELLS_A_SIDE = 64


def write_map(path: Path, q: QFunction, environment: Environment, history: int) -> None:
    """Nothing, for states of another form. With a history, each state is seen that many times."""
    leaves = environment.spaces.leaves
    grid = environment.grid_shape
    if grid and max(grid) <= _MOST_CELLS_A_SIDE:
        y, x = np.indices(grid).reshape(2, -1)
        states = np.arange(len(x))[:, None] + leaves[0].bounds[0]
    elif axes := _axes(leaves):
        x, y = (axis.ravel() for axis in np.meshgrid(*axes))
        states = np.stack([x, y], axis=1)
    else:
        return
    frames = {}
    for leaf, part in zip(leaves, np.split(states, len(leaves), axis=1), strict=True):
        seen = part.reshape(-1, *leaf.shape).astype(leaf.dtype)
        frames[leaf.name] = seen[:, None].repeat(history, axis=1) if history > 1 else seen
    q_values = q(Observations(frames=frames))
    columns = x, y, q_values.max(axis=1), q_values.argmax(axis=1)
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*(("column", "row") if grid else ("x", "y")), "value", "action"])
        writer.writerows([f"{cell:.6g}" for cell in row] for row in zip(*columns, strict=True))


def _axes(leaves: tuple[Leaf, ...]) -> list[Array]:
    if sum(leaf.bounds[0].size for leaf in leaves) != 2:
        return []
    axes = []
    for leaf in leaves:
        for low, high in zip(*leaf.bounds, strict=True):
            if leaf.dtype != "float32" and high - low < _MOST_CELLS_A_SIDE:
                axes.append(np.arange(low, high + 1))
            elif not leaf.categorical and 0 < high - low < np.inf:
                axes.append(np.linspace(low, high, _POINTS_PER_RANGE))
    return axes if len(axes) == 2 else []
