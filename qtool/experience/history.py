"""The last few frames of each copy, for acting."""

from collections.abc import Sequence

import numpy as np

from qtool.experience.leaf import Leaf
from qtool.experience.records import Observations, State, View


class History:
    """Stacks frames oldest first, repeating an episode's first frame until there are enough."""

    def __init__(self, leaves: Sequence[Leaf], *, count: int, length: int) -> None:
        self._stacks = {
            leaf.name: np.zeros((count, length, *leaf.shape), leaf.dtype)
            for leaf in leaves
            if length > 1
        }

    def push(self, view: View) -> View:
        """Like `peek`, and remember the frames."""
        if not self._stacks:
            return view
        stacked = self.peek(view)
        for name, stacks in self._stacks.items():
            stacks[view.copies] = stacked.observations.frames[name]
        return stacked

    def peek(self, view: View) -> View:
        """The view as the network sees it: with [n, H, ...] frames where H is above 1."""
        if not self._stacks:
            return view
        frames = {}
        for name, stacks in self._stacks.items():
            newest = view.observations.frames[name][:, None]
            stacked = np.concatenate([stacks[view.copies, 1:], newest], axis=1)
            stacked[view.first] = newest[view.first]
            frames[name] = stacked
        observations = Observations(frames=frames, masks=view.observations.masks)
        return View(copies=view.copies, observations=observations, first=view.first)

    def get_state(self) -> State:
        return dict(self._stacks)

    def set_state(self, state: State) -> None:
        for name, stacks in self._stacks.items():
            stacks[...] = state[name]
