"""Recipes × seeds, in one folder that can be taken up again."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from qtool.errors import InputError
from qtool.experiments import documents, planning
from qtool.experiments.jobs import Job, Outcome
from qtool.experiments.statistics import Comparison, Summary, compare, summarise
from qtool.recipe.recipe import Recipe

_LONGEST_FOLDER_NAME = 60


class Arm(BaseModel):
    name: str
    folder: str = Field(pattern=r"^[\w=-][\w.=-]*$")
    recipe: dict[str, Any]
    code: str
    """A fingerprint of the user's files."""


class Manifest(documents.Document):
    episodes: int
    """Of every score."""
    arms: list[Arm] = Field(default=[])


@dataclass(frozen=True)
class Results:
    recipes: list[Summary]
    comparisons: list[Comparison]


class Experiment:
    """The caller holds the folder's lock."""

    def __init__(self, folder: Path, recipes: Sequence[Recipe], seeds: int, episodes: int | None):
        path = folder / documents.EXPERIMENT
        usual = Manifest(episodes=episodes or planning.episodes_of_a_score(recipes))
        manifest = documents.read(Manifest, path) or usual
        if episodes not in (None, manifest.episodes):
            raise InputError(
                f"The scores in {folder} are of {manifest.episodes:,} episodes. Leave out "
                "--episodes, or choose another --out."
            )
        self.episodes = manifest.episodes
        self.jobs: dict[str, list[Job]] = {}
        """By the recipe's name."""
        self._folder = folder
        self._arms = [
            (r, _enrol(r, manifest, folder)) for r in (replace(r, tune={}) for r in recipes)
        ]
        for recipe, arm in self._arms:
            tables, place = recipe.to_tables(), folder / arm.folder
            self.jobs[recipe.name] = [
                Job(
                    name=recipe.name,
                    tables=tables | {"seed": seed},
                    folder=place / f"seed-{seed}",
                    episodes=manifest.episodes,
                )
                for seed in planning.seeds_of(recipe, seeds)
            ]
        self.outcomes: dict[Path, Outcome] = {
            job.folder: outcome
            for job in self.in_order()
            if (outcome := job.outcome()) and outcome.score is not None
        }
        """A run that failed is tried again."""
        manifest.write(path)

    def in_order(self) -> Iterator[Job]:
        """Seed by seed, so that an experiment that is cut short still compares its recipes."""
        for jobs in zip(*self.jobs.values(), strict=True):
            yield from jobs

    def outcomes_of(self, name: str) -> dict[int, Outcome]:
        return {
            j.seed: self.outcomes[j.folder] for j in self.jobs[name] if j.folder in self.outcomes
        }

    def warn_of_changed_code(self) -> None:
        for recipe, arm in self._arms:
            planning.warn_of_changed_code(recipe, arm.code, self._folder)

    def results(self) -> Results:
        return results_of(
            {n: (jobs[0].tables, self.outcomes_of(n), len(jobs)) for n, jobs in self.jobs.items()}
        )


def results_of(arms: dict[str, tuple[dict[str, Any], dict[int, Outcome], int]]) -> Results:
    """From each recipe's tables, its outcomes by seed, and how many runs it has in all.

    Only scores in the same environment are compared.
    """
    summaries, by_environment = [], dict[str, list[Summary]]()
    for name, (tables, outcomes, runs) in arms.items():
        has_goal, unfinished = planning.has_a_goal(tables), runs - len(outcomes)
        summaries.append(summarise(name, outcomes, has_goal=has_goal, unfinished=unfinished))
        env = tables["env"] | tables["eval"].get("env", {})
        by_environment.setdefault(str(env.get("id", env.get("kind"))), []).append(summaries[-1])
    return Results(summaries, compare(list(by_environment.values())))


def _enrol(recipe: Recipe, manifest: Manifest, folder: Path) -> Arm:
    name, tables = recipe.name, recipe.to_tables()
    for arm in manifest.arms:
        if arm.name == name:
            planning.check_is_unchanged(recipe, arm.recipe, folder)
            return arm
    plain = re.sub(r"[^\w.=-]+", "_", name)[:_LONGEST_FOLDER_NAME].strip("_.-") or "recipe"
    taken = {arm.folder.lower() for arm in manifest.arms} | {"figures"}
    names = (plain if number == 1 else f"{plain}-{number}" for number in count(1))
    free = next(n for n in names if n.lower() not in taken and not (folder / n).exists())
    manifest.arms.append(
        Arm(name=name, folder=free, recipe=tables, code=planning.fingerprint(tables))
    )
    return manifest.arms[-1]
