"""The checks and choices made before any job starts."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qtool.errors import InputError, warn
from qtool.experiments import upload
from qtool.experiments.executor import Executor, LocalExecutor
from qtool.experiments.shares import usable_cores, usable_gpus
from qtool.extras import require_packages
from qtool.memory import memory_limit
from qtool.recipe.recipe import Recipe
from qtool.recipe.tables import MAX_SEED
from qtool.runs.scoring import EPISODES, EPISODES_IN_REAL_TIME
from qtool.training.launch import make_callbacks
from qtool.training.preflight import PROGRAM_BYTES, preflight

MAX_RUNS = 10_000
_JOBS_PER_GPU = 4


def make_executor(
    recipes: Sequence[Recipe], runs: int, jobs: int | None, address: str | None, send: list[Path]
) -> Executor:
    """Check the recipes, and make an executor: on the cluster at `address`, or else local."""
    for recipe in (recipe for recipe in recipes if not recipe.has_an_environment):
        raise InputError(
            f"`{recipe.name}` has no environment, so its runs cannot be scored or compared. "
            "Set env.id, or use `qtool train`."
        )
    if address is not None:  # this machine may be unable to build the environment
        for recipe in recipes:
            upload.pack(recipe.to_tables(), send)
        require_packages("--scheduler", {"distributed": "dask[distributed]"})
        from qtool.experiments.cluster import ClusterExecutor

        return ClusterExecutor(address, jobs, send)
    fitting = min(len(usable_cores()), *map(_runs_at_once, recipes))
    return LocalExecutor(min(jobs or max(fitting, 1), runs))


def _runs_at_once(recipe: Recipe) -> int:
    """Return how many runs fit in memory and on the GPUs, or 1 if all might play one game."""
    make_callbacks(recipe)
    with preflight(recipe, may_step=False) as checked:
        if checked.environment.is_real_time or checked.recipe.env.core.single_instance:
            return 1
        fitting = memory_limit() // (PROGRAM_BYTES + checked.replay_bytes)
        has_images = any(leaf.picture_axis is not None for leaf in checked.setup.spaces.leaves)
    wants_a_gpu = recipe.train.device == "gpu" or (recipe.train.device == "auto" and has_images)
    gpus = len(usable_gpus()) if wants_a_gpu else 0
    return min(fitting, _JOBS_PER_GPU * gpus) if gpus else fitting


def seeds_of(recipe: Recipe, count: int) -> range:
    if count < 1:
        raise InputError(f"--seeds {count} leaves nothing to run. Use at least 1, ideally 10.")
    if recipe.seed + count - 1 > MAX_SEED:
        raise InputError(f"The last seed would exceed {MAX_SEED}, the highest. Lower `seed`.")
    return range(recipe.seed, recipe.seed + count)


def default_episodes(recipes: Sequence[Recipe]) -> int:
    is_real_time = any(recipe.env.kind.plugin.is_real_time for recipe in recipes)
    return EPISODES_IN_REAL_TIME if is_real_time else EPISODES


def fingerprint(tables: dict[str, Any]) -> str:
    """Hash the user's code that a recipe runs."""
    contents = sorted(path.read_bytes() for path in upload.code_of(tables))
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def warn_of_changed_code(recipe: Recipe, stored_code: str, folder: Path) -> None:
    """Warn if the code has changed. Call it before and after the runs: each imports it anew."""
    if stored_code != fingerprint(recipe.to_tables()):
        warn(
            f"The code of `{recipe.name}` has changed since {folder} was started, so its runs may "
            "differ in more than the seed. If the change affects learning, choose another --out."
        )
