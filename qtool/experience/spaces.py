"""An environment's spaces as qtool sees them: named arrays in, a numbered action out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from qtool.errors import InputError
from qtool.experience.actions import Actions
from qtool.experience.leaf import Leaf
from qtool.experience.records import Array

MASK_KEY = "action_mask"


@dataclass(frozen=True, kw_only=True)
class Spaces:
    """The leaves of an observation, and the actions."""

    leaves: tuple[Leaf, ...]
    actions: Actions
    mask_in_observation: bool = False
    """The observation is a Dict whose `action_mask` is a mask, and so not a leaf."""

    @classmethod
    def from_gymnasium(cls, observation_space: Any, action_space: Any) -> Self:
        # Gymnasium takes a fifth of a second to import, which `qtool --help` does without.
        from qtool.experience.gymnasium_spaces import actions_of, leaves_of

        has_mask = isinstance(observation_space, Mapping) and MASK_KEY in list(observation_space)
        leaves = tuple(leaves_of(observation_space, without=MASK_KEY))
        if not leaves or len({leaf.name for leaf in leaves}) < len(leaves):
            raise InputError(
                f"The observation space {observation_space} must have at least one part, "
                "and no two parts with the same dotted name."
            )
        return cls(leaves=leaves, actions=actions_of(action_space), mask_in_observation=has_mask)

    @property
    def frame_bytes(self) -> int:
        """Of one observation, as it is stored."""
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.leaves)

    def read(self, observation: Any) -> list[Array]:
        """The leaves of one raw observation."""
        return [leaf.read(observation) for leaf in self.leaves]

    def read_mask(self, observation: Any, info: Mapping[str, Any]) -> Array | None:
        """[A] bool: the legal actions, if the observation or the `info` says."""
        mask = observation[MASK_KEY] if self.mask_in_observation else info.get(MASK_KEY)
        return None if mask is None else self.actions.read_mask(mask)

    def stack(self, observations: Sequence[Sequence[Array]]) -> dict[str, Array]:
        """Frames with a leading axis [n], from n results of `read`."""
        if len(observations) == 1:  # a view, where a copy would take as long as a step does
            return {leaf.name: a[None] for leaf, a in zip(self.leaves, *observations, strict=True)}
        return {
            leaf.name: np.array([leaves[index] for leaves in observations])
            for index, leaf in enumerate(self.leaves)
        }

    def describe(self) -> str:
        """All that a network depends on, and so equal for spaces that one network can play."""
        parts = (
            leaf.name
            + (f" {leaf.shape}" if leaf.shape else "")
            + (f" from {leaf.low} to {leaf.high}" if leaf.categorical else f" {leaf.dtype}")
            for leaf in self.leaves
        )
        return f"{', '.join(parts)} and {self.actions.count} actions"


def spaces_to_json(spaces: Spaces) -> dict[str, Any]:
    return asdict(spaces)


def spaces_from_json(stored: Mapping[str, Any]) -> Spaces:
    def with_tuples(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
        return {**fields, **{name: tuple(fields[name]) for name in names}}

    return Spaces(
        leaves=tuple(Leaf(**with_tuples(leaf, "path", "shape")) for leaf in stored["leaves"]),
        actions=Actions(**with_tuples(stored["actions"], "sizes", "starts", "shape")),
        mask_in_observation=stored["mask_in_observation"],
    )
