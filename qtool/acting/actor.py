"""The actor, which turns observations into actions, and the policies that it can follow."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from qtool.experience.records import Array, Observations, State, View
from qtool.experience.spaces import Leaf, Spaces, greedy_actions, random_actions
from qtool.plugin.base import QFunction

Policy = Callable[[View, QFunction], Array]
"""Chooses an action for each environment in the view. It may call the Q-function."""


class Actor:
    """Stacks the latest frames, and lets a policy choose actions from the network's Q-values."""

    def __init__(
        self, spaces: Spaces, q: QFunction, policy: Policy, *, count: int = 1, history: int = 1
    ) -> None:
        self.spaces, self.count = spaces, count
        self.frame_stack = FrameStack(spaces.leaves, count=count, length=history)
        self._q, self._policy = q, policy

    @classmethod
    def random(cls, spaces: Spaces, rng: np.random.Generator, *, count: int = 1) -> Self:
        """Make an actor that takes random legal actions."""
        return cls(spaces, no_network, random_policy(spaces, rng), count=count)

    def act(self, view: View) -> Array:
        """Add the view to the frame stack, and return an action for each of its environments."""
        return self._policy(self.frame_stack.push(view), self._q)

    def q_values(self, view: View) -> Array:
        """Return the Q-values that `act` would choose from, without changing the frame stack."""
        return self._q(self.frame_stack.peek(view).observations)


def no_network(observations: Observations) -> Array:
    raise NotImplementedError("A random policy must not ask for Q-values.")


def random_policy(spaces: Spaces, rng: np.random.Generator) -> Policy:
    actions = spaces.actions.count
    return lambda view, q: random_actions(rng, len(view.copies), actions, view.observations.masks)


def greedy_policy(epsilon: float = 0.0, rng: np.random.Generator | None = None) -> Policy:
    """Take the best legal action, or with probability ε a random one.

    `EpsilonGreedy` draws its random numbers in another order, to skip the network when it
    explores. Sharing the code would change the results of existing seeds.
    """

    def choose(view: View, q: QFunction) -> Array:
        q_values, masks = q(view.observations), view.observations.masks
        greedy = greedy_actions(q_values, masks)
        if rng is None or not epsilon:
            return greedy
        random = random_actions(rng, len(q_values), q_values.shape[1], masks)
        return np.where(rng.random(len(greedy)) < epsilon, random, greedy)

    return choose


class FrameStack:
    """The latest frames of each environment, oldest first, padded with its episode's first."""

    def __init__(self, leaves: Sequence[Leaf], *, count: int, length: int) -> None:
        self._stacks = {
            leaf.name: np.zeros((count, length, *leaf.shape), leaf.dtype)
            for leaf in leaves
            if length > 1
        }

    def push(self, view: View) -> View:
        """Return what `peek` does, and keep the new frames."""
        if not self._stacks:
            return view
        stacked = self.peek(view)
        for name, stacks in self._stacks.items():
            stacks[view.copies] = stacked.observations.frames[name]
        return stacked

    def peek(self, view: View) -> View:
        """Return the view as the network takes it: with [n, H, ...] frames if H is above 1."""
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
