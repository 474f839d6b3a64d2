"""A hyperparameter search: choose trials with Optuna, run and prune them, confirm the best."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np
import tomli_w
from pydantic import BaseModel, Field

from qtool import seeds
from qtool.errors import InputError, warn
from qtool.experiments import planning
from qtool.experiments.executor import Executor, Task
from qtool.experiments.jobs import (
    STUDY,
    Document,
    Job,
    Outcome,
    has_a_goal,
    has_a_stale_outcome,
    jobs_for,
)
from qtool.experiments.keeping import write_files
from qtool.experiments.places import check_is_unchanged, with_places_of
from qtool.experiments.space import Dimension, SearchSpace
from qtool.experiments.statistics import mean_info
from qtool.recipe.tables import info_objective
from qtool.runs.formatting import number

MAX_TRIALS = 2000
BEST = "best.toml"
_PRUNING_QUANTILE = 0.25
_TRIALS_BEFORE_PRUNING = 4
_RANDOM_TRIALS = 10
_MERIT_OF_SOLVING = 1e15
SEEDS = 3
_MAX_FAILURES_IN_A_ROW = 3
_SET_AT_THE_START = {"number", "point", "settings", "bars"}


def check_objective(objective: str | None, tables: dict[str, Any]) -> None:
    if objective == "steps" and not has_a_goal(tables):
        raise InputError("--objective steps needs a goal. Set train.solved_at or eval.stop_at.")
    if objective is not None and not (objective in ("score", "steps") or info_objective(objective)):
        raise InputError(f"--objective {objective}: use score, steps, info.NAME or min:info.NAME.")


class Trial(BaseModel):
    number: int
    point: dict[str, float]
    """The sampled parameters as Optuna sees them: an index for a value from a list."""
    settings: dict[str, Any]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    value: float | None = None
    """The objective's mean over the runs. For `steps`, only the solved runs count."""
    solved: float = 0.0
    """The share of the trial's runs that met the goal."""
    merit: float = 0.0
    """The number by which trials are ranked. Higher is better."""
    marks: dict[str, float] = {}
    """The intermediate results at each point where pruning is decided. Higher is better."""
    bars: dict[str, float] = {}
    """The pruning threshold for each mark, fixed at the start so that a resumed trial repeats."""
    error: str | None = None
    may_be_retried: bool = False
    """Whether the trial failed for a reason that seems unrelated to its settings."""

    def folder_in(self, study: Path, *, is_confirmation: bool = False) -> Path:
        return study / f"{'confirmation' if is_confirmation else 'trial'}-{self.number}"


class Study(Document):
    """The contents of study.json. Optuna's state is rebuilt from it, so any version can resume."""

    recipe: dict[str, Any]
    code: str
    objective: str = Field(pattern=r"^(score|steps|(min:)?info\.(?s:.+))$")
    seeds: int
    episodes: int
    trials: list[Trial] = Field(default=[])
    origin: str | None = None
    """Where the folder was when the recipe's paths were stored. Older files do not say."""

    def rate(self, trial: Trial, runs: list[Outcome]) -> None:
        """Set a trial's `solved`, `value` and `merit` from the outcomes of its runs."""
        score = fmean(run.score or 0.0 for run in runs)
        steps = [run.solved_at_step for run in runs if run.solved_at_step is not None]
        trial.solved = len(steps) / len(runs)
        if info := info_objective(self.objective):
            trial.value = mean_info(runs).get(info[0])
            trial.merit = info[1] * (trial.value or 0.0)
        elif self.objective == "score":
            trial.value = trial.merit = score
        else:  # More solved runs always win, and steps only break ties.
            trial.value = fmean(steps) if steps else None
            trial.merit = trial.solved * _MERIT_OF_SOLVING - fmean(steps) if steps else score

    def describe(self, trial: Trial) -> str:
        """Put a trial's value into words."""
        name = self.objective.removeprefix("min:")
        if trial.value is None:
            return "not solved" if name == "steps" else f"no {name}"
        if name == "steps":
            return f"{trial.solved:.0%} solved in {number(trial.value)} steps"
        return f"mean {name} {number(trial.value)}"

    def has_a_value(self) -> bool:
        return any(trial.value is not None for trial in self.trials)

    def ranked(self) -> list[Trial]:
        """Return the complete trials, best first."""
        complete = [trial for trial in self.trials if trial.state == "complete"]
        return sorted(complete, key=lambda trial: -trial.merit)

    def add_trial(self, space: list[Dimension], *, prunes: bool) -> Trial:
        point = self._ask(space)
        settings = {dimension.key: dimension.value_at(point[dimension.key]) for dimension in space}
        bars = self._thresholds() if prunes else {}
        trial = Trial(number=len(self.trials), point=point, settings=settings, bars=bars)
        self.trials.append(trial)
        return trial

    def _thresholds(self) -> dict[str, float]:
        marks: dict[str, list[float]] = {}
        for trial in self.ranked():
            for stage, mark in trial.marks.items():
                marks.setdefault(stage, []).append(mark)
        return {
            stage: float(np.quantile(values, _PRUNING_QUANTILE))
            for stage, values in marks.items()
            if len(values) >= _TRIALS_BEFORE_PRUNING
        }

    def _ask(self, space: list[Dimension]) -> dict[str, float]:
        """Tell Optuna all the trials so far, and ask it for the next parameters."""
        import optuna
        from optuna.trial import TrialState, create_trial

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        (seed,) = seeds.integers(self.recipe["seed"], "search", 1, len(self.trials))
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        distributions = {dimension.key: dimension.distribution() for dimension in space}
        # A diverged trial is reported as pruned, so that the sampler avoids its settings.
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
    """Runs a study's trials and saves their results. The caller must hold the folder's lock."""

    def __init__(
        self,
        folder: Path,
        space: SearchSpace,
        *,
        objective: str | None,
        seeds: int | None,
        episodes: int | None,
    ) -> None:
        self._folder, self._space, self._failures = folder, space, 0
        self.keeps_failing = False
        """True if no trial is complete and several failed for no fault of their settings."""
        recipe, tables = space.recipe, space.recipe.to_tables()
        self.study = Study.read(folder / STUDY) or Study(
            recipe=tables,
            code=planning.fingerprint(tables),
            objective=objective or "score",
            seeds=seeds or SEEDS,
            episodes=episodes or planning.default_episodes([recipe]),
        )
        check_is_unchanged(recipe, self.study.recipe, folder, self.study.origin)
        self.study.recipe = with_places_of(tables, self.study.recipe)
        self.study.origin = str(folder.resolve())
        is_unmet = info_objective(self.study.objective) and not self.study.has_a_value()
        if is_unmet and objective and objective != self.study.objective:  # as after a misspelling
            self.study.objective = objective
            for trial in self.study.trials:
                trial.may_be_retried = trial.state == "failed"
        for flag, given in {"objective": objective, "seeds": seeds, "episodes": episodes}.items():
            if given not in (None, stored := getattr(self.study, flag)):
                raise InputError(
                    f"The study in {folder} has --{flag} {stored}. "
                    "Keep that, or choose another --out."
                )
        self._reopen_stale_trials()
        self.save()

    def _reopen_stale_trials(self) -> None:
        """Have a trial and its twins rated anew if one of its runs has changed."""
        for trial in self.study.trials:
            runs = trial.folder_in(self._folder).glob("seed-*")
            if stale := next(filter(has_a_stale_outcome, runs), None):
                warn(f"{stale} has changed since it was scored, so its trial is rated anew.")
                for twin in self.study.trials:
                    twin.state = "running" if twin.settings == trial.settings else twin.state

    def save(self) -> None:
        self.study.write(self._folder / STUDY)

    def warn_of_changed_code(self) -> None:
        planning.warn_of_changed_code(self._space.recipe, self.study.code, self._folder)

    def tasks(self, executor: Executor, trials: int, *, prunes: bool) -> Iterator[Task]:
        """Yield a task for each unfinished trial, then for new ones up to `trials` in all."""
        waiting = [t for t in self.study.trials if t.state == "running" or t.may_be_retried]
        while (waiting or len(self.study.trials) < trials) and not self.keeps_failing:
            if not waiting:
                waiting.append(self.study.add_trial(self._space.dimensions, prunes=prunes))
                self.save()
            begun = waiting.pop(0)
            yield self._task(Trial(**begun.model_dump(include=_SET_AT_THE_START)), executor)

    def _task(self, trial: Trial, executor: Executor) -> Task:
        for twin in self.study.ranked():
            if twin.settings == trial.settings:  # the same seeds would give the same result
                return partial(twin.model_copy, update={"number": trial.number})
        try:
            return partial(self._run_trial, trial, self.jobs(trial), executor)
        except InputError as error:  # settings that are each valid may conflict
            return partial(trial.model_copy, update={"state": "failed", "error": str(error)})

    def record(self, trial: Trial) -> None:
        self._failures = self._failures + 1 if trial.may_be_retried else 0
        self.keeps_failing |= self._failures >= _MAX_FAILURES_IN_A_ROW and not self.study.ranked()
        self.study.trials[trial.number] = trial
        self.save()

    def jobs(self, trial: Trial, fresh_seeds: int = 0) -> list[Job]:
        """Return a trial's jobs or, with `fresh_seeds`, jobs on seeds that no trial has used."""
        recipe, study = self._space.with_settings(trial.settings), self.study
        own = planning.seeds_of(recipe, study.seeds + fresh_seeds)[-(fresh_seeds or study.seeds) :]
        keep = bool(fresh_seeds)
        folder = trial.folder_in(self._folder, is_confirmation=keep)
        shared = {"episodes": study.episodes, "objective": study.objective}
        return jobs_for(
            recipe.to_tables(), own, folder, name=folder.name, keep_state=keep, **shared
        )

    def _run_trial(self, trial: Trial, jobs: list[Job], executor: Executor) -> Trial:
        """Run a trial's seeds in turn. It may be pruned halfway through a run, or between two."""
        runs = []
        for count, job in enumerate(jobs, 1):
            halfway, after = f"halfway through seed {count}", f"after seed {count}"
            if not (outcome := job.outcome()) or outcome.error:
                outcome = executor.run(replace(job, prune_below=trial.bars.get(halfway)))
            if outcome is None:
                return trial
            if outcome.score is None:
                trial.state, trial.error = "failed" if outcome.error else "pruned", outcome.error
                trial.may_be_retried = outcome.may_be_retried
                return trial
            if missing := self._missing_objective(job, outcome):
                trial.state, trial.error = "failed", missing
                return trial
            if (best := job.best_by_halfway()) is not None:
                trial.marks[halfway] = best
            runs.append(outcome)
            self.study.rate(trial, runs)
            trial.marks[after] = trial.merit
            if count < len(jobs) and trial.merit < trial.bars.get(after, trial.merit):
                trial.state = "pruned"
                return trial
        trial.state = "complete"
        return trial

    def _missing_objective(self, job: Job, outcome: Outcome) -> str | None:
        """Explain why a run has no value for the objective. Raise if the name seems wrong."""
        if not (info := info_objective(self.study.objective)) or info[0] in outcome.info:
            return None
        known = outcome.info.keys() | job.logged_info_names()
        if info[0] in known or self.study.has_a_value():  # only some episodes give this number
            return f"No scoring episode of seed {job.seed} ended with `{info[0]}` in its info."
        raise InputError(
            f"--objective {self.study.objective}: no episode of the first run ended with a number "
            f"`{info[0]}` in its info. The numbers there are: {', '.join(sorted(known)) or 'none'}."
            " Name one of them, or make the environment give this one."
        )

    def write_best(self, best: Trial, remarks: Sequence[str]) -> Path:
        tables = self._space.with_settings(best.settings).to_tables()
        settings = [f"  {tomli_w.dumps({key: value})}" for key, value in best.settings.items()]
        lines = [f"Trial {best.number}, the best of {len(self.study.trials)}:", *settings, *remarks]
        header = "".join(f"# {' '.join(line.split())}\n" for line in lines)
        write_files(self._folder, {BEST: f"{header}\n{tomli_w.dumps(tables)}".encode()})
        return self._folder / BEST
