"""Find the runs in some folders, read their logs, and group them by recipe."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import pandas as pd

from qtool.errors import InputError, warn
from qtool.experiments.experiment import Manifest
from qtool.experiments.jobs import EXPERIMENT, OUTCOME, STUDY, Outcome, final_result, whole_lines
from qtool.experiments.planning import MAX_RUNS
from qtool.experiments.search import Study
from qtool.recipe.recipe import differences
from qtool.recipe.relocation import relocate
from qtool.runs.folder import RunFolder
from qtool.runs.result import stored_advice

Ending = Literal["solved", "finished", "failed", "unfinished"]
MAX_DEPTH = 4


@dataclass(frozen=True)
class RunLogs:
    """The logs of one run, which may still be training."""

    tables: dict[str, Any]
    """The resolved recipe."""
    outcome: Outcome | None
    """None unless the run belongs to an experiment or a study, and its outcome is current."""
    has_a_stale_outcome: bool
    random_return: float | None
    ending: Ending
    episodes: pd.DataFrame
    """This log and the next two each have the columns step, episode and seconds."""
    progress: pd.DataFrame
    evaluations: pd.DataFrame
    values: pd.DataFrame
    """These values, the map's and `mean_q` are divided by `env.reward_scale`."""
    map: pd.DataFrame
    advice: dict[str, str]
    """The text of each diagnosis, by its name."""

    @property
    def seed(self) -> int:
        return self.tables["seed"]

    def last_return(self, window: int) -> float:
        return self.episodes["return"].tail(window).mean()


def read_logs(path: Path) -> RunLogs:
    folder = RunFolder(path)
    folder.check_is_a_run()
    outcome = Outcome.read(path / OUTCOME)
    try:
        tables = tomllib.loads(folder.recipe.read_text(encoding="utf-8-sig"))
        tables = {name: tables[name] for name in ("seed", "env", "train", "eval")} | tables
        manifest = json.loads(folder.manifest.read_bytes())
        tables, _ = relocate(tables, path, manifest.get("origin"))
        progress = _table(folder.progress, "step", "episodes", "seconds")
        # "episode" becomes the axis, so a plugin's metric of that name must make way.
        progress = progress.rename(columns={"episode": "plugin_episode", "episodes": "episode"})
        episodes = _table(folder.episodes, "step", "episode", "return")
        evaluations = _table(folder.evaluations, "step", "mean")
        values, cells = _table(folder.values, "step", "time", "value"), _table(folder.map, "value")
        for log, column in ((values, "value"), (cells, "value"), (progress, "mean_q")):
            if column in log:
                log[column] = log[column].astype(float) / tables["env"].get("reward_scale", 1)
        advice = stored_advice(final_result(path), path)
        logged = progress.get("random_return", pd.Series()).dropna().astype(float)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} has a damaged file ({error!r}).") from error
    for log, axis in ((episodes, "seconds"), (evaluations, "seconds"), (evaluations, "episode")):
        log[axis] = np.interp(log["step"], [0, *progress["step"]], [0, *progress[axis]])
    result, is_stale = final_result(path), outcome is not None and outcome.is_stale(path)
    outcome = None if is_stale else outcome
    ending: Ending = "unfinished"
    if outcome and outcome.error:
        ending = "failed"
    elif result:
        ending = "finished" if result.get("solved_at_step") is None else "solved"
    baseline = logged.iloc[-1] if len(logged) else (result or {}).get("random_return")
    logs = episodes, progress, evaluations, values, cells
    return RunLogs(tables, outcome, is_stale, baseline, ending, *logs, advice)


def _table(path: Path, *needed: str) -> pd.DataFrame:
    text = whole_lines(path)
    table = pd.read_csv(text) if text.getvalue() else pd.DataFrame(columns=needed)
    return table.astype(dict.fromkeys(needed, float))


@dataclass
class Group:
    """The runs of one recipe."""

    name: str
    tables: dict[str, Any]
    runs: list[RunLogs] = field(default_factory=list)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """Keyed by seed. A run that failed before its first step has an outcome but no logs."""
    is_of_a_study: bool = False
    merit: float = -np.inf
    """A complete trial's merit, in a study whose objective is not the score."""
    colour: str = ""

    @property
    def seeds(self) -> set[int]:
        return {run.seed for run in self.runs} | self.outcomes.keys()

    @property
    def stale_seeds(self) -> set[int]:
        """The seeds of the runs that have changed since they were scored."""
        return {run.seed for run in self.runs if run.has_a_stale_outcome}

    @property
    def random_return(self) -> float | None:
        """The mean return of random play, over the runs that measured it."""
        known = [run.random_return for run in self.runs if run.random_return is not None]
        return fmean(known) if known else None


def find_groups(folders: Sequence[Path]) -> list[Group]:
    groups: list[Group] = []
    seen: set[Path] = set()
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Name the --out of a run or an experiment.")
        if not _search(folder.resolve(), groups, seen, depth=0):
            raise InputError(
                f"There is no run in {folder}, or up to {MAX_DEPTH} folders deep in it. Name the "
                "--out of `qtool train` or `qtool experiment`, once a run there has started."
            )
    groups = [group for group in groups if group.runs or group.outcomes]
    for index, group in enumerate(groups):
        if earlier := sum(other.name.partition(" #")[0] == group.name for other in groups[:index]):
            group.name += f" #{earlier + 1}"
    return groups


def _search(folder: Path, groups: list[Group], seen: set[Path], depth: int) -> bool:
    """Add the runs in a folder to `groups`, and return whether it has any."""
    if (folder / "run.json").is_file():
        return _add(folder, None, groups, seen)
    found = []
    if manifest := Manifest.read(folder / EXPERIMENT):
        for variant in manifest.arms:
            tables, _ = relocate(variant.recipe, folder, manifest.origin)
            groups.append(group := Group(variant.name, _without_seed(tables)))
            found += [_add(r, group, groups, seen) for r in _subfolders(folder / variant.folder)]
    elif (folder / STUDY).is_file():  # a trial and its confirmation must not be pooled
        study = Study.read(folder / STUDY)
        ranked = study.ranked() if study and study.objective != "score" else []
        merits = {
            trial.folder_in(folder, is_confirmation=kind): trial.merit
            for trial in ranked
            for kind in (False, True)
        }
        for trial in _subfolders(folder):
            merit = merits.get(trial, -np.inf)
            groups.append(group := Group(trial.name, {}, is_of_a_study=True, merit=merit))
            found += [_add(run, group, groups, seen) for run in _subfolders(trial)]
            if group.runs:
                group.tables = _without_seed(group.runs[0].tables)
            else:
                groups.pop()
    elif depth < MAX_DEPTH:
        found = [_search(inner, groups, seen, depth + 1) for inner in _subfolders(folder)]
    return any(found)


def _subfolders(folder: Path) -> list[Path]:
    inner = (p for p in folder.glob("*") if p.name[0] != "." and p.is_dir() and not p.is_symlink())
    return sorted(inner, key=lambda path: (len(path.name), path.name))  # seed-2, then seed-10


def _add(path: Path, group: Group | None, groups: list[Group], seen: set[Path]) -> bool:
    if path in seen:
        return True
    seen.add(path)
    if len(seen) > MAX_RUNS:
        raise InputError(f"There are over {MAX_RUNS:,} runs, the limit. Name fewer folders.")
    try:
        if not (path / "run.json").is_file():
            outcome, seed = Outcome.read(path / OUTCOME), path.name.removeprefix("seed-")
            if group and outcome and seed.isdigit():
                group.outcomes[int(seed)] = outcome
            return False
        run = read_logs(path)
    except InputError as error:
        warn(f"{error} It is left out.")
        return False
    group = group or _group_for(run, path, groups)
    group.runs.append(run)
    if run.outcome and (run.outcome.error or run.outcome.score is not None):
        group.outcomes[run.seed] = run.outcome
    return True


def _group_for(run: RunLogs, path: Path, groups: list[Group]) -> Group:
    """Find or add the group of a run's recipe. A repeated seed starts a new group."""
    tables = _without_seed(run.tables)
    for group in groups:
        is_open = not (group.is_of_a_study or run.seed in group.seeds)
        if is_open and not differences(group.tables, tables):
            return group
    groups.append(Group((path.parent if path.name.startswith("seed-") else path).name, tables))
    return groups[-1]


def _without_seed(tables: dict[str, Any]) -> dict[str, Any]:
    return {name: table for name, table in tables.items() if name not in ("seed", "tune")}
