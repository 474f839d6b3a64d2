"""Running a study: its trials, and then the best one on fresh seeds."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w

from qtool.backend import choose_backend
from qtool.errors import InputError
from qtool.experiments import documents, planning
from qtool.experiments.crew import Crew
from qtool.experiments.jobs import Job, Outcome, best_by_halfway
from qtool.experiments.space import read_space
from qtool.experiments.study import Objective, Study, Trial
from qtool.recipe.reader import read_recipe
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import Source, from_overrides
from qtool.runs.atomic import replacing

UNSOLVED_FACTOR = 2
"""A run that is not solved counts as this many times its steps."""
SEEDS = 3


class Searchable:
    """A recipe and its [tune] table, with every end of every range found to be a valid setting."""

    def __init__(self, source: str, overrides: Sequence[Source]) -> None:
        self._source, self._overrides = source, overrides
        recipe = read_recipe(source, overrides)
        self.recipe = replace(recipe, backend=choose_backend(recipe.backend))
        self.space = read_space(recipe, source)
        for dimension in self.space:
            for value in dimension.extremes:
                self.with_settings({dimension.key: value})

    def with_settings(self, settings: dict[str, Any]) -> Recipe:
        """From the recipe as written, so that a share of the run follows a new length."""
        changes = from_overrides(settings, f"{self._source}: [tune]")
        with warnings.catch_warnings(action="ignore"):
            recipe = read_recipe(self._source, [*self._overrides, changes])
        return replace(recipe, backend=recipe.backend or self.recipe.backend, tune={})


class Search:
    """The caller holds the folder's lock."""

    def __init__(
        self,
        folder: Path,
        searchable: Searchable,
        *,
        objective: Objective | None,
        seeds: int | None,
        episodes: int | None,
    ) -> None:
        self._folder, self._searchable = folder, searchable
        recipe, tables = searchable.recipe, searchable.recipe.to_tables()
        self.study = documents.read(Study, folder / documents.STUDY) or Study(
            recipe=tables,
            code=planning.fingerprint(tables),
            objective=objective or "score",
            seeds=seeds or SEEDS,
            episodes=episodes or planning.episodes_of_a_score([recipe]),
        )
        planning.check_is_unchanged(recipe.name, self.study.recipe, tables, self.study.code, folder)
        for flag, given in {"objective": objective, "seeds": seeds, "episodes": episodes}.items():
            if given not in (None, stored := getattr(self.study, flag)):
                raise InputError(
                    f"The study in {folder} has --{flag} {stored}. "
                    "Keep that, or choose another --out."
                )
        self.save()

    def save(self) -> None:
        self.study.write(self._folder / documents.STUDY)

    def tasks(self, crew: Crew, trials: int, *, prunes: bool) -> Iterator[Callable[[], Trial]]:
        """Those that were broken off, and then new ones until the study has that many."""
        waiting = [trial for trial in self.study.trials if trial.state == "running"]
        while waiting or len(self.study.trials) < trials:
            if not waiting:
                waiting.append(self.study.add_trial(self._searchable.space, prunes=prunes))
                self.save()
            trial = waiting.pop(0).model_copy(deep=True)
            try:
                yield partial(self._try, trial, self._jobs(trial), crew)
            except InputError as error:  # settings that are each right may not fit together
                yield partial(trial.model_copy, update={"state": "failed", "error": str(error)})

    def record(self, trial: Trial) -> None:
        self.study.trials[trial.number] = trial
        self.save()

    def _jobs(self, trial: Trial, fresh_seeds: int = 0) -> list[Job]:
        recipe, tried = self._searchable.with_settings(trial.settings), self.study.seeds
        seeds = planning.seeds_of(recipe, tried + fresh_seeds)[tried if fresh_seeds else 0 :]
        name = f"{'confirmation' if fresh_seeds else 'trial'}-{trial.number}"
        return [
            Job(
                name=name,
                tables=recipe.to_tables() | {"seed": seed},
                folder=self._folder / name / f"seed-{seed}",
                episodes=self.study.episodes,
                keeps_state=bool(fresh_seeds),
            )
            for seed in seeds
        ]

    def _try(self, trial: Trial, jobs: list[Job], crew: Crew) -> Trial:
        """Its seeds in turn. It may be pruned halfway through each, and between two."""
        values = []
        for number, job in enumerate(jobs, 1):
            halfway, after = f"halfway through seed {number}", f"after seed {number}"
            outcome = job.outcome() or crew.do(replace(job, hopeless_below=trial.bars.get(halfway)))
            if outcome is None:
                return trial
            if outcome.score is None:
                trial.state, trial.error = "failed" if outcome.error else "pruned", outcome.error
                return trial
            if (best := best_by_halfway(job)) is not None:
                trial.marks[halfway] = best
            values.append(self.value_of(outcome))
            trial.value = fmean(values)
            trial.marks[after] = mark = self.study.merit(trial.value)
            if number < len(jobs) and mark < trial.bars.get(after, mark):
                trial.state = "pruned"
                return trial
        trial.state = "complete"
        return trial

    def value_of(self, outcome: Outcome) -> float:
        if self.study.objective == "score":
            return outcome.score or 0.0
        return outcome.solved_at_step or UNSOLVED_FACTOR * outcome.steps

    def confirmation(self, best: Trial, seeds: int) -> list[Job]:
        """On seeds that no trial had: the best of many trials is also the luckiest on theirs."""
        return self._jobs(best, fresh_seeds=seeds)

    def write_best(self, best: Trial, remarks: Sequence[str]) -> Path:
        tables = self._searchable.with_settings(best.settings).to_tables()
        settings = [f"  {tomli_w.dumps({key: value})}" for key, value in best.settings.items()]
        lines = [f"Trial {best.number}, the best of {len(self.study.trials)}:", *settings, *remarks]
        header = "".join(f"# {' '.join(line.split())}\n" for line in lines)
        with replacing(path := self._folder / "best.toml") as partial_file:
            partial_file.write_text(f"{header}\n{tomli_w.dumps(tables)}", encoding="utf-8")
        return path
