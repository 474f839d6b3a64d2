"""`qtool convert`: finding the meaning of a table's columns, and cutting its rows into episodes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from gymnasium import spaces as gym_spaces

from qtool.datasets.episodes import EpisodeChecker, Fault
from qtool.datasets.files import DatasetWriter, StoredEpisode, check_can_add_to
from qtool.datasets.tables import Table
from qtool.errors import InputError, suggest, warn
from qtool.experience.actions import MAX_ACTIONS
from qtool.experience.gymnasium_spaces import parts_of
from qtool.experience.spaces import MASK_KEY
from qtool.plugin import Array, Spaces

MAX_EPISODES = 100_000
ROLES = {
    "observation": r"(observations?|obs|states?)(_.*|\d+)?|[os]_?\d*",
    "next_observation": r"(next|new)_?(observations?|obs|states?|[os]$)(_.*|\d+)?|s_prime.*",
    "action": r"(actions?|act|a)(_?\d+)?",
    "reward": r"rewards?|rew|r",
    "terminated": r"(is_)?(terminated|terminals?|terminations?)",
    "truncated": r"(is_)?(truncated|truncations?|time_?outs?)",
    "done": r"(is_)?dones?",
    "episode": r"(episodes?|ep|trajectory|traj)(_?(id|idx|index|number|no))?",
    "step": r"(time_?)?step(_?(id|idx|index|number|no))?|t",
    "mask": r"(action_)?masks?(_?\d+)?",
}
"""What the usual names of each role's columns look like, in lower case and with underscores."""
_OF_SEVERAL_COLUMNS = ("observation", "next_observation", "action", "mask")
_ROW_LABELS = re.compile(r"unnamed_\d+|index|id|row|seed|timestamp|date|datetime")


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
    for role in named.keys() - ROLES.keys():
        raise InputError(f"--column: there is no role `{role}`. {suggest(role, ROLES)}")

    def is_a_header(names: Sequence[str]) -> bool:
        return any(n in named.get("action", ()) or _role_of(n) == "action" for n in names)

    table = Table(path, is_a_header)
    result = Conversion(_columns_by_role(table, named))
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
    labels = {f"labels of {name}": repr(own) for name, own in result.labels.items()}
    writer = DatasetWriter(out, log.target.observation_space, log.target.action_space, labels)
    for episode in episodes:
        writer.add(episode)
        result.returns.append(float(episode.rewards.sum()))
        result.steps += len(episode.rewards)
    writer.flush()
    result.spaces, result.earlier_episodes = log.target.spaces.describe(), writer.earlier_episodes
    return result


def _plain(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("'", "_prime"))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def _role_of(name: str) -> str | None:
    return next((role for role in ROLES if re.fullmatch(ROLES[role], _plain(name))), None)


def _columns_by_role(table: Table, named: Mapping[str, list[str]]) -> dict[str, list[str]]:
    for name in (name for own in named.values() for name in own if name not in table.names):
        raise InputError(f"{table.path} has no column `{name}`. {suggest(name, table.names)}")
    free = [name for name in table.names if not any(name in own for own in named.values())]
    by_plain = {_plain(name): name for name in free}

    def next_of(name: str) -> str | None:
        own = _plain(name)
        first, _, rest = own.partition("_")
        forms = (f"next_{own}", f"{own}_next", f"new_{own}", f"{own}_prime", f"{first}_next_{rest}")
        return next((by_plain[form] for form in forms if form in by_plain), None)

    later = {next_of(name) for name in table.names}
    unnamed = [name for name in free if name not in later or _role_of(name) != "observation"]
    found = {r: _in_order([n for n in unnamed if _role_of(n) == r]) for r in ROLES} | dict(named)
    others = [name for name in free if not _role_of(name) and name not in later]
    others = [name for name in others if not _ROW_LABELS.fullmatch(_plain(name))]
    if not found["observation"]:
        found["observation"] = list(filter(next_of, others)) or [
            name for name in others if not (table.is_text(name) and _are_all_different(table, name))
        ]
    if not found["next_observation"] and all(following := list(map(next_of, found["observation"]))):
        found["next_observation"] = list(map(str, following))
    for role in (role for role in ("action", "observation") if not found[role]):
        raise InputError(
            f"{table.path} has no column for the {role}, among {', '.join(table.names)[:300]}. "
            f"Name it with --column {role}=NAME."
        )
    for role in (r for r in ROLES if len(found[r]) > 1 and r not in _OF_SEVERAL_COLUMNS):
        raise InputError(
            f"{table.path} has several columns for `{role}`: {', '.join(found[role])}. "
            f"Choose one with --column {role}=NAME."
        )
    found["unused"] = [n for n in table.names if not any(n in own for own in found.values())]
    return {role: names for role, names in found.items() if names}


def _are_all_different(table: Table, name: str) -> bool:
    return len(set(map(str, table.labels(name)))) > len(table) / 2


def _in_order(names: list[str]) -> list[str]:
    """Sort names that differ only in their numbers, so that obs_10 follows obs_9."""
    if len({re.sub(r"\d+", "", name) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: list(map(int, re.findall(r"\d{1,9}", name))))


class _Log:
    """A table's numbers by role, each as [rows, n]."""

    def __init__(self, table: Table, result: Conversion, target: Target | None) -> None:
        self._table, self._columns, self._labels = table, result.columns, result.labels
        self._takes_labels = target is None
        self._now, self._next = self._observations()
        self._actions = np.hstack([self._read(name) for name in self._columns["action"]])
        self._masks, self._times = self._optional("mask"), self._optional("step")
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

    def _read(self, name: str, *alike: str) -> Array:
        """Read a column. Text stands for its place among the values of it and of those `alike`."""
        table = self._table
        if not (self._takes_labels and table.is_text(name)):
            return table.numbers(name)
        labels = sorted({str(v) for own in (name, *alike) for v in table.labels(own) if v})
        by_spelling: dict[str, str] = {}
        for label in labels if name not in self._columns.get("next_observation", ()) else ():
            plain = normalize("NFKC", label).casefold().rstrip(".")
            if (other := by_spelling.setdefault(plain, label)) != label:
                warn(
                    f"`{name}` has both `{other[:40]}` and `{label[:40]}`, which count as two "
                    "categories. If they are one, spell them alike, and convert into a new folder."
                )
                break
        self._labels[name], numbers = labels, {label: n for n, label in enumerate(labels)}
        return np.array([[numbers[str(v)] if v else np.nan] for v in table.labels(name)], float)

    def _observations(self) -> tuple[dict[str, Array], dict[str, Array] | None]:
        names, later = self._columns["observation"], self._columns.get("next_observation", [])
        if not later:
            return {name: self._read(name) for name in names}, None
        pairs = list(zip(names, later, strict=False))
        now, following = ({a: self._read(*(a, b)[::way]) for a, b in pairs} for way in (1, -1))
        if len(names) != len(later) or any(now[a].shape != following[a].shape for a in now):
            raise InputError(
                f"{self._table.path}: the next observation ({', '.join(later)[:200]}) does not "
                f"match the observation ({', '.join(names)[:200]}). Name both with --column."
            )
        for name in later:
            self._labels.pop(name, None)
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
        return Target(seen, chosen, Spaces.from_gymnasium(seen, chosen))

    def _runs(self) -> Iterator[Array]:
        """Yield the numbers of the rows of each of the table's episodes, in time order."""
        table, columns = self._table, self._columns
        if "episode" not in columns:
            groups = [np.arange(len(table))]
        else:
            by_label: dict[str, list[int]] = {}
            label = None
            for row, own in enumerate(table.labels(columns["episode"][0])):
                label = label if own is None else own  # a sheet may name it in the first row only
                by_label.setdefault(str(label), []).append(row)
            groups = list(map(np.array, by_label.values()))
        times = self._times
        for rows in groups:
            if times is not None and len(np.unique(times[rows])) == len(rows):
                rows = rows[np.argsort(times[rows, 0], kind="stable")]
            is_last = (self._terminal | self._truncated | self._done)[rows]
            is_last |= np.isnan(self._actions[rows]).all(axis=1)
            is_last[:-1] &= ~np.isnan(self._actions[rows[1:]]).all(axis=1)
            if times is not None:
                is_last[:-1] |= np.diff(times[rows, 0]) <= 0
            yield from filter(len, np.split(rows, np.flatnonzero(is_last) + 1))

    def _is_followed(self, rows: Array) -> Array:
        """Return whether the next row of each row but the last is really its next step."""
        if self._next is not None:
            pairs = ((self._next[n][rows[:-1]], now[rows[1:]]) for n, now in self._now.items())
            same = [np.isclose(a, b, 1e-4, 1e-6, equal_nan=True).all(axis=1) for a, b in pairs]
            return np.logical_and.reduce(same)
        if self._times is None:
            return np.ones(len(rows) - 1, bool)
        gaps = np.diff(self._times[rows, 0])
        known = gaps[~np.isnan(gaps)]
        return ~(gaps >= 1.5 * (np.median(known) if len(known) else 0))

    def episodes(self) -> Iterator[tuple[Array, StoredEpisode]]:
        """Yield each episode, after the numbers of its rows."""
        breaks: list[int] = []
        doubtful = 0
        for run in self._runs():
            cuts = np.flatnonzero(~self._is_followed(run)) + 1
            breaks += run[cuts].tolist()
            for start, end in pairwise([0, *cuts.tolist(), len(run)]):
                rows = run[start:end]
                has_a_final_row = bool(np.isnan(self._actions[rows[-1]]).all())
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
        self._warn(breaks, doubtful)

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
                pattern = rf"((obs|observation|state|action)_)?{re.escape(_plain(key))}(_?\d+)*"
                if own := {n: v for n, v in columns.items() if re.fullmatch(pattern, _plain(n))}:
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
