"""Running a study: its trials, and then the best one on fresh seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import tomli_w

from qtool.errors import InputError
from qtool.experiments import documents, planning
from qtool.experiments.crew import Crew
from qtool.experiments.jobs import Job, best_by_halfway
from qtool.experiments.searchable import Searchable
from qtool.experiments.study import Objective, Study, Trial
from qtool.runs.atomic import replacing

SEEDS = 3
MOST_FAILURES_IN_A_ROW = 3
_SET_AT_THE_START = {"number", "point", "settings", "bars"}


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
        self._folder, self._searchable, self._failures = folder, searchable, 0
        self.keeps_failing = False
        """No trial has been completed, and the cause seems to lie outside the settings."""
        recipe, tables = searchable.recipe, searchable.recipe.to_tables()
        self.study = documents.read(Study, folder / documents.STUDY) or Study(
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
        self.study.write(self._folder / documents.STUDY)

    def warn_of_changed_code(self) -> None:
        planning.warn_of_changed_code(self._searchable.recipe, self.study.code, self._folder)

    def tasks(self, crew: Crew, trials: int, *, prunes: bool) -> Iterator[Callable[[], Trial]]:
        """Those that were broken off, and then new ones until the study has that many."""
        waiting = [t for t in self.study.trials if t.state == "running" or t.may_be_retried]
        while (waiting or len(self.study.trials) < trials) and not self.keeps_failing:
            if not waiting:
                waiting.append(self.study.add_trial(self._searchable.space, prunes=prunes))
                self.save()
            begun = waiting.pop(0)
            yield self._task(Trial(**begun.model_dump(include=_SET_AT_THE_START)), crew)

    def _task(self, trial: Trial, crew: Crew) -> Callable[[], Trial]:
        for twin in self.study.ranked():
            if twin.settings == trial.settings:  # on the same seeds, it would end the same
                return partial(twin.model_copy, update={"number": trial.number})
        try:
            return partial(self._try, trial, self._jobs(trial), crew)
        except InputError as error:  # settings that are each right may not fit together
            return partial(trial.model_copy, update={"state": "failed", "error": str(error)})

    def record(self, trial: Trial) -> None:
        self._failures = self._failures + 1 if trial.may_be_retried else 0
        self.keeps_failing |= self._failures >= MOST_FAILURES_IN_A_ROW and not self.study.ranked()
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
        runs = []
        for number, job in enumerate(jobs, 1):
            halfway, after = f"halfway through seed {number}", f"after seed {number}"
            if not (outcome := job.outcome()) or outcome.error:
                outcome = crew.do(replace(job, hopeless_below=trial.bars.get(halfway)))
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
        tables = self._searchable.with_settings(best.settings).to_tables()
        settings = [f"  {tomli_w.dumps({key: value})}" for key, value in best.settings.items()]
        lines = [f"Trial {best.number}, the best of {len(self.study.trials)}:", *settings, *remarks]
        header = "".join(f"# {' '.join(line.split())}\n" for line in lines)
        with replacing(path := self._folder / "best.toml") as partial_file:
            partial_file.write_text(f"{header}\n{tomli_w.dumps(tables)}", encoding="utf-8")
        return path
