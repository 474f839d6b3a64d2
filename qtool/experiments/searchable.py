"""The recipe that a study varies."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qtool.backend import choose_backend
from qtool.errors import InputError
from qtool.experiments.space import read_space
from qtool.recipe.reader import read_sources
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import Source, from_overrides, locate, read_files


class Searchable:
    """Its files are read once, and every end of every range is found to be a valid setting."""

    def __init__(self, source: str, overrides: Sequence[Source]) -> None:
        path = locate(source)
        self._source, self._files, self._overrides = source, read_files(path), overrides
        recipe = read_sources(path.stem, self._files, overrides)
        self.recipe = replace(recipe, backend=choose_backend(recipe.backend))
        self.space = read_space(recipe, source, self._takes)
        for dimension in self.space:
            for value in dimension.extremes:
                self.with_settings({dimension.key: value})

    def with_settings(self, settings: dict[str, Any]) -> Recipe:
        """From the recipe as written, so that a share of the run follows a new length."""
        changes = from_overrides(settings, f"{self._source}: [tune]")
        with warnings.catch_warnings(action="ignore"):
            recipe = read_sources(self.recipe.name, self._files, [*self._overrides, changes])
        return replace(recipe, backend=recipe.backend or self.recipe.backend, tune={})

    def _takes(self, key: str, value: float) -> bool:
        try:
            self.with_settings({key: value})
        except InputError:
            return False
        return True
