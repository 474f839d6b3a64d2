"""The logs of a run, which may still be training."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from qtool.errors import InputError
from qtool.experiments import documents
from qtool.experiments.jobs import OUTCOME, Outcome, whole_lines
from qtool.runs.folder import RunFolder
from qtool.runs.signals import SIGNALS

Ending = Literal["solved", "finished", "failed", "unfinished"]


@dataclass(frozen=True, kw_only=True)
class RunLogs:
    tables: dict[str, Any]
    """The resolved recipe."""
    outcome: Outcome | None
    """Only a run of an experiment or a study has one."""
    ending: Ending
    episodes: pd.DataFrame
    """Like the next two, it has a column for each axis: step, episode and seconds."""
    progress: pd.DataFrame
    evaluations: pd.DataFrame
    values: pd.DataFrame
    map: pd.DataFrame

    @property
    def seed(self) -> int:
        return self.tables["seed"]

    @property
    def has_ended(self) -> bool:
        return self.ending in ("solved", "finished")


def read_logs(path: Path) -> RunLogs:
    folder = RunFolder(path)
    folder.check_is_a_run()
    outcome = documents.read(Outcome, path / OUTCOME)
    try:
        tables = tomllib.loads(folder.recipe.read_text(encoding="utf-8-sig"))
        tables = {name: tables[name] for name in ("seed", "env", "train", "eval")} | tables
        result = json.loads(folder.manifest.read_bytes()).get("result", {})
        progress = _table(folder.progress, "step", "episodes", "seconds")
        progress = progress.rename(columns={"episodes": "episode"})
        episodes = _table(folder.episodes, "step", "episode", "return")
        evaluations = _table(folder.evaluations, "step", "mean")
        values, cells = _table(folder.values, "step", "time", "value"), _table(folder.map, "value")
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{path} has a file that is not as qtool wrote it ({error!r}).") from error
    for log, axis in ((episodes, "seconds"), (evaluations, "seconds"), (evaluations, "episode")):
        log[axis] = np.interp(log["step"], [0, *progress["step"]], [0, *progress[axis]])
    is_over = result.get("stop_reason", "interrupted") not in SIGNALS
    if outcome and is_over and outcome.score is not None and outcome.steps != result["steps"]:
        outcome = None  # the run has been extended since it was scored
    ending: Ending = "unfinished"
    if outcome and outcome.error:
        ending = "failed"
    elif is_over:
        ending = "finished" if result.get("solved_at_step") is None else "solved"
    return RunLogs(
        tables=tables,
        outcome=outcome,
        ending=ending,
        episodes=episodes,
        progress=progress,
        evaluations=evaluations,
        values=values,
        map=cells,
    )


def _table(path: Path, *needed: str) -> pd.DataFrame:
    text = whole_lines(path)
    table = pd.read_csv(text) if text.getvalue() else pd.DataFrame(columns=needed)
    return table.drop(columns="purpose", errors="ignore").astype(dict.fromkeys(needed, float))
