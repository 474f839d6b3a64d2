"""Finding the runs in some folders, and sorting them into recipes."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qtool.errors import InputError, QtoolWarning
from qtool.experiments import documents
from qtool.experiments.experiment import Manifest
from qtool.experiments.jobs import OUTCOME, Outcome
from qtool.experiments.planning import MAX_RUNS
from qtool.recipe.differences import differences
from qtool.reports.logs import RunLogs, read_logs

MAX_DEPTH = 4
_NOT_OF_THE_RECIPE = ("seed", "tune")


@dataclass
class Group:
    """The runs of one recipe."""

    name: str
    tables: dict[str, Any]
    runs: list[RunLogs] = field(default_factory=list)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """By seed. A run that failed before its first step has one, and no logs."""
    is_of_a_study: bool = False

    @property
    def seeds(self) -> set[int]:
        return {run.seed for run in self.runs} | self.outcomes.keys()


def find_groups(folders: Sequence[Path]) -> list[Group]:
    groups: list[Group] = []
    seen: set[Path] = set()
    for folder in folders:
        if not folder.is_dir():
            raise InputError(
                f"{folder} is no folder. Name the --out of `qtool train` or `experiment`."
            )
        if not _search(folder.resolve(), groups, seen, depth=0):
            raise InputError(
                f"There is no run in {folder}, or up to {MAX_DEPTH} folders deep in it. Name the "
                "--out of `qtool train` or `qtool experiment`, once a run there has begun."
            )
    groups = [group for group in groups if group.runs or group.outcomes]
    for index, group in enumerate(groups):
        if earlier := sum(other.name.partition(" #")[0] == group.name for other in groups[:index]):
            group.name += f" #{earlier + 1}"
    return groups


def _search(folder: Path, groups: list[Group], seen: set[Path], depth: int) -> bool:
    """Whether it has any run."""
    if (folder / "run.json").is_file():
        is_seed = folder.name.startswith("seed-")
        return _add(folder, None, (folder.parent if is_seed else folder).name, groups, seen)
    found = []
    if manifest := documents.read(Manifest, folder / documents.EXPERIMENT):
        for arm in manifest.arms:
            groups.append(group := Group(arm.name, _of_the_recipe(arm.recipe)))
            runs = _subfolders(folder / arm.folder)
            found += [_add(run, group, arm.name, groups, seen) for run in runs]
    elif (folder / documents.STUDY).is_file():  # a trial and its confirmation must not be pooled
        for trial in _subfolders(folder):
            groups.append(group := Group(trial.name, {}, is_of_a_study=True))
            found += [_add(run, group, trial.name, groups, seen) for run in _subfolders(trial)]
            if group.runs:
                group.tables = _of_the_recipe(group.runs[0].tables)
            else:
                groups.pop()
    elif depth < MAX_DEPTH:
        found = [_search(inner, groups, seen, depth + 1) for inner in _subfolders(folder)]
    return any(found)


def _subfolders(folder: Path) -> Iterator[Path]:
    inner = (p for p in folder.glob("*") if p.name[0] != "." and p.is_dir() and not p.is_symlink())
    return iter(sorted(inner, key=lambda path: (len(path.name), path.name)))  # seed-2, then seed-10


def _add(path: Path, group: Group | None, name: str, groups: list[Group], seen: set[Path]) -> bool:
    if path in seen:
        return True
    seen.add(path)
    if len(seen) > MAX_RUNS:
        raise InputError(
            f"There are over {MAX_RUNS:,} runs, which is the limit. Name fewer folders."
        )
    try:
        if not (path / "run.json").is_file():
            outcome, seed = documents.read(Outcome, path / OUTCOME), path.name.removeprefix("seed-")
            if group and outcome and seed.isdigit():
                group.outcomes[int(seed)] = outcome
            return False
        run = read_logs(path)
    except InputError as error:
        warnings.warn(f"{error} It is left out.", QtoolWarning, stacklevel=1)
        return False
    group = group or _group_for(run, name, groups)
    group.runs.append(run)
    if run.outcome and (run.outcome.error or run.outcome.score is not None):
        group.outcomes[run.seed] = run.outcome
    return True


def _group_for(run: RunLogs, name: str, groups: list[Group]) -> Group:
    """A second run of one seed is no further evidence, so it stands apart."""
    tables = _of_the_recipe(run.tables)
    for group in groups:
        if not (
            group.is_of_a_study or run.seed in group.seeds or differences(group.tables, tables)
        ):
            return group
    groups.append(Group(name, tables))
    return groups[-1]


def _of_the_recipe(tables: dict[str, Any]) -> dict[str, Any]:
    return {name: table for name, table in tables.items() if name not in _NOT_OF_THE_RECIPE}
