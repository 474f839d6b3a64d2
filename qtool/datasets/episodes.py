"""Checking a dataset's episodes against a run's spaces, and converting them to qtool's arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qtool.datasets.files import LEARNING_REWARD, Dataset, StoredEpisode, stored_key
from qtool.errors import InputError, RunError, warn
from qtool.experience.actions import Actions, arrays_of, meanings, without_a_legal_choice
from qtool.experience.records import Array, Observations
from qtool.experience.spaces import MASK_KEY, Leaf, Spaces, outside_the_bounds

_MOST_MOVED_TO_A_BIN = 0.02  # on average, as a share of the range


@dataclass(frozen=True, kw_only=True)
class CheckedEpisode:
    observations: Observations
    """[T + 1, ...]."""
    actions: Array
    rewards: Array
    learning_rewards: Array
    terminal: Array


class Fault(Exception):
    """Something wrong at one step of an episode."""

    def __init__(self, step: Any, message: str) -> None:
        super().__init__(message)
        self.step = int(step)


def checked_episodes(dataset: Dataset, spaces: Spaces, *, masked: bool) -> Iterator[CheckedEpisode]:
    """Yield each episode that has a step. A fault is reported with its episode and its step."""
    checker, steps = EpisodeChecker(spaces, masked=masked), 0
    for index, stored in enumerate(dataset.episodes()):
        place = f"{dataset.path}, episode {index:,}"
        if (steps := steps + len(stored.rewards)) > dataset.step_count:
            raise InputError(
                f"{place}: it runs past the {dataset.step_count:,} steps that metadata.json gives. "
                "The dataset is damaged. Copy it again."
            )
        try:
            if len(stored.rewards):
                yield checker.check(stored, place)
        except Fault as fault:
            raise InputError(f"{place}, step {fault.step:,}: {fault}") from None
    if not steps:
        raise InputError(f"{dataset.path} has no steps. Record at least one episode.")
    checker.warn_of_binned_actions(str(dataset.path))


class EpisodeChecker:
    """Converts episodes. It raises a `Fault`, or warns of each kind of doubt once."""

    def __init__(self, spaces: Spaces, *, masked: bool = True) -> None:
        self._spaces, self._is_masked = spaces, masked
        self._warned: set[str] = set()
        self._moved_to_bins, self._binned = 0.0, 0

    def check(self, stored: StoredEpisode, place: str) -> CheckedEpisode:
        steps, infos = len(stored.rewards), stored.infos
        rewards = _numbers(stored.rewards, "the reward", (), steps)
        terminal, truncated = (
            _numbers(flags, name, (), steps) != 0
            for flags, name in (
                (stored.terminations, "terminated"),
                (stored.truncations, "truncated"),
            )
        )
        for step in np.flatnonzero(truncated[:-1] & ~terminal[:-1])[:1]:
            raise Fault(step, "it is truncated, and yet goes on. Store the rest as a new episode.")
        if not (terminal[-1] or truncated[-1]):
            self._warn_once(
                "cut short",
                f"{place}, step {steps - 1:,}: the episode stops there, neither terminated nor "
                "truncated. It counts as cut short by a time limit, and so does any other like it.",
            )
        frames = {
            leaf.name: self._frames(leaf, stored.observations, steps, place)
            for leaf in self._spaces.leaves
        }
        actions = self.choices(stored.actions, steps)
        learned = rewards
        if LEARNING_REWARD in infos:
            learned = _numbers(infos[LEARNING_REWARD], LEARNING_REWARD, (), steps + 1)[1:]
        return CheckedEpisode(
            observations=Observations(frames=frames, masks=self._masks(stored, actions, terminal)),
            actions=actions,
            rewards=rewards,
            learning_rewards=learned,
            terminal=terminal,
        )

    def _frames(self, leaf: Leaf, observations: Any, steps: int, place: str) -> Array:
        name = f"the observation's `{leaf.name}`" if leaf.path else "the observation"
        values = _numbers(_part(observations, leaf.path, name), name, leaf.shape, steps + 1)
        flat = values.reshape(steps + 1, -1)
        if leaf.categorical or values.dtype != leaf.dtype == "uint8":
            low, high = leaf.bounds if leaf.categorical else (0, 255)
            for step, index in np.argwhere((flat < low) | (flat > high) | (flat % 1 != 0))[:1]:
                span = (np.broadcast_to(bound, flat.shape[1])[index] for bound in (low, high))
                raise Fault(
                    step,
                    f"{name} has {flat[step, index]:g}, where the space has whole numbers from "
                    "{:g} to {:g}. Use data of this environment.".format(*span),
                )
        frames = values.astype(leaf.dtype, copy=False)
        flat = frames.reshape(steps + 1, -1)
        if "bounds" not in self._warned and outside_the_bounds(leaf, flat.min(0), flat.max(0)):
            found = ((step, outside_the_bounds(leaf, row, row)) for step, row in enumerate(flat))
            step, text = next(pair for pair in found if pair[1])
            self._warn_once("bounds", f"{place}, step {step:,}: {text}")
        return frames

    def choices(self, given: Any, steps: int) -> Array:
        """Number the actions of some steps. Those of a Box get their nearest bin."""
        actions, columns = self._spaces.actions, []
        for path, array in arrays_of(actions):
            name = f"the action's `{'.'.join(map(str, path))}`" if path else "the action"
            values = _numbers(_part(given, path, name), name, array.shape, steps)
            for column, choices in zip(values.reshape(steps, -1).T, meanings(array), strict=True):
                column, choices = column.astype(float), choices.astype(float)
                nearest = np.searchsorted((choices[1:] + choices[:-1]) / 2, column)
                if array.bins:
                    gaps = np.abs(column.clip(choices[0], choices[-1]) - choices[nearest])
                    self._moved_to_bins += gaps.sum() / (np.ptp(choices) or 1)
                    self._binned += steps
                for step in () if array.bins else np.flatnonzero(choices[nearest] != column)[:1]:
                    raise Fault(
                        step,
                        f"{name} has {column[step]:g}, where the space has whole numbers from "
                        f"{choices[0]:g} to {choices[-1]:g}. Use data of this environment.",
                    )
                columns.append(nearest)
        if actions.is_factored:
            return np.stack(columns, axis=1)
        return np.ravel_multi_index(columns, actions.sizes)

    def _masks(self, stored: StoredEpisode, chosen: Array, terminal: Array) -> Array | None:
        actions, rows = self._spaces.actions, len(chosen) + 1
        sources = (stored.infos, stored.observations)
        given = next((s[MASK_KEY] for s in sources if isinstance(s, dict) and MASK_KEY in s), None)
        if given is None or not self._is_masked:
            return None
        if isinstance(given, np.ndarray) and given.shape == (rows, actions.count):
            masks = given.astype(bool)
        else:
            masks = np.array([_mask_at(given, step, actions) for step in range(rows)])
        is_legal = np.take_along_axis(masks[:-1], actions.columns(chosen), 1).all(axis=1)
        for step in np.flatnonzero(~is_legal)[:1]:
            raise Fault(
                step,
                f"the action {actions.decode(chosen[step].tolist())} is illegal by that step's "
                f"`{MASK_KEY}`. Each mask must belong to the observation before the action. "
                "If the environment allows such actions, set env.action_mask = false.",
            )
        if not terminal[-1]:  # its value is needed
            masks[-1:] |= without_a_legal_choice(actions, masks[-1:])
        return masks

    def warn_of_binned_actions(self, place: str) -> None:
        if (moved := self._moved_to_bins / max(self._binned, 1)) > _MOST_MOVED_TO_A_BIN:
            warn(
                f"Each action of {place} counts as the nearest bin, which moves it by {moved:.0%} "
                "of its range on average. To follow the data more closely, raise env.bins."
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)


def _part(value: Any, path: tuple[Any, ...], name: str) -> Any:
    try:
        for key in path:
            if isinstance(value, np.ndarray):
                raise KeyError
            value = value[stored_key(key) if isinstance(value, dict) and key not in value else key]
        return value
    except (LookupError, TypeError):
        raise Fault(0, f"{name} is not in the data. Use data of this environment.") from None


def _numbers(given: Any, name: str, shape: tuple[int, ...], rows: int) -> Array:
    """Return finite numbers of the shape [rows, *shape]."""
    values = np.asarray(None if isinstance(given, dict | tuple) else given)
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise Fault(0, f"{name} is not one array of numbers. Use data of this environment.")
    if [side for side in values.shape[1:] if side != 1] != [side for side in shape if side != 1]:
        raise Fault(
            0,
            f"{name} has the shape {values.shape[1:]}, and its space has {shape}. Use data of "
            "this environment, with the same wrappers and settings.",
        )
    if len(values) != rows:
        raise Fault(
            min(len(values), rows),
            f"{name} has {len(values):,} rows instead of {rows:,}, so the episode is cut short. "
            "Store one row for each step, and for observations and infos one more.",
        )
    flat = values.reshape(rows, math.prod(shape))
    if values.dtype.kind == "f":
        for step, index in np.argwhere(~(np.abs(flat) <= np.finfo(np.float32).max))[:1]:
            raise Fault(
                step, f"{name} has {flat[step, index]}. Correct it, or leave the episode out."
            )
    return values.reshape(rows, *shape)


def _mask_at(masks: Any, step: int, actions: Actions) -> Array:
    def row(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: row(inner) for key, inner in part.items()}
        return tuple(map(row, part)) if isinstance(part, tuple) else part[step]

    try:
        return actions.read_mask(row(masks))
    except IndexError:
        raise Fault(step, f"`{MASK_KEY}` is cut short. Store one for each observation.") from None
    except RunError as error:
        raise Fault(step, str(error)) from None
