"""An environment's action space, as columns of Q-values, and how to choose among them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from qtool.errors import RunError, warn
from qtool.experience.records import Array

MAX_ACTIONS = 4096
"""The most Q-values that a single head may have."""
FACTORED_ACTIONS = "factored_actions"
"""The feature that a plugin lists if it can take actions of shape [..., D]."""


@dataclass(frozen=True, kw_only=True)
class Actions:
    """The action space: D dimensions, each with its choices numbered from 0.

    With a single head, there is a Q-value for each combination in row-major order, and an action
    is its number. With factored heads, there is a Q-value for each choice of each dimension in
    turn, an action is D choices, and its value is the mean of theirs.
    """

    sizes: tuple[int, ...]
    """The number of choices in each dimension."""
    starts: tuple[int, ...]
    """What the first choice of each discrete dimension stands for."""
    shape: tuple[int, ...] = ()
    """The shape of one action as the environment takes it. Empty for a plain `int`."""
    dtype: str = "int64"
    bins: tuple[tuple[float, ...], ...] = ()
    """For a Box, what each dimension's choices stand for, in ascending order."""
    parts: tuple["Actions", ...] = ()
    """For a Dict or Tuple, the spaces in it. Their dimensions follow one another."""
    keys: tuple[str | int, ...] | None = None
    """For a Dict, the keys of its parts."""
    is_factored: bool = False

    @cached_property
    def count(self) -> int:
        """A: the number of Q-values, and of entries in a mask."""
        return sum(self.sizes) if self.is_factored else math.prod(self.sizes)

    @cached_property
    def choice_shape(self) -> tuple[int, ...]:
        """The shape of one action inside qtool: (D,) with factored heads, and otherwise ()."""
        return (len(self.sizes),) if self.is_factored else ()

    @cached_property
    def heads(self) -> Array:
        """[heads, largest size]: each head's columns. A smaller head repeats its last one."""
        sizes = np.array(self.sizes if self.is_factored else [self.count])[:, None]
        return sizes.cumsum()[:, None] - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)

    def columns(self, actions: Array) -> Array:
        """Return the columns [..., heads] of the Q-values that belong to these actions."""
        return actions + self.heads[:, 0] if self.is_factored else np.asarray(actions)[..., None]

    def greedy(self, q_values: Array, masks: Array | None) -> Array:
        """Choose the legal action of highest value from [..., A] Q-values. Ties go to the first."""
        if not self.is_factored:
            return q_values.argmax(-1) if masks is None else greedy_actions(q_values, masks)
        return self._by_head(q_values, masks).argmax(-1)

    def random(self, rng: np.random.Generator, rows: int, masks: Array | None) -> Array:
        """Choose a legal action uniformly at random for each row."""
        if not self.is_factored:
            return random_actions(rng, rows, self.count, masks)
        if masks is None:
            return (rng.random((rows, len(self.sizes))) * self.sizes).astype(np.int64)
        return self.greedy(rng.random(masks.shape), masks)

    def value(self, q_values: Array, actions: Array) -> Array:
        """Return Q(s, a) for each row of [..., A] Q-values and its action."""
        return np.take_along_axis(q_values, self.columns(actions), -1).mean(-1)

    def best_value(self, q_values: Array, masks: Array | None = None) -> Array:
        """Return V(s), the value of the greedy action, for each row of [..., A] Q-values."""
        return self._by_head(q_values, masks).max(-1).mean(-1)

    def _by_head(self, q_values: Array, masks: Array | None) -> Array:
        """Rearrange Q-values as [..., heads, largest size], with −∞ for an illegal choice."""
        legal = q_values if masks is None else np.where(masks, q_values, -np.inf)
        return legal.take(self.heads, -1)

    def decode(self, number: Any) -> Any:
        """Convert an action, a number or a list of D choices, to what `env.step` takes."""
        if not (self.shape or self.bins or self.parts):
            return self.starts[0] + number
        return self._from_choices(number if self.is_factored else self._combinations[number])

    def _from_choices(self, choices: Any) -> Any:
        if self.parts:
            spans = zip(self.parts, self._spans, strict=True)
            values = [part._from_choices(choices[span]) for part, span in spans]
            return dict(zip(self.keys, values, strict=True)) if self.keys else tuple(values)
        if not (self.shape or self.bins):
            return self.starts[0] + int(choices[0])
        return self._meanings.take(self._firsts + choices).reshape(self.shape)

    @cached_property
    def _meanings(self) -> Array:
        return np.concatenate(meanings(self))

    @cached_property
    def _firsts(self) -> Array:
        return np.cumsum(self.sizes) - self.sizes

    @cached_property
    def _combinations(self) -> Array:
        return combinations(self)

    @cached_property
    def _spans(self) -> list[slice]:
        ends = accumulate((len(part.sizes) for part in self.parts), initial=0)
        return [slice(*span) for span in pairwise(ends)]

    def read_mask(self, mask: Any) -> Array:
        """Convert a mask over the actions, or one mask per dimension or part, to [A] bool."""
        # If both readings fit a nested mask, it is one mask per dimension.
        may_be_whole = not _is_nested(mask) or self.count != sum(self.sizes)
        if may_be_whole and not isinstance(mask, Mapping):
            flat = _flattened(mask)
            if flat.size == self.count:
                return flat
        by_choice = self._legal_choices(mask, "The action mask")
        if self.is_factored:
            return by_choice
        return np.logical_and.reduce(by_choice.take(self._combinations + self._firsts), 1)

    def _legal_choices(self, mask: Any, name: str) -> Array:
        """Convert a mask to one entry for each choice of each dimension. A Box needs none."""
        legal = np.ones(sum(self.sizes), bool)
        if mask is None:
            return legal
        if isinstance(mask, Mapping):
            if unknown := [key for key in mask if key not in (self.keys or ())]:
                raise RunError(
                    f"{name} has the key `{unknown[0]}`, and the action space has none such. "
                    "Give the mask the keys of the space."
                )
            return self._legal_in_parts([mask.get(key) for key in self.keys or ()], name)
        lengths = [_flattened(part).size for part in mask] if _is_nested(mask) else None
        discrete = tuple(
            n for n, is_box in zip(self.sizes, self._is_box, strict=True) if not is_box
        )
        if lengths and tuple(lengths) not in (self.sizes, discrete):
            if len(lengths) == len(self.parts):
                return self._legal_in_parts(mask, name)
            if len(lengths) == len(self.sizes) > 1:
                raise RunError(
                    f"{name} has parts of {lengths} entries, but the dimensions have "
                    f"{list(self.sizes)} choices. Give each dimension an entry for each choice."
                )
        flat = _flattened(mask)
        if flat.size not in (legal.size, sum(discrete)):
            raise RunError(f"{name} has {flat.size} entries, but {self._what_fits(flat.size)}.")
        legal[... if flat.size == legal.size else ~self._is_box.repeat(self.sizes)] = flat
        return legal

    def _legal_in_parts(self, masks: Any, name: str) -> Array:
        names = (f"{name} of `{key}`" for key in self.keys or range(len(self.parts)))
        return np.concatenate(list(map(Actions._legal_choices, self.parts, masks, names)))

    @cached_property
    def _is_box(self) -> Array:
        return np.array(list(map(bool, bins_by_dimension(self))))

    def _what_fits(self, entries: int) -> str:
        if len(self.sizes) == 1:
            return f"there are {self.count} actions. Give one entry per action"
        text = f"{len(self.sizes)} dimensions have {sum(self.sizes)} choices in all. "
        text += "Give one entry per choice, or one mask per dimension"
        if self.is_factored and entries == math.prod(self.sizes):
            text += ". For a mask over the combinations, set env.factored = false"
        return text


def _is_nested(mask: Any) -> bool:
    """Whether a mask is a tuple or list of masks, and not of numbers."""
    return isinstance(mask, tuple | list) and not all(
        np.isscalar(entry) or getattr(entry, "shape", None) == () for entry in mask[:1]
    )


def _flattened(mask: Any) -> Array:
    if mask is None:
        return np.zeros(0, bool)
    if isinstance(mask, Mapping) or _is_nested(mask):
        parts = mask.values() if isinstance(mask, Mapping) else mask
        return np.concatenate([np.zeros(0, bool), *map(_flattened, parts)])
    return np.ravel(mask).astype(bool)


def greedy_actions(q_values: Array, masks: Array | None) -> Array:
    """Choose the legal action of highest value from [..., A] Q-values. A tie goes to the first."""
    if masks is not None:
        q_values = np.where(masks, q_values, -np.inf)
    return q_values.argmax(-1)


def random_actions(rng: np.random.Generator, rows: int, actions: int, masks: Array | None) -> Array:
    """Choose a legal action uniformly at random for each row."""
    if masks is None:
        return (rng.random(rows) * actions).astype(np.int64)  # thrice as fast as rng.integers
    return greedy_actions(rng.random(masks.shape), masks)


def without_a_legal_choice(actions: Actions, masks: Array) -> Array:
    """Mark the columns of each head that has no legal choice. It broadcasts against the masks."""
    if not actions.is_factored:
        return ~np.logical_or.reduce(masks, -1, keepdims=True)
    return np.repeat(~masks.take(actions.heads, -1).any(-1), actions.sizes, -1)


def arrays_of(actions: Actions, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Actions]]:
    """Yield each space that is no Dict or Tuple, after the keys and indexes that lead to it."""
    if not actions.parts:
        yield path, actions
    for key, part in zip(actions.keys or range(len(actions.parts)), actions.parts, strict=True):
        yield from arrays_of(part, (*path, key))


def meanings(array: Actions) -> list[Array]:
    """Return what each dimension's choices stand for, in a space that is no Dict or Tuple."""
    ranges = [np.arange(n) + start for n, start in zip(array.sizes, array.starts, strict=True)]
    return [np.array(values, array.dtype) for values in array.bins or ranges]


def combinations(actions: Actions) -> Array:
    """Return the choices [A, D] that each action of a single head stands for."""
    places = [math.prod(actions.sizes[index + 1 :]) for index in range(len(actions.sizes))]
    return np.arange(actions.count)[:, None] // places % actions.sizes


def bins_by_dimension(actions: Actions) -> list[tuple[float, ...]]:
    """Return the bins of each dimension. A discrete one has none."""
    return [bins for _, own in arrays_of(actions) for bins in own.bins or [()] * len(own.sizes)]


def describe(actions: Actions) -> str:
    """Describe the actions in words. Spaces that one network can play get the same text."""
    word = "bins" if all(bins_by_dimension(actions)) else "choices"
    sizes = list(map(str, actions.sizes))
    if actions.is_factored:
        each = ", ".join(sizes[:1] if len(set(sizes)) == 1 else sizes)
        return f"{len(sizes)} action dimensions of {each} {word}"
    is_plain = not (actions.bins or actions.parts)
    return f"{actions.count} actions" + ("" if is_plain else f" ({' × '.join(sizes)} {word})")


def warn_of_other_meanings(trained: Actions, given: Actions, where: str) -> None:
    """Warn if equally many Q-values would stand for other bins or keys than in training."""
    before, now = ([(path, own.bins) for path, own in arrays_of(a)] for a in (trained, given))
    if before != now:
        warn(
            f"The actions of {where} have other bins or keys than the network was trained with, "
            "so its choices stand for other actions. Keep the bounds and env.action_range as they "
            "were, unless you mean that."
        )


def needs_format_2(actions: Actions) -> bool:
    """Whether a checkpoint or an ONNX file of format 1 cannot describe these actions."""
    return bool(actions.is_factored or actions.bins or actions.parts)


def actions_to_json(actions: Actions) -> dict[str, Any]:
    stored = asdict(actions)
    in_format_1 = {key: stored[key] for key in ("sizes", "starts", "shape", "dtype")}
    return stored if needs_format_2(actions) else in_format_1


def actions_from_json(stored: Mapping[str, Any]) -> Actions:
    return Actions(
        sizes=tuple(stored["sizes"]),
        starts=tuple(stored["starts"]),
        shape=tuple(stored["shape"]),
        dtype=stored["dtype"],
        bins=tuple(map(tuple, stored.get("bins", ()))),
        parts=tuple(map(actions_from_json, stored.get("parts", ()))),
        keys=tuple(stored["keys"]) if stored.get("keys") else None,
        is_factored=bool(stored.get("is_factored")),
    )
