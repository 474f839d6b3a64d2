"""An experiment: recipes × seeds, in one folder from which it can be resumed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, count, product
from math import prod
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from qtool.advice.choosing import chosen_for, name_for, needs_a_recipe
from qtool.backend import choose_backend
from qtool.errors import InputError
from qtool.experiments import planning
from qtool.experiments.jobs import EXPERIMENT, Document, Job, Outcome, jobs_for
from qtool.experiments.places import check_is_unchanged, with_places_of
from qtool.experiments.statistics import Results, results_of
from qtool.recipe.code import risks_of
from qtool.recipe.reader import read_sources
from qtool.recipe.recipe import Recipe
from qtool.recipe.relocation import relocate
from qtool.recipe.sources import Source, from_overrides, locate, parse_assignment, read_files

MAX_VARIANTS = 1000
_LONGEST_FOLDER_NAME = 60


def read_variants(
    recipes: Sequence[str], overrides: Sequence[Source], vary: Sequence[str], folder: Path
) -> list[Recipe]:
    """Read each recipe with each combination of the --vary values, and name it after them."""
    choices = [_choices(text) for text in vary]
    if (count := len(recipes) * prod(map(len, choices))) > MAX_VARIANTS:
        raise InputError(f"That makes {count:,} recipes. The limit is {MAX_VARIANTS:,}: vary less.")
    if len({values[0].partition("=")[0] for values in choices}) < len(choices):
        raise InputError("--vary has a key twice. Give all its values in one: --vary KEY=A,B,C.")
    stems = [name_for(r) if needs_a_recipe(r) else locate(r).stem for r in recipes]
    keeps_the_env = not any(
        text.lstrip().startswith(("env", "eval.env", "callbacks")) for text in vary
    )
    choose = cache(lambda env: chosen_for(env, overrides, may_speed_up=keeps_the_env))
    variants: list[Recipe] = []
    for recipe, stem in zip(recipes, stems, strict=True):
        for assignments in product(*choices):
            varied = from_overrides(dict(map(parse_assignment, assignments)), "--vary")
            changes = [*overrides, varied]
            name = " ".join([stem if stems.count(stem) == 1 else recipe, *assignments])
            if needs_a_recipe(recipe):
                files = _chosen_before(recipe, name, folder, changes) or [choose(recipe)]
            else:
                files = read_files(locate(recipe))
            variant = read_sources(stem, files, changes)
            if any(name == other.name for other in variants):
                raise InputError(f"`{name}` is there twice. Name each recipe and each value once.")
            variants.append(replace(variant, name=name, backend=choose_backend(variant.backend)))
    return variants


def _chosen_before(env: str, name: str, folder: Path, overrides: Sequence[Source]) -> list[Source]:
    """Return the recipe that the experiment began with, as a new probe may choose another."""
    manifest, given = (
        Manifest.read(path := folder / EXPERIMENT),
        from_overrides({"env.id": env}, env),
    )
    if not manifest:
        return []
    for variant in (variant for variant in manifest.arms if variant.name == name):
        tables, _ = relocate(variant.recipe, folder, manifest.origin)
        files = [Source(str(path), Path(), tables), given]
        # The folder may be a stranger's, so it must add no code to what the user named.
        if set(risks_of([*files, *overrides])) <= set(risks_of([given, *overrides])):
            return files
    return []


def _choices(text: str) -> list[str]:
    """Split KEY=A,B into KEY=A and KEY=B. A comma in brackets or quotes does not split."""
    key, _, listed = (part.strip() for part in text.partition("="))
    values, depth = [""], 0
    for token in re.findall(r"""\"[^"]*"|'[^']*'|.""", listed):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if not (key and all(value.strip() for value in values)):
        raise InputError(f"--vary {text}: write KEY=A,B, as in --vary replay.n_step=1,3.")
    if key == "seed":
        raise InputError("--vary seed: every recipe gets several seeds already, by --seeds.")
    return [f"{key}={value.strip()}" for value in values]


class Variant(BaseModel):
    """One of the recipes that an experiment compares, as experiment.json stores it."""

    name: str
    folder: str = Field(pattern=r"^[\w=-][\w.=-]*$")
    recipe: dict[str, Any]
    code: str
    """A hash of the user's code."""


class Manifest(Document):
    episodes: int
    """The number of episodes that each score averages."""
    arms: list[Variant] = Field(default=[])
    origin: str | None = None
    """Where the folder was when the recipes' paths were stored. Older files do not say."""


class Experiment:
    """The jobs of an experiment and their outcomes. The caller must hold the folder's lock."""

    def __init__(self, folder: Path, recipes: Sequence[Recipe], seeds: int, episodes: int | None):
        path = folder / EXPERIMENT
        usual = Manifest(episodes=episodes or planning.default_episodes(recipes))
        manifest = Manifest.read(path) or usual
        if episodes not in (None, manifest.episodes):
            raise InputError(
                f"The scores in {folder} are of {manifest.episodes:,} episodes. Leave out "
                "--episodes, or choose another --out."
            )
        self.episodes = episodes = manifest.episodes
        self.jobs: dict[str, list[Job]] = {}
        """Each recipe's jobs, keyed by the recipe's name."""
        self._folder = folder
        recipes = [replace(recipe, tune={}) for recipe in recipes]
        self._variants = [(recipe, _register(recipe, manifest, folder)) for recipe in recipes]
        for recipe, variant in self._variants:
            name, place = recipe.name, folder / variant.folder
            tables, own = recipe.to_tables(), planning.seeds_of(recipe, seeds)
            self.jobs[name] = jobs_for(tables, own, place, name=name, episodes=episodes)
        self.outcomes: dict[Path, Outcome] = {
            job.folder: outcome
            for job in self.in_order()
            if (outcome := job.outcome()) and outcome.score is not None
        }
        """Outcomes by job folder. Earlier failures are left out, so that they are retried."""
        for variant in manifest.arms:
            if variant.name not in self.jobs:
                variant.recipe, _ = relocate(variant.recipe, folder, manifest.origin)
        manifest.origin = str(folder.resolve())
        manifest.write(path)

    def in_order(self) -> Iterator[Job]:
        """Yield the jobs seed by seed, so that a stopped experiment has runs of every recipe."""
        return chain.from_iterable(zip(*self.jobs.values(), strict=True))

    def outcomes_of(self, name: str) -> dict[int, Outcome]:
        return {
            j.seed: self.outcomes[j.folder] for j in self.jobs[name] if j.folder in self.outcomes
        }

    def warn_of_changed_code(self) -> None:
        for recipe, variant in self._variants:
            planning.warn_of_changed_code(recipe, variant.code, self._folder)

    def results(self) -> Results:
        return results_of(
            {n: (jobs[0].tables, self.outcomes_of(n), len(jobs)) for n, jobs in self.jobs.items()}
        )


def _register(recipe: Recipe, manifest: Manifest, folder: Path) -> Variant:
    """Return a recipe's entry in the manifest. A new recipe is added, with an unused folder."""
    name, tables = recipe.name, recipe.to_tables()
    for variant in manifest.arms:
        if variant.name == name:
            check_is_unchanged(recipe, variant.recipe, folder, manifest.origin)
            variant.recipe = with_places_of(tables, variant.recipe)
            return variant
    plain = re.sub(r"[^\w.=-]+", "_", name)[:_LONGEST_FOLDER_NAME].strip("_.-") or "recipe"
    taken = {variant.folder.lower() for variant in manifest.arms} | {"figures"}
    names = (plain if number == 1 else f"{plain}-{number}" for number in count(1))
    free = next(n for n in names if n.lower() not in taken and not (folder / n).exists())
    variant = Variant(name=name, folder=free, recipe=tables, code=planning.fingerprint(tables))
    manifest.arms.append(variant)
    return variant
