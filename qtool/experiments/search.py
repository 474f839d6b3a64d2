"""A hyperparameter search: choose trials with Optuna, run and prune them, confirm the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import tomli_w
from pydantic import BaseModel, Field

from qtool.errors import InputError
from qtool.experiments import planning
from qtool.experiments.executor import Executor
from qtool.experiments.jobs import (
    STUDY,
    Document,
    Job,
    Outcome,
    best_by_halfway,
)
from qtool.experiments.space import Dimension, SearchSpace
from qtool.runs.atomic import replacing
from qtool.training import seeds

Objective = Literal["score", "steps"]

MAX_TRIALS = 2000
HOPELESS_QUANTILE = 0.25
FEWEST_TO_JUDGE_BY = 4
_RANDOM_TRIALS = 10
_WORTH_OF_SOLVING = 1e15
SEEDS = 3
MOST_FAILURES_IN_A_ROW = 3
_SET_AT_THE_START = {"number", "point", "settings", "bars"}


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


class Search:
    """The caller holds the folder's lock."""

    def __init__(
        self,
        folder: Path,
        space: SearchSpace,
        *,
        objective: Objective | None,
        seeds: int | None,
        episodes: int | None,
    ) -> None:
        self._folder, self._space, self._failures = folder, space, 0
        self.keeps_failing = False
        """No trial has been completed, and the cause seems to lie outside the settings."""
        recipe, tables = space.recipe, space.recipe.to_tables()
        self.study = Study.read(folder / STUDY) or Study(
            recipe=tables,
            code=planning.fingerprint(tables),
            objective=objective or "score",
            seeds=seeds or SEEDS,
            episodes=episodes or planning.episodes_of_a_score([recipe]),
        )
        planning.check_is_unchanged(recipe, self.study.recipe, folder)
        for flag, given in {"objective": objective, "seeds": seeds, "episodes": episodes}.items():
            if given not in (None, stored := getattr(self.study, flag)):
                raise InputError(
                    f"The study in {folder} has --{flag} {stored}. "
                    "Keep that, or choose another --out."
                )
        self.save()

    def save(self) -> None:
        self.study.write(self._folder / STUDY)

    def warn_of_changed_code(self) -> None:
        planning.warn_of_changed_code(self._space.recipe, self.study.code, self._folder)

    def tasks(
        self, executor: Executor, trials: int, *, prunes: bool
    ) -> Iterator[Callable[[], Trial]]:
        """Those that were broken off, and then new ones until the study has that many."""
        waiting = [t for t in self.study.trials if t.state == "running" or t.may_be_retried]
        while (waiting or len(self.study.trials) < trials) and not self.keeps_failing:
            if not waiting:
                waiting.append(self.study.add_trial(self._space.dimensions, prunes=prunes))
                self.save()
            begun = waiting.pop(0)
            yield self._task(Trial(**begun.model_dump(include=_SET_AT_THE_START)), executor)

    def _task(self, trial: Trial, executor: Executor) -> Callable[[], Trial]:
        for twin in self.study.ranked():
            if twin.settings == trial.settings:  # on the same seeds, it would end the same
                return partial(twin.model_copy, update={"number": trial.number})
        try:
            return partial(self._try, trial, self._jobs(trial), executor)
        except InputError as error:  # settings that are each right may not fit together
            return partial(trial.model_copy, update={"state": "failed", "error": str(error)})

    def record(self, trial: Trial) -> None:
        self._failures = self._failures + 1 if trial.may_be_retried else 0
        self.keeps_failing |= self._failures >= MOST_FAILURES_IN_A_ROW and not self.study.ranked()
        self.study.trials[trial.number] = trial
        self.save()

    def _jobs(self, trial: Trial, fresh_seeds: int = 0) -> list[Job]:
        recipe, tried = self._space.with_settings(trial.settings), self.study.seeds
        seeds = planning.seeds_of(recipe, tried + fresh_seeds)[tried if fresh_seeds else 0 :]
        name = f"{'confirmation' if fresh_seeds else 'trial'}-{trial.number}"
        return [
            Job(
                name=name,
                tables=recipe.to_tables() | {"seed": seed},
                folder=self._folder / name / f"seed-{seed}",
                episodes=self.study.episodes,
                keep_state=bool(fresh_seeds),
            )
            for seed in seeds
        ]

    def _try(self, trial: Trial, jobs: list[Job], executor: Executor) -> Trial:
        """Its seeds in turn. It may be pruned halfway through each, and between two."""
        runs = []
        for number, job in enumerate(jobs, 1):
            halfway, after = f"halfway through seed {number}", f"after seed {number}"
            if not (outcome := job.outcome()) or outcome.error:
                outcome = executor.do(replace(job, prune_below=trial.bars.get(halfway)))
            if outcome is None:
                return trial
            if outcome.score is None:
                trial.state, trial.error = "failed" if outcome.error else "pruned", outcome.error
                trial.may_be_retried = bool(outcome.error) and not outcome.has_diverged
                return trial
            if (best := best_by_halfway(job)) is not None:
                trial.marks[halfway] = best
            runs.append(outcome)
            self.study.judge(trial, runs)
            trial.marks[after] = trial.merit
            if number < len(jobs) and trial.merit < trial.bars.get(after, trial.merit):
                trial.state = "pruned"
                return trial
        trial.state = "complete"
        return trial

    def confirmation(self, best: Trial, seeds: int) -> list[Job]:
        """On seeds that no trial had: the best of many trials is also the luckiest on theirs."""
        return self._jobs(best, fresh_seeds=seeds)

    def write_best(self, best: Trial, remarks: Sequence[str]) -> Path:
        tables = self._space.with_settings(best.settings).to_tables()
        settings = [f"  {tomli_w.dumps({key: value})}" for key, value in best.settings.items()]
        lines = [f"Trial {best.number}, the best of {len(self.study.trials)}:", *settings, *remarks]
        header = "".join(f"# {' '.join(line.split())}\n" for line in lines)
        with replacing(path := self._folder / "best.toml") as partial_file:
            partial_file.write_text(f"{header}\n{tomli_w.dumps(tables)}", encoding="utf-8")
        return path
