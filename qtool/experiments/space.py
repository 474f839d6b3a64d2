"""The search space of `qtool tune`, read from a recipe's [tune] table."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator

from qtool.backend import choose_backend
from qtool.errors import InputError
from qtool.plugin.options import Options
from qtool.recipe.messages import chief_problem, explain
from qtool.recipe.reader import read_sources
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import Source, from_overrides, locate, read_files, value_at

_EXAMPLE = '"optimizer.learning_rate" = { low = 1e-4, high = 1e-2, log = true }'


class Range(Options):
    low: float
    high: float
    log: bool = False
    step: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"needs `low` below `high`, not {self.low:g} and {self.high:g}")
        if self.log and self.low <= 0:
            raise ValueError("needs a `low` above 0 for log = true")
        if self.log and self.step:
            raise ValueError("cannot have both `log` and `step`. Keep one")
        return self


@dataclass(frozen=True)
class Dimension:
    """A searched key, with a range or a list of values. Optuna picks from a list by index."""

    key: str
    values: Range | list[Any]
    is_whole: bool = False

    def distribution(self) -> Any:
        from optuna import distributions

        span = self.values
        if isinstance(span, list):
            return distributions.CategoricalDistribution(range(len(span)))
        if self.is_whole:
            whole = int(span.low), int(span.high)
            return distributions.IntDistribution(*whole, log=span.log, step=int(span.step or 1))
        return distributions.FloatDistribution(span.low, span.high, log=span.log, step=span.step)

    def value_at(self, point: float) -> Any:
        if isinstance(self.values, list):
            return self.values[int(point)]
        return int(point) if self.is_whole else float(f"{point:.12g}")

    @property
    def extremes(self) -> list[Any]:
        span = self.values
        return span if isinstance(span, list) else [*map(self.value_at, (span.low, span.high))]


def _is_a_range(table: dict[str, Any]) -> bool:
    """Tell a range from a table of options, one of which may be named `step` or `low` too."""
    return any(k in Range.model_fields and not isinstance(v, list | dict) for k, v in table.items())


def _flatten(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the searched keys, dotted. Of a quoted and a nested spelling, the later one wins."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and value and not _is_a_range(value):
            found |= dict(_flatten(value, f"{prefix}{key}."))
        else:
            found[prefix + key] = value
    return ((key, value) for key, value in found.items() if prefix or value is not False)


class SearchSpace:
    """A recipe and its searched keys. Each listed value and each end of a range is validated."""

    def __init__(self, source: str, overrides: Sequence[Source]) -> None:
        path = locate(source)
        self._source, self._files, self._overrides = source, read_files(path), overrides
        recipe = read_sources(path.stem, self._files, overrides)
        self.recipe = replace(recipe, backend=choose_backend(recipe.backend))
        try:
            self.dimensions = [self._dimension(*item) for item in _flatten(recipe.tune, "")]
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        if not self.dimensions:
            raise InputError(
                f"{source} has nothing to search. Give it a [tune] table, with lines such as "
                f'{_EXAMPLE} or "train.batch_size" = [32, 64].'
            )
        for dimension in self.dimensions:
            for value in dimension.extremes:
                self.with_settings({dimension.key: value})

    def with_settings(self, settings: dict[str, Any]) -> Recipe:
        """Resolve the recipe anew with a trial's settings, so that "50%" follows a new length."""
        changes = from_overrides(settings, f"{self._source}: [tune]")
        with warnings.catch_warnings(action="ignore"):
            recipe = read_sources(self.recipe.name, self._files, [*self._overrides, changes])
        return replace(recipe, backend=recipe.backend or self.recipe.backend, tune={})

    def _dimension(self, key: str, written: Any) -> Dimension:
        if key.partition(".")[0] in ("seed", "tune", "extends"):
            raise InputError(f"tune.{key} cannot be searched. Every trial gets the same --seeds.")
        if isinstance(written, list) and written:
            return Dimension(key, written)
        if not isinstance(written, dict):
            raise InputError(f"tune.{key} must be a list of values, or a range as in {_EXAMPLE}.")
        try:
            span = Range.model_validate(written)
        except ValidationError as error:
            raise InputError(explain(("tune", key), Range, chief_problem(error))) from None
        if not all(number.is_integer() for number in (span.low, span.high, span.step or 1.0)):
            return Dimension(key, span)
        # Whole ends can still mean a continuous range, as { low = 0, high = 1 } does for gamma.
        has_int_ends = type(written["low"]) is type(written["high"]) is int
        looks_whole = has_int_ends and type(value_at(self.recipe.to_tables(), key)) is not float
        return Dimension(key, span, looks_whole or not self._accepts(key, span.low + 0.5))

    def _accepts(self, key: str, value: float) -> bool:
        try:
            self.with_settings({key: value})
        except InputError:
            return False
        return True
