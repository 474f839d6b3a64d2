"""`qtool convert`: cutting a table's rows into episodes, and storing them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from gymnasium import spaces as gym_spaces

from qtool.datasets.columns import columns_by_role, plain, role_of
from qtool.datasets.episodes import EpisodeChecker, Fault
from qtool.datasets.files import (
    Dataset,
    DatasetWriter,
    StoredEpisode,
    check_can_add_to,
    data_folder,
)
from qtool.datasets.tables import Table
from qtool.errors import InputError, warn
from qtool.experience.actions import MAX_ACTIONS
from qtool.experience.gymnasium_spaces import parts_of
from qtool.experience.spaces import MASK_KEY
from qtool.plugin import Array, Spaces

MAX_EPISODES = 100_000
_FEW_CATEGORIES = 50


@dataclass(frozen=True)
class Target:
    """The environment that a table is of."""

    observation_space: Any
    action_space: Any
    spaces: Spaces
    max_episode_steps: int | None = None


@dataclass
class Conversion:
    columns: dict[str, list[str]]
    """By role, the columns that were used. "unused" has the others."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """For each column of text, what its numbers from 0 stand for."""
    spaces: str = ""
    returns: list[float] = field(default_factory=list)
    steps: int = 0
    earlier_episodes: int = 0


def convert(
    path: Path, out: Path, named: Mapping[str, list[str]], target: Target | None
) -> Conversion:
    """Add a table's steps to a dataset. Nothing is written unless the whole table is sound."""
    check_can_add_to(out)

    def is_a_header(names: Sequence[str]) -> bool:
        return any(n in named.get("action", ()) or role_of(n) == "action" for n in names)

    table = Table(path, is_a_header)
    result = Conversion(columns_by_role(table, named))
    if data_folder(out) and (earlier := Dataset(out)).columns:
        target = _read_as_before(earlier, result, target)
    log = _Log(table, result, target)
    checker, episodes = EpisodeChecker(log.target.spaces), []
    for index, (rows, episode) in enumerate(log.episodes()):
        if index >= MAX_EPISODES:
            raise InputError(
                f"{path} has over {MAX_EPISODES:,} episodes. If its rows are shuffled, sort them "
                "by time, or name the columns with --column episode=NAME and --column step=NAME."
            )
        try:
            checker.check(episode, f"{path}, episode {index:,}")
        except Fault as fault:
            place = table.place(rows[min(fault.step, len(rows) - 1)])
            raise InputError(f"{place} (episode {index:,}, step {fault.step:,}): {fault}") from None
        episodes.append(episode)
    if not episodes:
        raise InputError(
            f"{path} has no step whose next observation is known. Put each episode's steps in "
            "consecutive rows, or add columns such as `next_observation`."
        )
    spaces = log.target.observation_space, log.target.action_space
    columns = {role: result.columns[role] for role in ("observation", "action")}
    writer = DatasetWriter(out, spaces, columns=columns, labels=result.labels)
    for episode in episodes:
        writer.add(episode)
        result.returns.append(float(episode.rewards.sum()))
        result.steps += len(episode.rewards)
    writer.flush()
    result.spaces, result.earlier_episodes = log.target.spaces.describe(), writer.earlier_episodes
    return result


def _read_as_before(earlier: Dataset, result: Conversion, target: Target | None) -> Target:
    """Give a further part of a log the order of columns, categories and spaces of the first."""
    columns = result.columns
    for role, names in earlier.columns.items():
        if sorted(names) != sorted(now := columns[role]):
            raise InputError(
                f"The {role} of {earlier.path} is {', '.join(names)[:200]}, and this table's is "
                f"{', '.join(now)[:200]}. Name the columns alike, or name a new folder with -o."
            )
        if len(later := columns.get(f"next_{role}", [])) == len(now):
            columns[f"next_{role}"] = [later[now.index(name)] for name in names]
        columns[role] = names
    result.labels = earlier.labels
    spaces = earlier.observation_space, earlier.action_space
    return target or Target(*spaces, Spaces.from_gymnasium(*spaces))


class _Log:
    """A table's numbers by role, each as [rows, n]."""

    def __init__(self, table: Table, result: Conversion, target: Target | None) -> None:
        self._table, self._columns, self._labels = table, result.columns, result.labels
        self._takes_labels = target is None
        self._now, self._next = self._observations()
        self._actions = np.hstack([self._read(name)[0] for name in self._columns["action"]])
        self._masks = self._optional("mask")
        dates = table.dates(self._columns["step"][0]) if "step" in self._columns else None
        self._times = self._optional("step") if dates is None else dates
        self._is_dated = dates is not None
        if (rewards := self._optional("reward")) is None:
            warn(
                f"{table.path} has no rewards, so they are all 0, and it can only be imitated. "
                "If it has such a column, name it with --column reward=NAME."
            )
        self._rewards = np.zeros(len(table)) if rewards is None else rewards.sum(axis=1)
        self.target = target or self._fitting_target()
        self._terminal, self._truncated, self._done = map(
            self._flags, ("terminated", "truncated", "done")
        )

        self._breaks: list[int] = []
        """The rows at which an episode begins, although the table does not say so."""

    def _read(self, name: str, *following: str) -> list[Array]:
        """Read a column, and that of its next values if there is one. Text is numbered."""
        table, names = self._table, (name, *following)
        if self._takes_labels and table.is_text(name):
            self._labels[name] = self._categories(names)
        if name not in self._labels:
            return [table.numbers(own) for own in names]
        numbers = {None: np.nan} | {label: n for n, label in enumerate(self._labels[name])}
        cells = [[value and str(value) for value in table.labels(own)] for own in names]
        for row, cell in (
            pair for own in cells for pair in enumerate(own) if pair[1] not in numbers
        ):
            raise InputError(
                f"{table.place(row)}: `{name}` is `{str(cell)[:60]}`, which the first part "
                "never had. Join the parts into one table, and convert that into a new folder."
            )
        return [np.array([[numbers[cell]] for cell in own], float) for own in cells]

    def _categories(self, names: Sequence[str]) -> list[str]:
        table, name = self._table, names[0]
        labels = sorted({str(v) for own in names for v in table.labels(own) if v})
        if len(labels) > max(len(table) / 2, _FEW_CATEGORIES):
            raise InputError(
                f"{table.path}: `{name}` is text that differs in most rows, such as "
                f"`{labels[0][:60]}`, so it cannot be a category. Put its numbers in columns of "
                "their own, or choose other columns with --column."
            )
        by_spelling: dict[str, str] = {}
        for label in labels:
            key = normalize("NFKC", label).casefold().rstrip(".")
            if (other := by_spelling.setdefault(key, label)) != label:
                warn(
                    f"`{name}` has both `{other[:40]}` and `{label[:40]}`, which count as two "
                    "categories. If they are one, spell them alike, and convert into a new folder."
                )
                break
        return labels

    def _observations(self) -> tuple[dict[str, Array], dict[str, Array] | None]:
        names, later = self._columns["observation"], self._columns.get("next_observation", [])
        if not later:
            return {name: self._read(name)[0] for name in names}, None
        pairs = {a: self._read(a, b) for a, b in zip(names, later, strict=False)}
        now, following = ({name: own[i] for name, own in pairs.items()} for i in (0, 1))
        if len(names) != len(later) or any(now[a].shape != following[a].shape for a in now):
            raise InputError(
                f"{self._table.path}: the next observation ({', '.join(later)[:200]}) does not "
                f"match the observation ({', '.join(names)[:200]}). Name both with --column."
            )
        return now, following

    def _optional(self, role: str) -> Array | None:
        names = self._columns.get(role)
        return np.hstack(list(map(self._table.numbers, names))) if names else None

    def _flags(self, role: str) -> Array:
        if (values := self._optional(role)) is None:
            return np.zeros(len(self._table), bool)
        for row in np.flatnonzero(~(np.isin(values, (0, 1)) | np.isnan(values)).all(axis=1))[:1]:
            raise InputError(
                f"{self._table.place(row)}: `{self._columns[role][0]}` is {values[row, 0]:g}. "
                "Write true or false, or 1 or 0."
            )
        return values[:, 0] == 1

    def _fitting_target(self) -> Target:
        """Choose spaces: categories for text and for whole actions, and numbers for the rest."""
        width = sum(values.shape[1] for values in self._now.values())
        seen: Any = gym_spaces.Box(-np.inf, np.inf, (width,), np.float32)
        if self._labels.keys() & self._now.keys():
            seen = gym_spaces.Dict(
                {
                    name: gym_spaces.Discrete(len(self._labels[name]))
                    if name in self._labels
                    else gym_spaces.Box(-np.inf, np.inf, values.shape[1:], np.float32)
                    for name, values in self._now.items()
                }
            )
        known = self._actions[np.isfinite(self._actions).all(axis=1)]
        low, high = known.min(axis=0, initial=np.inf), known.max(axis=0, initial=-np.inf)
        if not (low < high).any():
            raise InputError(f"{self._table.path} has fewer than two different actions.")
        chosen: Any = gym_spaces.Box(low.astype(np.float32), high.astype(np.float32))
        if not (known % 1).any() and (high - low.clip(max=0) < MAX_ACTIONS).all():
            starts = low.clip(max=0).astype(int)
            sizes = high.astype(int) - starts + 1
            chosen = gym_spaces.MultiDiscrete(sizes, start=starts)
            if len(sizes) == 1:
                masked = 0 if self._masks is None else self._masks.shape[1]
                chosen = gym_spaces.Discrete(max(sizes[0], masked), start=starts[0])
            if 2 * (seen_values := len(np.unique(known))) < sizes.max():
                warn(
                    f"The actions are the numbers from {starts.min()} to {high.max():g}, of which "
                    f"only {seen_values} occur. If no others are possible, number them from 0."
                )
        return Target(seen, chosen, Spaces.from_gymnasium(seen, chosen))

    def _groups(self) -> list[Array]:
        """Return the numbers of the rows with each episode's name, in time order."""
        table, times = self._table, self._times
        by_name: dict[tuple[str, ...], list[int]] = {}
        names = []
        for column in self._columns.get("episode", ()):  # a sheet may name it in one row only
            filled: Iterator[Any] = accumulate(
                table.labels(column), lambda a, b: a if b is None else b
            )
            names.append(list(map(str, filled)))
        for row in range(len(table)):
            by_name.setdefault(tuple(own[row] for own in names), []).append(row)
        return [
            rows[np.argsort(times[rows, 0], kind="stable")]
            if times is not None and len(np.unique(times[rows])) == len(rows)
            else rows
            for rows in map(np.array, by_name.values())
        ]

    def _lacks_an_action(self, rows: Array) -> Array:
        return np.isnan(self._actions[rows]).all(axis=1)

    def _move_actions_up(self, groups: list[Array]) -> None:
        """Read a log in which a row has the result of `reset`, or an action and its result."""
        starts = np.array([rows[0] for rows in groups])
        has_rewards = np.nan_to_num(self._rewards[starts]).any()
        if self._next or has_rewards or not self._lacks_an_action(starts).all():
            return
        warn(
            f"{self._table.place(starts[0])} begins an episode without an action, so each action "
            "counts as the one that led to the observation in its row. If not, fill that row in."
        )
        columns = self._actions, self._rewards, self._terminal, self._truncated, self._done
        for rows in groups:
            finals = rows[np.append(self._lacks_an_action(rows[1:]), True)]
            for values in columns:
                values[rows[:-1]] = values[rows[1:]]
                values[finals] = np.nan if values.dtype.kind == "f" else False

    def _runs(self) -> Iterator[Array]:
        """Yield the numbers of the rows of each of the table's episodes, in time order."""
        self._move_actions_up(groups := self._groups())
        is_flagged = self._terminal | self._truncated | self._done
        start = 0 if self._times is None else np.fmin.reduce(self._times[:, 0])
        for rows in groups:
            is_idle, is_last = self._lacks_an_action(rows), is_flagged[rows]
            is_final = is_last[:-1] & is_idle[1:]  # the row after an end has its final observation
            is_last[1:] |= is_final
            is_last[:-1] &= ~is_final
            if self._times is not None:
                times = self._times[rows, 0]
                begins_again = (times[1:] < times[:-1]) & (times[1:] <= max(start, 1))
                is_last[:-1] |= begins_again
                for row in rows[1:][(times[1:] <= times[:-1]) & ~is_last[:-1]][:1]:
                    raise InputError(
                        f"{self._table.place(row)}: `{self._columns['step'][0]}` does not rise, "
                        "and no episode has ended. If the rows of several are mixed, name the "
                        "columns that tell them apart, as in --column episode=shop,episode."
                    )
            elif "episode" not in self._columns:  # else a row without an action is a fault
                self._breaks += rows[1:][(is_idle & ~is_last)[:-1]].tolist()
                is_last |= is_idle
            yield from filter(len, np.split(rows, np.flatnonzero(is_last) + 1))

    def _is_followed(self, rows: Array) -> Array:
        """Return whether the next row of each row but the last is really its next step."""
        if self._next is not None:
            pairs = ((self._next[n][rows[:-1]], now[rows[1:]]) for n, now in self._now.items())
            same = [np.isclose(a, b, 1e-4, 1e-6, equal_nan=True).all(axis=1) for a, b in pairs]
            return np.logical_and.reduce(same)
        if self._times is None or self._is_dated:  # dates skip weekends, and months differ
            return np.ones(len(rows) - 1, bool)
        gaps = np.diff(self._times[rows, 0])
        known = gaps[~np.isnan(gaps)]
        return ~(gaps >= 1.5 * (np.median(known) if len(known) else 0))

    def episodes(self) -> Iterator[tuple[Array, StoredEpisode]]:
        """Yield each episode, after the numbers of its rows."""
        doubtful, runs = 0, list(self._runs())
        self._warn_of_dates(runs)
        for run in runs:
            cuts = np.flatnonzero(~self._is_followed(run)) + 1
            self._breaks += run[cuts].tolist()
            for start, end in pairwise([0, *cuts.tolist(), len(run)]):
                rows = run[start:end]
                has_a_final_row = bool(self._lacks_an_action(rows[-1:])[0])
                if has_a_final_row and not np.isnan(self._rewards[rows[-1]]):
                    has_a_final_row = not self._rewards[rows[-1]]  # else the action is missing
                steps = rows[: len(rows) - has_a_final_row]
                is_terminal = bool(self._terminal[rows[-2:]].any())
                if self._done[rows[-2:]].any() and "terminated" not in self._columns:
                    is_at_the_limit = len(steps) == self.target.max_episode_steps
                    is_terminal = not (self._truncated[rows[-2:]].any() or is_at_the_limit)
                    doubtful += is_terminal and "truncated" not in self._columns
                if not (is_terminal or has_a_final_row or self._next):
                    steps = rows[:-1]  # the last row is only the final observation
                if len(steps):
                    yield rows, self._episode(rows, steps, is_terminal)
        self._warn(sorted(self._breaks), doubtful)

    def _warn_of_dates(self, runs: list[Array]) -> None:
        for name in self._columns.get("unused", ()) if self._times is None else ():
            dates = self._table.dates(name)
            if dates is not None and any((np.diff(dates[rows, 0]) < 0).any() for rows in runs):
                warn(
                    f"The rows of {self._table.path} are not in the order of `{name}`. To sort "
                    f"them by it, convert into a new folder with --column step={name}."
                )

    def _warn(self, breaks: list[int], doubtful: int) -> None:
        if breaks:
            warn(
                f"{self._table.place(breaks[0])} does not follow from the step before it, so a new "
                f"episode begins there, and at {len(breaks) - 1:,} more such rows. If the rows are "
                "out of order, name the columns with --column episode=NAME and --column step=NAME."
            )
        if doubtful and not self.target.max_episode_steps:
            warn(
                f"`{self._columns['done'][0]}` counts as terminated: nothing more could be earned. "
                "If it marks a time limit, add --column truncated=" + self._columns["done"][0]
            )
        if not self._columns.keys() & {"terminated", "truncated", "done"}:
            warn(
                f"{self._table.path} does not say where an episode terminated, so each counts as "
                "cut off by a time limit. If they end for good, add a column `terminated`."
            )

    def _episode(self, rows: Array, steps: Array, is_terminal: bool) -> StoredEpisode:
        with_the_final = np.append(steps, rows[-1])
        seen = {name: values[with_the_final] for name, values in self._now.items()}
        for name, values in self._next.items() if self._next else ():
            final = values[steps[-1]]
            if not (is_terminal and np.isnan(final).any()):
                seen[name][-1] = final
        infos = {}
        if self._masks is not None:
            infos[MASK_KEY] = self._masks[with_the_final] == 1
            infos[MASK_KEY][-1] |= len(steps) == len(rows)  # it is unknown
        is_last = np.arange(len(steps)) == len(steps) - 1
        actions = self._actions[steps]
        named = dict(zip(self._columns["action"], actions.T[..., None], strict=False))
        is_by_column = len(named) == actions.shape[1]
        return StoredEpisode(
            self._as_space(self.target.observation_space, seen, "observation"),
            self._as_space(
                self.target.action_space, named if is_by_column else {"": actions}, "action"
            ),
            self._rewards[steps],
            is_last & is_terminal,
            is_last & (not is_terminal),
            infos,
        )

    def _as_space(self, space: Any, columns: Mapping[str, Array], role: str) -> Any:
        """Divide columns among the parts of a space: for a Dict by name, and else in order."""
        if isinstance(space, gym_spaces.Dict):
            parts = {}
            for key, part in space.spaces.items():
                pattern = rf"((obs|observation|state|action)_)?{re.escape(plain(key))}(_?\d+)*"
                if own := {n: v for n, v in columns.items() if re.fullmatch(pattern, plain(n))}:
                    parts[key] = self._as_space(part, own, role)
                else:
                    raise InputError(
                        f"{self._table.path} has no column for the {role}'s `{key}`. Call it "
                        f"`{key}`, or with several numbers `{key}_0`, `{key}_1` and so on."
                    )
            return parts
        flat = np.hstack(list(columns.values()))
        if flat.shape[1] != _size_of(space):
            raise InputError(
                f"{self._table.path}: the {role} has {flat.shape[1]} numbers "
                f"({', '.join(columns)[:200]}), and the environment's has {_size_of(space)}. Name "
                f"its columns in their order, with --column {role}=NAME,NAME."
            )
        if isinstance(space, gym_spaces.Tuple):
            pieces = np.split(flat, np.cumsum(list(map(_size_of, space.spaces)))[:-1], axis=1)
            pairs = zip(space.spaces, pieces, strict=True)
            return tuple(self._as_space(part, {"": piece}, role) for part, piece in pairs)
        values = flat.reshape(-1, *space.shape)
        with np.errstate(all="ignore"):
            typed = values.astype(space.dtype)
        is_exact = space.dtype.kind == "f" or (typed == values).all()
        return typed if is_exact else values  # which the checks then refuse


def _size_of(space: Any) -> int:
    return sum(math.prod(part.shape or ()) for _, part in parts_of(space, ()))
