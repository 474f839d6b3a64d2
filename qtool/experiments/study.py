"""A search's trials: what Optuna is told, what is stored, and when one is hopeless."""

from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from qtool.experiments.documents import Document
from qtool.experiments.jobs import Outcome
from qtool.experiments.space import Dimension
from qtool.training import seeds

Objective = Literal["score", "steps"]

MAX_TRIALS = 2000
HOPELESS_QUANTILE = 0.25
FEWEST_TO_JUDGE_BY = 4
_RANDOM_TRIALS = 10
_WORTH_OF_SOLVING = 1e15


class Trial(BaseModel):
    number: int
    point: dict[str, float]
    """As Optuna has it."""
    settings: dict[str, Any]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    value: float | None = None
    """The mean score of its runs, or the mean steps to solve of those that were solved."""
    solved: float = 0.0
    """The share of its runs."""
    merit: float = 0.0
    """Higher is better."""
    marks: dict[str, float] = {}
    """How it stood at each stage of its seeds. Higher is better."""
    bars: dict[str, float] = {}
    """Under which mark it is hopeless. They are set when it begins, so that it resumes the same."""
    error: str | None = None
    may_be_retried: bool = False
    """It failed, but not for its settings as far as can be told."""


class Study(Document):
    """Optuna's own state is rebuilt from this, so a study outlives its versions."""

    recipe: dict[str, Any]
    code: str
    objective: Objective
    seeds: int
    episodes: int
    trials: list[Trial] = Field(default=[])

    def judge(self, trial: Trial, runs: list[Outcome]) -> None:
        """In steps, more solved runs always win: an unsolved one may be short for being bad."""
        score = fmean(run.score or 0.0 for run in runs)
        waits = [run.solved_at_step for run in runs if run.solved_at_step is not None]
        trial.solved = len(waits) / len(runs)
        if self.objective == "score":
            trial.value = trial.merit = score
        else:
            trial.value = fmean(waits) if waits else None
            trial.merit = trial.solved * _WORTH_OF_SOLVING - fmean(waits) if waits else score

    def ranked(self) -> list[Trial]:
        """The complete trials, the best first."""
        complete = [trial for trial in self.trials if trial.state == "complete"]
        return sorted(complete, key=lambda trial: -trial.merit)

    def add_trial(self, space: list[Dimension], *, prunes: bool) -> Trial:
        point = self._ask(space)
        settings = {dimension.key: dimension.value_at(point[dimension.key]) for dimension in space}
        bars = self._bars() if prunes else {}
        self.trials.append(
            Trial(number=len(self.trials), point=point, settings=settings, bars=bars)
        )
        return self.trials[-1]

    def _bars(self) -> dict[str, float]:
        marks: dict[str, list[float]] = {}
        for trial in self.ranked():
            for stage, mark in trial.marks.items():
                marks.setdefault(stage, []).append(mark)
        return {
            stage: float(np.quantile(values, HOPELESS_QUANTILE))
            for stage, values in marks.items()
            if len(values) >= FEWEST_TO_JUDGE_BY
        }

    def _ask(self, space: list[Dimension]) -> dict[str, float]:
        import optuna
        from optuna.trial import TrialState, create_trial

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (seed,) = seeds.integers(self.recipe["seed"], "search", 1, len(self.trials))
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        distributions = {dimension.key: dimension.distribution() for dimension in space}
        # A trial that diverged counts as pruned, for the sampler to keep away from it.
        states = {"running": TrialState.RUNNING, "complete": TrialState.COMPLETE}
        for trial in (trial for trial in self.trials if not trial.may_be_retried):
            told = create_trial(
                state=states.get(trial.state, TrialState.PRUNED),
                value=trial.merit if trial.state == "complete" else None,
                params=trial.point,
                distributions=distributions,
            )
            study.add_trial(told)
        return study.ask(distributions).params
