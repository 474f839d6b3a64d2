"""Finished episodes and their `info`, in columns, so that no Python runs for each one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any, Self

import numpy as np

from qtool.experience.records import Array, Episode

Columns = dict[str, list[Any]]
"""By name, a value for each episode, or None where it has none."""

_LARGEST_INFO_NUMBER = 1e300  # so that their sums stay finite
_FINAL = "final_info"
_NUMBERS = (int, float, Fraction)


class VectorInfos(Sequence[dict[str, Any]]):
    """The `infos` of a step, from one `info` in the form of Gymnasium's vector environments.

    That has an array for each key, and under "_KEY" may say which environments have it. An
    environment's own dict is built only if something asks for it.
    """

    def __init__(self, info: Mapping[str, Any], copies: Array, count: int) -> None:
        """`copies` are the environments that took the step, of `count` in all."""
        self._info, self._copies, self._count = info, copies, count

    def __len__(self) -> int:
        return len(self._copies)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return VectorInfos(self._info, self._copies[row], self._count)
        own = self._of_one(self._info, int(self._copies[row]))
        return own[_FINAL] if isinstance(own.get(_FINAL), dict) else own

    def _of_one(self, info: Mapping[str, Any], copy: int) -> dict[str, Any]:
        own = {}
        for key, values, has_it in _entries(info):
            if has_it is None or has_it[copy]:
                if isinstance(values, Mapping):
                    own[key] = self._of_one(values, copy)
                elif self._is_batched(values):  # perhaps as another library's array
                    own[key] = (values if isinstance(values, list) else np.asarray(values))[copy]
                else:
                    own[key] = values
        return own

    def _is_batched(self, values: Any) -> bool:
        shape = (len(values),) if isinstance(values, list) else getattr(values, "shape", ())
        return tuple(shape[:1]) == (self._count,)

    def _of_endings(self, rows: Array) -> Sequence[dict[str, Any]]:
        final = self._info.get(_FINAL, self._info)
        if not isinstance(final, Mapping):  # a dict for each environment
            return [self[row] for row in rows.tolist()]
        return VectorInfos(final, self._copies[rows], self._count)

    def _numbers(self) -> Columns:
        columns = {}
        for key, values, has_it in _entries(self._info):
            if isinstance(values, list) and self._is_batched(values):
                values = np.fromiter(values, object, self._count)
            if self._is_batched(values) and len(values.shape) == 1:
                values = np.asarray(values)[self._copies]
            elif np.isscalar(values):
                values = np.full(len(self), values)
            else:
                continue
            if values.dtype == object:  # as Gymnasium's loops store NumPy's booleans
                values = np.array([info_numbers({"": own}).get("") for own in values], object)
                is_known = np.not_equal(values, np.array(None))
            elif values.dtype.kind in "biuf":
                values, is_known = values + 0, np.abs(values, dtype=float) < _LARGEST_INFO_NUMBER
            else:
                continue
            is_known &= True if has_it is None else np.asarray(has_it)[self._copies]
            if is_known.any():
                columns[str(key)] = np.where(is_known, values, np.array(None)).tolist()
        return columns


def _entries(info: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for key, values in info.items():
        if not (isinstance(key, str) and key.startswith("_") and key[1:] in info):
            yield key, values, info.get(f"_{key}")


def infos_of_endings(infos: Sequence[dict[str, Any]], rows: Array) -> Sequence[dict[str, Any]]:
    """Select the `infos` of some steps that end their episodes."""
    if isinstance(infos, VectorInfos):
        return infos._of_endings(rows)
    return list(map(infos.__getitem__, rows.tolist()))


def info_numbers(info: Mapping[Any, Any]) -> dict[str, float]:
    """Return the finite numbers of an `info`, with booleans as 0 and 1."""
    numbers: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, np.generic | np.ndarray) and not value.ndim:
            value = value.item()
        if isinstance(value, _NUMBERS) and -_LARGEST_INFO_NUMBER < value < _LARGEST_INFO_NUMBER:
            numbers[str(key)] = int(value) if isinstance(value, int) else float(value)
    return numbers


@dataclass(slots=True)
class Episodes(Sequence[Episode]):
    """Some finished episodes. An `Episode` is built only if something asks for it."""

    copies: list[int]
    returns: list[float]
    lengths: list[int]
    successes: list[bool]
    infos: Sequence[dict[str, Any]]
    numbers: Columns
    """The finite numbers of the `infos`."""
    verdicts: list[bool | None] | None
    """What `is_success` is in each of the `infos`. None if none has it."""

    @classmethod
    def judged(
        cls,
        copies: list[int],
        returns: list[float],
        lengths: list[int],
        infos: Sequence[dict[str, Any]],
        success_return: float | None,
    ) -> Self:
        """Decide which are successes: by `is_success` in their `info`, or else by their returns."""
        numbers: Columns = {}
        verdicts: Any = None
        if isinstance(infos, VectorInfos):
            numbers = infos._numbers()
            verdicts = numbers.get("is_success")
        elif any(infos):
            each = list(map(info_numbers, infos))
            numbers = {key: [own.get(key) for own in each] for key in dict.fromkeys(chain(*each))}
            if any("is_success" in info for info in infos):
                verdicts = [bool(i["is_success"]) if "is_success" in i else None for i in infos]
        reaches = (0.0).__lt__ if success_return is None else float(success_return).__le__
        successes = list(map(reaches, returns))
        if verdicts:
            said = np.array(verdicts, float)  # None becomes NaN
            successes = np.where(np.isnan(said), successes, said != 0).tolist()
        return cls(copies, returns, lengths, successes, infos, numbers, verdicts)

    def __len__(self) -> int:
        return len(self.copies)

    def __getitem__(self, index: Any) -> Any:
        return Episode(
            copy=self.copies[index],
            total_reward=self.returns[index],
            length=self.lengths[index],
            success=self.successes[index],
            info=dict(self.infos[index]),
        )


NO_EPISODES = Episodes([], [], [], [], [], {}, None)


class SuccessCriterion:
    """Tells whether "success" means something, from the episodes seen so far.

    It does with `env.success_return`, with `info["is_success"]`, or if each is won, lost or drawn.
    One must have been won, as returns of 0 and −1 alone may be costs.
    """

    def __init__(self, success_return: float | None) -> None:
        self._has_threshold = success_return is not None
        self.is_in_info = self.has_other_returns = self.has_a_win = False

    def judge(self, episodes: Episodes) -> list[bool]:
        """Note the episodes, and return which of them count as successes.

        An environment may mention `is_success` only when it is true.
        """
        self.is_in_info |= episodes.verdicts is not None
        self.has_other_returns = self.has_other_returns or not {-1, 0, 1} >= {*episodes.returns}
        self.has_a_win = self.has_a_win or 1 in episodes.returns
        if self._has_threshold or not self.is_in_info:
            return episodes.successes
        return list(map(bool, episodes.verdicts or [False] * len(episodes)))

    @property
    def is_defined(self) -> bool:
        is_a_game = self.has_a_win and not self.has_other_returns
        return self._has_threshold or self.is_in_info or is_a_game
