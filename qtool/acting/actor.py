"""The actor, which turns observations into actions, and the policies that it can follow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from qtool.experience.actions import Actions
from qtool.experience.records import Array, Observations, State, Steps, View
from qtool.experience.recurrence import RecurrentQ
from qtool.experience.spaces import Leaf, Spaces
from qtool.plugin.base import QFunction

Policy = Callable[[View, QFunction], Array]
"""Chooses an action for each environment in the view. It may call the Q-function."""


class Actor:
    """Keeps the frame stack and the hidden state, and lets a policy choose from the Q-values."""

    def __init__(
        self,
        spaces: Spaces,
        q: QFunction,
        policy: Policy,
        *,
        count: int = 1,
        history: int = 1,
        mask_no_ops: bool = False,
    ) -> None:
        self.spaces, self.count = spaces, count
        self.frame_stack = FrameStack(spaces.leaves, count=count, length=history)
        self._no_ops = NoOpMask(spaces, count) if mask_no_ops else None
        self.hidden_states = HiddenStates(q, count) if isinstance(q, RecurrentQ) else None
        self._q, self._policy = q, policy
        self._is_plain = history == 1 and not (self._no_ops or self.hidden_states)

    @classmethod
    def random(cls, spaces: Spaces, rng: np.random.Generator, *, count: int = 1) -> Self:
        """Make an actor that takes random legal actions."""
        return cls(spaces, no_network, random_policy(spaces, rng), count=count)

    def act(self, view: View) -> Array:
        """Add the view to the frame stack, and return an action for each of its environments."""
        if self._is_plain:
            return self._policy(view, self._q)
        view = self.frame_stack.push(self._no_ops.apply(view) if self._no_ops else view)
        if self.hidden_states:
            actions = self.hidden_states.act(view, self._policy)
        else:
            actions = self._policy(view, self._q)
        if self._no_ops:
            self._no_ops.note(view.copies, actions)
        return actions

    def q_values(self, view: View) -> Array:
        """Return the Q-values that `act` would choose from, and change nothing."""
        view = self.frame_stack.peek(view)
        return self._q(self.hidden_states.peek(view) if self.hidden_states else view.observations)

    def get_state(self) -> State:
        no_ops = {"no_ops": self._no_ops.get_state()} if self._no_ops else {}
        hidden = {"hidden_states": self.hidden_states.get_state()} if self.hidden_states else {}
        return {"frame_stack": self.frame_stack.get_state(), **no_ops, **hidden}

    def set_state(self, state: State) -> None:
        self.frame_stack.set_state(state["frame_stack"])
        if self._no_ops and "no_ops" in state:
            self._no_ops.set_state(state["no_ops"])
        if self.hidden_states:
            self.hidden_states.set_state(state["hidden_states"])


def no_network(observations: Observations) -> Array:
    raise NotImplementedError("A random policy must not ask for Q-values.")


def random_policy(spaces: Spaces, rng: np.random.Generator) -> Policy:
    return lambda view, q: spaces.actions.random(rng, len(view.copies), view.observations.masks)


def greedy_policy(
    actions: Actions, epsilon: float = 0.0, rng: np.random.Generator | None = None
) -> Policy:
    """Take the best legal action, or with probability ε a random one.

    `EpsilonGreedy` draws its random numbers in another order, to skip the network when it
    explores. Sharing the code would change the results of existing seeds.
    """

    def choose(view: View, q: QFunction) -> Array:
        q_values, masks = q(view.observations), view.observations.masks
        greedy = actions.greedy(q_values, masks)
        if rng is None or not epsilon:
            return greedy
        random = actions.random(rng, len(q_values), masks)
        return np.where(rng.random(greedy.shape) < epsilon, random, greedy)

    return choose


class FrameStack:
    """The latest frames of each environment, oldest first, padded with its episode's first."""

    def __init__(self, leaves: Sequence[Leaf], *, count: int, length: int) -> None:
        self._stacks = {
            leaf.name: np.zeros((count, length, *leaf.shape), leaf.dtype)
            for leaf in leaves
            if length > 1
        }
        self._all = np.arange(count)
        self._is_shared = False
        """A view has the arrays of `_stacks` themselves, so they must not be written to."""

    def push(self, view: View) -> View:
        """Return what `peek` does, and keep the new frames."""
        if not self._stacks:
            return view
        stacked = self.peek(view)
        if self._has_all(view):
            self._stacks, self._is_shared = dict(stacked.observations.frames), True
            return stacked
        if self._is_shared:
            self.set_state(self._stacks)
        for name, stacks in self._stacks.items():
            stacks[view.copies] = stacked.observations.frames[name]
        return stacked

    def peek(self, view: View) -> View:
        """Return the view as the network takes it: with [n, H, ...] frames if H is above 1."""
        if not self._stacks:
            return view
        frames, rows = {}, slice(None) if self._has_all(view) else view.copies
        for name, stacks in self._stacks.items():
            newest = view.observations.frames[name][:, None]
            frames[name] = stacked = np.concatenate([stacks[rows, 1:], newest], axis=1)
            if view.first.any():
                stacked[view.first] = newest[view.first]
        observations = Observations(frames=frames, masks=view.observations.masks)
        return View(copies=view.copies, observations=observations, first=view.first)

    def _has_all(self, view: View) -> bool:
        return view.copies.tobytes() == self._all.tobytes()

    def get_state(self) -> State:
        return dict(self._stacks)

    def set_state(self, state: State) -> None:
        self._stacks = {name: np.array(state[name], a.dtype) for name, a in self._stacks.items()}
        self._is_shared = False


class HiddenStates:
    """Each environment's hidden state, previous action and previous reward."""

    def __init__(self, q: RecurrentQ, count: int) -> None:
        self._q, self._inputs = q, q.inputs
        self._at_the_start = q.inputs.at_the_start(1)
        self._used, self._next = q.inputs.at_the_start(count), q.inputs.at_the_start(count)
        """The network's inputs at each environment's latest action, and at its next one."""

    def peek(self, view: View) -> Observations:
        """Return the view's observations with their `memory`."""
        seen = _with_memory(view.observations, self._next, view.copies)
        if seen.memory and any(view.first.tolist()):
            for name, values in seen.memory.items():
                values[view.first] = self._at_the_start[name]
        return seen

    def act(self, view: View, policy: Policy) -> Array:
        """Advance the hidden states, even if the policy explores and asks for no Q-values."""
        copies, seen = view.copies, self.peek(view)
        q_values, state = self._q.step(seen)
        view = View(copies=copies, observations=seen, first=view.first)
        actions = policy(view, lambda asked: q_values if asked is seen else self._q(asked))
        for name, values in (seen.memory or {}).items():
            self._used[name][copies] = values
        self._next[self._inputs.hidden_state.name][copies] = state
        if self._inputs.previous_action:
            self._next[self._inputs.previous_action.name][copies] = actions
        return actions

    def note_rewards(self, copies: Array, rewards: Array) -> None:
        if self._inputs.previous_reward:
            self._next[self._inputs.previous_reward.name][copies] = rewards

    def complete(self, steps: Steps) -> Steps:
        """Note the steps' rewards, and give their observations the `memory` to store."""
        self.note_rewards(steps.copies, steps.rewards)
        return replace(
            steps,
            observations=_with_memory(steps.observations, self._used, steps.copies),
            next_observations=_with_memory(steps.next_observations, self._next, steps.copies),
        )

    def get_state(self) -> State:
        return {"used": dict(self._used), "next": dict(self._next)}

    def set_state(self, state: State) -> None:
        for name in self._next:
            self._used[name][...], self._next[name][...] = state["used"][name], state["next"][name]


def _with_memory(seen: Observations, memory: dict[str, Array], copies: Array) -> Observations:
    own = {name: values.take(copies, 0) for name, values in memory.items()}
    return Observations(frames=seen.frames, masks=seen.masks, memory=own)


class NoOpMask:
    """Masks the actions that each environment has taken since its observation last changed."""

    def __init__(self, spaces: Spaces, count: int) -> None:
        self._frames = {
            leaf.name: np.zeros((count, *leaf.shape), leaf.dtype) for leaf in spaces.leaves
        }
        self._tried = np.zeros((count, spaces.actions.count), bool)

    def apply(self, view: View) -> View:
        """Return the view with those actions masked. Once all are tried, they are allowed again."""
        copies, seen, is_same = view.copies, view.observations, ~view.first
        for name, frames in self._frames.items():
            is_same &= (frames[copies] == seen.frames[name]).reshape(len(copies), -1).all(axis=1)
            frames[copies] = seen.frames[name]
        tried = self._tried[copies] & is_same[:, None]
        legal = np.ones_like(tried) if seen.masks is None else seen.masks
        tried &= (legal & ~tried).any(axis=1, keepdims=True)
        self._tried[copies] = tried
        observations = Observations(frames=seen.frames, masks=legal & ~tried)
        return View(copies=copies, observations=observations, first=view.first)

    def note(self, copies: Array, actions: Array) -> None:
        self._tried[copies, actions] = True

    def get_state(self) -> State:
        return {"frames": dict(self._frames), "tried": self._tried}

    def set_state(self, state: State) -> None:
        self._tried[...] = state["tried"]
        for name, frames in self._frames.items():
            frames[...] = state["frames"][name]
