"""Converts between a vector environment's batches and qtool's arrays, with no loop over rows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from qtool.plugin import (
    Actions,
    Array,
    InputError,
    Leaf,
    Observations,
    RunError,
    Spaces,
    suggest,
    warn,
)

_MASK_NAMES = ("action_mask", "action_masks", "legal_action_mask")

_GetMasks = Callable[[Any, Any, Mapping[str, Any]], Any]
"""Takes the environment, the observations and the `info`."""


class BatchReader:
    """Checks and copies the observations and the action masks of all parallel environments."""

    def __init__(self, spaces: Spaces, mask_setting: bool | str) -> None:
        """`mask_setting` is the recipe's env.action_mask."""
        self._spaces, self._setting = spaces, mask_setting
        self._get_masks: _GetMasks | None = None
        self._has_looked = self._is_a_method = False
        self.is_over_all = False
        """The mask has an entry for each combination of several dimensions."""

    def read(
        self,
        env: Any,
        observations: Any,
        info: Mapping[str, Any],
        earlier: tuple[Array, Observations] | None = None,
    ) -> Observations:
        """Read a batch. `earlier` has the rows that are terminal, and the previous observations.

        Nothing is learned from a terminal observation, so a faulty one is replaced by that.
        """
        if not self._has_looked:
            self._get_masks, self._has_looked = self._find_masks(env, observations, info), True
        frames = self._frames(observations, env.num_envs, earlier)
        if self._get_masks is None:
            if self._setting and "action_mask" in info:
                raise RunError(_SOMETIMES)
            return Observations(frames=frames)
        masks = self._get_masks(env, observations, info)
        if masks is None and earlier and earlier[1].masks is not None:
            masks = np.zeros_like(earlier[1].masks)  # the rollout accepts that only if terminal
        return Observations(frames=frames, masks=self._masks(masks, env.num_envs))

    def read_final(
        self, final: Any, info: Any, current: Observations, terminal: Array, truncated: Array
    ) -> Observations:
        """Return the current observations, with the final ones where an episode has ended."""
        (rows,), count = (terminal | truncated).nonzero(), len(terminal)
        is_one_by_one = isinstance(final, list) or getattr(final, "dtype", None) == object  # noqa: E721
        if is_one_by_one:  # as Gymnasium's own loops over environments give them
            final = _stacked([final[row] for row in rows.tolist()])
            frames = self._frames(final, len(rows), (terminal[rows], current.take(rows)))
        else:
            whole = self._frames(final, count, (~truncated, current))
            frames = {name: array[rows] for name, array in whole.items()}
        following = current.take(np.arange(count))
        for name, array in following.frames.items():
            array[rows] = frames[name]
        if following.masks is not None and self._get_masks and truncated.any():
            masks = None if self._is_a_method else self._get_masks(None, final, {})
            if masks is not None and is_one_by_one:
                following.masks[rows] = self._masks(masks, len(rows))
                return following
            if masks is None and not self._is_a_method:
                last = info.get("final_info")
                masks = self._get_masks(None, None, last if isinstance(last, Mapping) else {})
            if masks is None:
                raise RunError(
                    "An episode was truncated, so the action mask of its final observation is "
                    'needed. Give the masks as "action_mask" in `info`, and in info["final_info"].'
                )
            following.masks[truncated] = self._masks(masks, count)[truncated]
        return following

    def _frames(
        self, observations: Any, count: int, earlier: tuple[Array, Observations] | None
    ) -> dict[str, Array]:
        frames = {}
        for leaf in self._spaces.leaves:
            given = _part(leaf, observations, count)
            is_cast = given.dtype != leaf.dtype  # what does not fit is found below
            with np.errstate(all="ignore") if is_cast else nullcontext():
                frames[leaf.name] = array = given.astype(leaf.dtype, order="C")
            if (faulty := _faulty_rows(leaf, given, array)) is None:
                continue
            if earlier:
                array[faulty & earlier[0]] = earlier[1].frames[leaf.name][faulty & earlier[0]]
                faulty &= ~earlier[0]
            for row in np.flatnonzero(faulty)[:1]:  # its own check names the fault and the fix
                leaf.read(_nested(leaf.path, given[row]))
        return frames

    def _find_masks(self, env: Any, observations: Any, info: Any) -> _GetMasks | None:
        if not self._setting:
            return None
        is_tianshou = isinstance(observations, Mapping) and "obs" in observations
        usual = [*_MASK_NAMES, *["mask"] * is_tianshou]
        for name in usual if self._setting is True else [self._setting]:
            for get in self._sources(env, observations, info, name):
                return get
        inner = getattr(env.unwrapped.single_observation_space, "spaces", None)
        if isinstance(inner, Mapping) and "action_mask" in inner:
            warn(
                "A wrapper hides the observation's `action_mask`, so it is not used. Remove the "
                "wrapper, as qtool reads a Dict itself, or set env.action_mask = false."
            )
        if isinstance(self._setting, str):
            keys = [*info, *(observations if isinstance(observations, Mapping) else ())]
            raise InputError(
                f"env.action_mask = `{self._setting}` is no method of the environment, and no key "
                f"of the observation or the `info` from `reset`. {suggest(self._setting, keys)}"
            )
        return None

    def _sources(self, env: Any, observations: Any, info: Any, name: str) -> Iterator[_GetMasks]:
        if isinstance(observations, Mapping) and name in observations:
            yield lambda env, given, info: (given or {}).get(name)
        if name in info:
            yield lambda env, given, info: info.get(name)
        self._is_a_method = True
        base = env.unwrapped
        if hasattr(env, name):
            yield lambda env, given, info: _value_of(getattr(env, name))
        if hasattr(base, name):
            yield lambda env, given, info: _value_of(getattr(env.unwrapped, name))
        loops = type(base).__module__.startswith("gymnasium.vector.")
        if loops and all(base.call("has_wrapper_attr", name)):
            yield lambda env, given, info: np.array(list(map(np.hstack, env.unwrapped.call(name))))
        self._is_a_method = False

    def _masks(self, masks: Any, count: int) -> Array:
        """Convert masks over the actions, or over each dimension's choices, to [N, A] bool."""
        if masks is None:
            raise RunError(_SOMETIMES)
        actions = self._spaces.actions
        flat = _side_by_side(masks, count, actions)
        # Where both readings fit, parts and sb3-contrib's method are by dimension.
        is_in_parts = isinstance(masks, tuple | Mapping) or (self._is_a_method and actions.shape)
        is_by_choice = is_in_parts and flat.shape[1] == sum(actions.sizes)
        if flat.shape[1] == actions.count and not is_by_choice:
            self.is_over_all = actions.count != sum(actions.sizes)
            return flat
        if flat.shape[1] != sum(actions.sizes):
            raise RunError(
                f"Each action mask has {flat.shape[1]} entries, but there are {actions.count} "
                "actions. Give one entry per action, or one per choice of each dimension."
            )
        if actions.is_factored:
            return flat
        choices = np.stack(np.unravel_index(np.arange(actions.count), actions.sizes), axis=1)
        return np.logical_and.reduce(flat[:, choices + np.cumsum(actions.sizes) - actions.sizes], 2)


_SOMETIMES = (
    "The environment gives an `action_mask` at some times and not at others. "
    "Put one in the `info` of `reset` and of every step."
)


def _part(leaf: Leaf, observations: Any, count: int) -> Array:
    """Return a leaf's part of a batch of observations, as [N, ...]."""
    wanted = (count, *leaf.shape)
    label = f"observations' `{leaf.name}`" if leaf.path else "observations"
    try:
        for key in leaf.path:
            observations = observations[key]
        given = np.asarray(observations)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise RunError(
            f"The {label} cannot be read ({error!r}). Return NumPy arrays of shape {wanted}."
        ) from error
    if given.shape != wanted and given.squeeze().shape == tuple(n for n in wanted if n != 1):
        given = given.reshape(wanted)
    if given.shape != wanted or given.dtype.kind not in "biuf":
        raise RunError(
            f"The {label} are {given.dtype} of shape {given.shape}. For {count:,} environments and "
            f"its `single_observation_space`, return numbers of shape {wanted}."
        )
    return given


def _faulty_rows(leaf: Leaf, given: Array, array: Array) -> Array | None:
    """Mark the rows that are not finite, not whole or no category. None if there is none."""
    if leaf.dtype == "float32":
        is_right = np.isfinite(array)
    elif leaf.categorical:
        low, high = (bound.reshape(leaf.shape) for bound in leaf.bounds)
        is_right = (low <= given) & (given <= high) & (array == given)
    elif given.dtype == array.dtype:
        return None
    else:
        is_right = array == given
    return (
        None
        if 0 not in is_right.tobytes()
        else ~np.logical_and.reduce(is_right.reshape(len(array), -1), 1)
    )


def _nested(path: tuple[Any, ...], value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(_stacked(list(part)) for part in zip(*rows, strict=True))
    return np.array(rows)


def _value_of(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute


def _side_by_side(masks: Any, count: int, space: Actions) -> Array:
    """Join the masks of a space's parts, in the space's order. A part without one is all legal."""
    if masks is None:
        return np.ones((count, sum(space.sizes)), bool)
    if isinstance(masks, Mapping):
        keys = space.keys or ()
        if unknown := [key for key in masks if key not in keys and str(key)[1:] not in masks]:
            raise RunError(
                f"The action mask has the key `{unknown[0]}`, and the action space has none such. "
                "Give the mask the keys of the space."
            )
        masks = tuple(map(masks.get, keys))
    if isinstance(masks, tuple):
        parts = space.parts if len(space.parts) == len(masks) else [space] * len(masks)
        return np.hstack(
            [_side_by_side(m, count, own) for m, own in zip(masks, parts, strict=True)]
        )
    array = np.asarray(masks)
    if array.dtype == object and array.shape == (count,):  # as Gymnasium's own loops store lists
        width = next(np.hstack(own).size for own in array if own is not None)
        return np.array([np.zeros(width) if m is None else np.hstack(m) for m in array], bool)
    if array.shape[:1] != (count,):
        raise RunError(
            f"The action masks have shape {array.shape}. Give a row for each of the {count:,} "
            "environments."
        )
    return array.reshape(count, -1).astype(bool)


def copy_of_arrays(info: Any) -> Any:
    if isinstance(info, Mapping):
        return {key: copy_of_arrays(value) for key, value in info.items()}
    return info.copy() if isinstance(info, np.ndarray | list) else info


def merged(observations: Observations, rows: Array, others: Observations) -> Observations:
    """Return a copy of the observations, with the marked rows taken from the others."""
    result = observations.take(np.arange(len(rows)))
    for name, frames in result.frames.items():
        frames[rows] = others.frames[name][rows]
    if result.masks is not None and others.masks is not None:
        result.masks[rows] = others.masks[rows]
    return result


def decode_actions(space: Actions, actions: Array) -> Any:
    """Convert [N] actions, or [N, D] choices, to what a vector environment's `step` takes."""
    if not (space.shape or space.bins or space.parts):
        return actions + space.starts[0]
    if not space.is_factored:
        actions = np.stack(np.unravel_index(actions, space.sizes), axis=1)
    return _from_choices(space, actions)


def _from_choices(space: Actions, choices: Array) -> Any:
    if space.parts:
        ends = np.cumsum([len(part.sizes) for part in space.parts])[:-1]
        values = list(map(_from_choices, space.parts, np.split(choices, ends, axis=1)))
        return dict(zip(space.keys, values, strict=True)) if space.keys else tuple(values)
    if space.bins:
        meanings = np.concatenate(space.bins).take(choices + np.cumsum(space.sizes) - space.sizes)
    else:
        meanings = choices + space.starts
    return meanings.astype(space.dtype).reshape(len(choices), *space.shape)
