"""Choosing a recipe, where the user has given an environment or a dataset instead of one."""

import os
import re
import sys
import tomllib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from os.path import expanduser
from pathlib import Path
from typing import Any

from qtool import seeds
from qtool.acting.environments import make_environment
from qtool.advice.offline import offline_recipe
from qtool.advice.probe import Probe, looks_the_same, probe, seconds_per_step
from qtool.advice.starter import VECTOR_COUNT, starter_notes, starter_recipe
from qtool.backend import choose_backend, prepare_for_keras
from qtool.datasets.files import Dataset, data_folder
from qtool.datasets.no_environment import spaces_of
from qtool.errors import InputError, warn
from qtool.plugin import OtherKind
from qtool.plugin.references import GIVEN, anchor, names_a_file
from qtool.recipe.reader import read_for_evaluation, read_recipe, read_sources
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.sources import Source, from_overrides, value_at
from qtool.recipe.tables import ENV_ALIASES, EnvTable, downloaded_dataset

_LEAST_SPEEDUP, _FEWEST_TO_SPEED_UP = 1.5, 32  # with fewer, chance would decide the timing


def read_or_choose(
    given: str | Path, overrides: Sequence[Source], *, may_speed_up: bool = True
) -> Recipe:
    """Read a recipe, or choose one if this names an environment. Then apply the overrides.

    `may_speed_up` allows a faster kind of environment, which may lack the usual one's features.
    """
    if not needs_a_recipe(str(given)):
        return read_recipe(given, overrides)
    chosen = chosen_for(str(given), overrides, may_speed_up=may_speed_up)
    return read_sources(name_for(str(given)), [chosen], overrides)


def needs_a_recipe(given: str) -> bool:
    return _names_an_environment(given) or _names_data(given)


def _names_an_environment(given: str) -> bool:
    """Go by the look of it, so that a misspelt name gets the suggestions of its own kind."""
    is_a_path = os.path.exists(given) or os.path.exists(f"{given}.toml")  # noqa: PTH110
    if given.endswith(".py"):
        return True
    if is_a_path or given.lower().endswith(".toml"):
        return False
    return bool(re.search(r"..:|[-_]v\d+$|^(\w+/)?\w*[A-Z][\w-]*$", given))


def _names_data(given: str) -> bool:
    return bool(data_folder(_path_of(given))) or given.lower().endswith((".csv", ".parquet"))


def _path_of(dataset: str) -> Path:
    path = Path(expanduser(dataset))
    return path if os.path.lexists(path) else downloaded_dataset(dataset) or path


def name_for(env: str) -> str:
    """Return the last part of an environment's id, as a file can be named."""
    return re.sub(r"[^\w.-]", "_", re.split("[:/]", env.rstrip("/"))[-1])


def chosen_for(env: str, overrides: Sequence[Source], *, may_speed_up: bool = True) -> Source:
    text = recipe_text(env, overrides, may_speed_up=may_speed_up)
    return Source(f"the recipe for {env}", Path(), tomllib.loads(text))


def recipe_text(
    env: str, overrides: Sequence[Source], folder: Path | None = None, *, may_speed_up: bool = True
) -> str:
    """Probe the environment, and write a recipe for it, whose file will be in `folder`."""
    prepare_for_keras(choose_backend(_last(overrides, "backend")))
    if _names_data(env):
        return _offline_recipe_text(env, overrides, folder)
    kind = _last(overrides, "env.kind")
    may_speed_up &= not (kind or _last(overrides, "callbacks") or _last(overrides, "eval.env"))
    try:
        return _recipe_text(env, kind, overrides, folder, may_speed_up)
    except InputError as error:
        if kind or not (kind := _other_kind(env, error, overrides)):
            raise
    return _recipe_text(env, kind, overrides, folder)


def _offline_recipe_text(path: str, overrides: Sequence[Source], folder: Path | None) -> str:
    dataset = Dataset(_path_of(path))
    env: dict[str, Any] = {"history": dataset.history} if dataset.history > 1 else {}
    env |= {k: v for source in overrides for k, v in source.tables.get("env", {}).items()}
    if folder and "id" in env:
        env["id"] = _relative_to(folder, anchor(str(env["id"]), Path()))
    place = dataset.path.resolve()
    with suppress(ValueError):  # on Windows, it may be on another drive
        place = Path(os.path.relpath(place, folder.resolve())) if folder else place
    spaces = spaces_of(
        dataset, read_for_evaluation(from_overrides({"env": {"id": ""}}, path), overrides)[0]
    )
    return offline_recipe(
        env, place.as_posix(), dataset.step_count, spaces, _last(overrides, "agent.kind")
    )


def _last(sources: Sequence[Source], key: str) -> Any:
    values = (value_at(source.tables, key) for source in reversed(sources))
    return next((value for value in values if value is not None), None)


def _other_kind(env: str, error: BaseException, overrides: Sequence[Source]) -> str | None:
    """Return the kind that the environment is of, if the default kind has said so."""
    if isinstance(error, OtherKind):
        return error.kind
    if error.__cause__ is None:  # it was not opened, perhaps for a key that only that kind has
        table = {"env.id": env, "env.kwargs": _last(overrides, "env.kwargs") or {}}
        try:
            make_environment(read_for_evaluation(from_overrides(table, env), [])[0]).close()
        except Exception as later:
            error = later
    return error.__cause__.kind if isinstance(error.__cause__, OtherKind) else None


def _recipe_text(
    env: str,
    kind: Any,
    overrides: Sequence[Source],
    folder: Path | None,
    may_speed_up: bool = False,
) -> str:
    named = {"kind": kind, "id": env} if kind else {"id": env}
    choice, _ = read_for_evaluation(from_overrides({"env": named}, env), overrides)
    resolved = choice.to_table()
    given = (key for source in overrides for key in source.tables.get("env", ()))
    table = {key: resolved[key] for key in (*named, *(ENV_ALIASES.get(k, k) for k in given))}
    table["id"] = _relative_to(folder, table["id"]) if folder else table["id"]
    memory = _last(overrides, "network.memory")
    with (
        seeds.globals_set_aside(0),
        probe(choice.with_core(workers=0), takes_advice=True) as (found, _),
    ):
        text = starter_recipe(table, found, memory)
    count = table.get("count", VECTOR_COUNT)
    if may_speed_up and _is_faster(env, choice.with_core(count=count), found, overrides):
        why = f'steps faster than "{choice.kind.name}", which is for ordinary wrappers'
        table = {"kind": found.faster_kind} | table
        text = starter_recipe(table, found, memory, why)
    if _last(overrides, "train.offline") is True:
        path = _path_of(str(_last(overrides, "train.demonstrations")))
        steps = Dataset(path).step_count if data_folder(path) else 0
        return offline_recipe(table, "", steps, found.spaces, _last(overrides, "agent.kind"))
    for note in starter_notes(choice, found, table, memory):
        warn(note)
    return text


def _is_faster(
    env: str, usual: Choice[EnvTable], found: Probe, overrides: Sequence[Source]
) -> bool:
    """Whether the environment's `faster_kind` seems to be the same task, and is faster."""
    if not found.faster_kind or found.instances.fault or usual.core.count < _FEWEST_TO_SPEED_UP:
        return False
    with suppress(Exception), warnings.catch_warnings(action="ignore"), seeds.globals_set_aside(0):
        named = from_overrides({"env": {"kind": found.faster_kind, "id": env}}, env)
        if looks_the_same(other := read_for_evaluation(named, overrides)[0], found):
            slow = seconds_per_step(usual.with_core(count=_FEWEST_TO_SPEED_UP, workers=0))
            fast = seconds_per_step(other.with_core(count=usual.core.count, workers=0))
            return slow >= _LEAST_SPEEDUP * fast
    return False


def _relative_to(folder: Path, env: str) -> str:
    """Make an environment file's path relative to the recipe, so that both can move together."""
    if not names_a_file(env):
        return env
    file, _, name = env.rpartition(":")
    with suppress(ValueError):  # on Windows, the file may be on another drive
        file = os.path.relpath(file, folder.resolve())
    return f"{Path(file).as_posix()}:{name}"


def reference_to(env: Any) -> str:
    """Return a "module:name" for an environment, its class, or a function that makes one."""
    module, name = getattr(env, "__module__", ""), getattr(env, "__name__", "")
    if callable(env) and getattr(sys.modules.get(module), name, None) is env:
        return f"{module}:{name}"
    factory = env
    if not isinstance(env, type) and hasattr(env, "step"):
        name = type(getattr(env, "unwrapped", env)).__name__
        try:
            original = deepcopy(env)
        except Exception as error:
            raise InputError(
                f"qtool needs copies of the environment, and cannot make one: {error!r}. "
                "Pass a function that makes it, as in qtool.train(lambda: MyEnv(size=8))."
            ) from error
        factory = lambda: deepcopy(original)  # noqa: E731
    elif not callable(env):
        raise InputError(
            "Give qtool.train a recipe (a path, a name or a dict) or an environment (an id, a "
            f"class, a function or an instance), and not {repr(env)[:200]}."
        )
    return GIVEN.add(name if name.isidentifier() else "env", factory)
