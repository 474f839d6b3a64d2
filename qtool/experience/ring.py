"""The ring buffer that stores the steps for every replay plugin."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from qtool.errors import RunError
from qtool.experience.records import Array, Batch, Observations, State, Steps
from qtool.experience.recurrence import MemoryInputs
from qtool.experience.spaces import Spaces

FAILURE, SUCCESS = 1, 2
_MANY_ROWS = 256
_INT64 = np.dtype(np.int64)
_TAKE: Any = np.ndarray.take
_ITEM: Any = np.ndarray.item


class Ring:
    """The replay buffer's storage: the latest steps in preallocated arrays, each frame once.

    A slot is an index into the arrays. It holds a frame and, where `is_step` is true, the action
    and reward that followed. Slot s belongs to parallel environment s % N, whose next frame is in
    `shift(s, 1)`. Each environment has its own cursor, so one may skip steps.

    A truncated episode leaves its final frame in a slot that is no step, to bootstrap from. A
    terminated one needs no final frame, so the next episode's first frame takes that slot.

    A position is a slot's index before it wraps around at `size`, so positions are in time order.
    """

    def __init__(
        self,
        spaces: Spaces,
        *,
        capacity: int,
        count: int,
        history: int,
        masked: bool,
        memory: MemoryInputs | None = None,
    ) -> None:
        self.count = count
        self.history = history
        self.size = count * (-(-capacity // count) + history)
        """The number of slots: the capacity, plus a frame stack's worth for each environment."""
        self._count, self._size = np.array(count), np.array(self.size)  # quicker in arithmetic
        self.frames = {
            leaf.name: np.zeros((self.size, *leaf.shape), leaf.dtype) for leaf in spaces.leaves
        }
        self.masks = np.zeros((self.size, spaces.actions.count), bool) if masked else None
        self.actions = np.zeros((self.size, *spaces.actions.choice_shape), np.int32)
        self.rewards = np.zeros(self.size, np.float32)
        """The rewards for learning, after any scaling, clipping or bonus."""
        self.terminal = np.zeros(self.size, bool)
        self.signs: Array | None = None
        """In self-play: −1 where the other player moves next, and else 1."""
        self._outcomes = np.zeros(self.size, np.uint8)
        """SUCCESS where a successful episode ends, FAILURE at any other terminal step, else 0."""
        self.is_step = np.zeros(self.size, bool)
        """The slot holds a step whose stacked frames and next frame are all still stored."""
        self.depth = np.zeros(self.size, np.int32)
        """How many frames of its episode came before the slot's."""
        self.cursors = np.arange(count)
        """[N]: the position of each environment's newest frame."""
        self._newest_is_needed = np.zeros(count, bool)
        self._memory = memory.at_the_start(self.size) if memory else {}
        self._state_name = memory and memory.hidden_state.name
        self._extras: dict[str, Array] = {}
        self._take_from_device: Callable[[Array], dict[str, Any]] | None = None

    def add(self, steps: Steps) -> None:
        if steps.extras or self._extras:
            self._allocate_or_check_extras(steps.extras or {})
        if 1 in steps.first.tobytes():  # quicker than `any`
            self._begin_episodes(steps)
        # One row is handled as Python's numbers, at a fraction of the cost of arrays.
        copies: Any = steps.copies
        rows: Any = ...
        actions, rewards, terminal = steps.actions, steps.learning_rewards, steps.terminal
        if len(copies) == 1:
            rows, pick, copies, actions = 0, _ITEM, copies.item(), actions[0]
            rewards, terminal, outcomes = rewards.item(), terminal.item(), terminal.item()
        else:  # assigning by index is several times as slow if it must also convert
            pick, actions, rewards = _TAKE, actions.astype(np.int32), rewards.astype(np.float32)
            outcomes = terminal.astype(np.uint8)
        cursors = pick(self.cursors, copies)
        slots = cursors % self.size
        self.actions[slots], self.rewards[slots] = actions, rewards
        self.terminal[slots], self._outcomes[slots] = terminal, outcomes
        if steps.changes_player is not None:
            if self.signs is None:
                self.signs = np.ones(self.size, np.int8)
            self.signs[slots] = 1 - 2 * steps.changes_player[rows]
        if steps.successes is not None:
            self._outcomes[self.cursors[steps.copies[steps.successes]] % self.size] = SUCCESS
        if steps.extras:
            for name, values in steps.extras.items():
                self._extras[name][slots] = values[rows]
        self.is_step[slots] = True
        following = self._advance(copies, cursors)
        self._write(following, steps.next_observations, rows)
        self.depth[following] = pick(self.depth, slots) + 1
        self._newest_is_needed[copies] = terminal ^ True

    def _allocate_or_check_extras(self, extras: dict[str, Array]) -> None:
        if not self._extras and self.cursors.max() < self.count:
            self._extras = {
                n: np.zeros((self.size, *a.shape[1:]), a.dtype) for n, a in extras.items()
            }
        if _layout(extras) != _layout(self._extras):
            raise RunError(
                f"A step's `extras` are {_layout(extras)}, but the first step's were "
                f"{_layout(self._extras)}. Give the same names, shapes and dtypes at every step."
            )

    def _begin_episodes(self, steps: Steps) -> None:
        (rows,) = steps.first.nonzero()
        copies = steps.copies.take(rows)
        cut_short = copies[self._newest_is_needed[copies]]
        if cut_short.size:
            self._advance(cut_short, self.cursors[cut_short])
        slots = self.cursors[copies] % self.size
        self._write(slots, steps.observations, rows)
        self.depth[slots] = 0

    def _advance(self, copies: Array, cursors: Array) -> Array:
        """Move the cursors on by one slot, and drop the oldest step, whose frames began there."""
        self.cursors[copies] = cursors = cursors + self.count
        dropped = following = cursors % self.size
        if self.history > 1:
            dropped = self.shift(following, self.history - 1)
        self.is_step[dropped] = False
        return following

    def _write(self, slots: Array | slice, observations: Observations, rows: Any) -> None:
        for name, frames in self.frames.items():
            new = observations.frames[name][rows]
            if rows is ... and frames.ndim == 2 and len(new) > _MANY_ROWS:
                # NumPy copies short rows several times as fast if each is one element.
                row = f"V{frames.strides[0]}"
                frames, new = frames.view(row), np.ascontiguousarray(new, frames.dtype).view(row)
                frames, new = frames.ravel(), new.ravel()
            frames[slots] = new
        if self.masks is not None and observations.masks is not None:
            self.masks[slots] = observations.masks[rows]
        if observations.memory:
            for name, stored in self._memory.items():
                stored[slots] = observations.memory[name][rows]

    def __len__(self) -> int:
        """The number of steps stored."""
        return int(np.count_nonzero(self.is_step[: self._used]))

    @property
    def is_on_device(self) -> bool:
        """Whether a GPU keeps a copy of the frames, so that `observations` returns GPU arrays."""
        return self._take_from_device is not None

    @property
    def _used(self) -> int:
        """The number of slots at the start of the arrays that may have held a step."""
        newest = self.cursors.item(0)
        if self.count > 1 and newest < self.size:
            newest = int(self.cursors.max())
        return min(newest, self.size)

    @property
    def oldest(self) -> Array:
        """[N]: the position of each environment's oldest step that may still be stored."""
        first = np.arange(self.count)
        return np.maximum(self.cursors + self.history * self.count - self.size, first)

    def between(self, starts: Array, ends: Array) -> Array:
        """Return each environment's slots from a start position up to, not including, an end."""
        positions = starts[:, None] + np.arange(0, (ends - starts).max(), self.count)
        return positions[positions < ends[:, None]] % self.size

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """Sample slots of stored steps uniformly, with replacement, as an array of this shape."""
        wanted, used = math.prod(shape), self._used
        shares = rng.random(wanted + wanted // 8 + 8)
        shares *= float(used)
        slots = drawn = shares.astype(_INT64)
        if 0 in (is_step := self.is_step.take(drawn)).tobytes():
            slots = drawn[is_step]
        while len(slots) < wanted:
            more = rng.integers(used, size=len(drawn))
            slots = np.concatenate([slots, more[self.is_step[more]]])
        return slots[:wanted].reshape(shape)

    def shift(self, slots: Array, steps: int | Array) -> Array:
        """Return the slots that many steps later in the same environments."""
        return (slots + steps * self.count) % self.size

    def continues(self, slots: Array) -> Array:
        """Return whether each step is followed by a stored step of the same episode."""
        return self.is_step.take(self.shift(slots, 1)) & ~self.terminal.take(slots)

    def gammas(self, slots: Array, gamma: float) -> Any:
        """Return γ, which in self-play is −γ for each step after which the other player moves."""
        return gamma if self.signs is None else gamma * self.signs.take(slots)

    def observations(self, slots: Array) -> Observations:
        """Return the observations at these slots, with an axis of stacked frames if H > 1."""
        seen = self._frames_and_masks(slots)
        if self._memory:
            seen.memory = {name: array.take(slots, 0) for name, array in self._memory.items()}
        return seen

    def _frames_and_masks(self, slots: Array) -> Observations:
        frames, frame_slots = {}, slots
        if self.history > 1:
            back = np.minimum(np.arange(self.history)[::-1], self.depth[slots][..., None])
            frame_slots = self.shift(slots[..., None], -back)
        if self._take_from_device:
            frames = self._take_from_device(frame_slots)
        else:
            for name, array in self.frames.items():
                frames[name] = array.take(frame_slots, 0)
        masks = None if self.masks is None else self.masks.take(slots, 0)
        return Observations(frames=frames, masks=masks)

    def extras(self, slots: Array) -> dict[str, Array] | None:
        """Return the `extras` of the steps in these slots, or None if the steps had none."""
        if not self._extras:
            return None
        return {name: array.take(slots, 0) for name, array in self._extras.items()}

    def transitions(self, slots: Array, *, gamma: float, n_step: int = 1) -> Batch:
        """Build n-step transitions from these slots, cut at an episode's end or the newest step.

        With m ≤ n steps taken: reward = Σ_{i<m} γ^i·r_i, and discount = γ^m, or 0 if terminal.
        In self-play, each γ has its step's sign.
        """
        rewards, discounts, last = self._n_step_returns(slots, gamma, n_step)
        return Batch(
            observations=self.observations(slots),
            actions=self.actions.take(slots, 0),
            rewards=rewards,
            discounts=discounts,
            successors=self.observations((last + self._count) % self._size),
            extras=self.extras(slots),
        )

    def sequences(
        self, starts: Array, *, length: int, burn_in: int = 0, gamma: float, n_step: int = 1
    ) -> tuple[Array, Batch]:
        """Build a sequence from each of [K, B] positions. Return its steps' slots, and the batch.

        A sequence runs on into the environment's next episodes. `actions`, `weights`, `rewards`,
        `discounts` and `lookahead` are [K, B, length], with weight 0 where a slot holds no step.
        No return reaches past its sequence. `observations` and `first` also have the burn-in before
        those and one more after them, but of the hidden states only the earliest is there.
        A start is moved forward if it, or its burn-in, is no longer stored.
        """
        lanes = starts % self.count
        earliest = np.maximum(starts - burn_in * self.count, self.oldest[lanes])
        positions = earliest[..., None] + np.arange(burn_in + length + 1) * self.count
        seen = np.minimum(positions, self.cursors[lanes][..., None]) % self.size
        slots = seen[..., burn_in:-1]
        rewards, discounts, last = self._n_step_returns(
            slots, gamma, min(n_step, length), ends=slots[..., -1:]
        )
        observations = self._frames_and_masks(seen)
        observations.memory = {
            name: array.take(seen[..., :1] if name == self._state_name else seen, 0)
            for name, array in self._memory.items()
        }
        return slots, Batch(
            observations=observations,
            actions=self.actions.take(slots, 0),
            weights=self.is_step.take(slots).astype(np.float32),
            rewards=rewards,
            discounts=discounts,
            extras=self.extras(slots),
            first=self.depth.take(seen) == 0,
            lookahead=(last - slots) % self.size // self.count + 1,
        )

    def positions(self, slots: Array) -> Array:
        """Return the positions of the steps that these slots now hold."""
        oldest = self.oldest[slots % self.count]
        return oldest + (slots - oldest) % self.size

    def _n_step_returns(
        self, slots: Array, gamma: float, n_step: int, ends: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Return the rewards, the discounts and the last slots summed, which stop at `ends`."""
        last = slots
        rewards = self.rewards.take(slots)
        if n_step == 1 and self.signs is None and isinstance(gamma, float):
            return rewards, _gamma_and_zero(gamma).take(self.terminal.take(slots)), last
        discounts = np.empty(slots.shape, np.float32)
        discounts[...] = self.gammas(slots, gamma)
        for _ in range(n_step - 1):
            going_on = self.continues(last)
            if ends is not None:
                going_on &= (last != ends) & self.is_step.take(last)
            last = self.shift(last, going_on)
            rewards = rewards + going_on * discounts * self.rewards.take(last)
            np.multiply(discounts, self.gammas(last, gamma), discounts, where=going_on)
        discounts[self.terminal.take(last)] = 0
        return rewards, discounts, last

    def get_state(self) -> State:
        """Return the arrays themselves, as there may be no memory for a copy of a large buffer."""
        return {
            **{f"frames.{name}": frames for name, frames in self.frames.items()},
            **({} if self.masks is None else {"masks": self.masks}),
            **({} if self.signs is None else {"signs": self.signs}),
            **{f"memory.{name}": values for name, values in self._memory.items()},
            **{f"extras.{name}": values for name, values in self._extras.items()},
            "actions": self.actions,
            "rewards": self.rewards,
            "terminal": self.terminal,
            "outcomes": self._outcomes,
            "is_step": self.is_step,
            "depth": self.depth,
            "cursors": self.cursors,
            "newest_is_needed": self._newest_is_needed,
        }

    def set_state(self, state: State) -> None:
        self._extras = {
            key.removeprefix("extras."): np.empty_like(values)
            for key, values in state.items()
            if key.startswith("extras.")
        }
        self.signs = np.empty_like(state["signs"]) if "signs" in state else None
        state = {"masks": True} | state  # a run may be resumed with masks that it began without
        for name, array in self.get_state().items():
            array[...] = state[name]


def append_episode(
    ring: Ring, observations: Observations, actions: Array, rewards: Array, terminal: Array
) -> int:
    """Store T steps and their T + 1 observations at once, and return their first slot.

    The ring must be of one environment, and have room. Without masks, every action is legal.
    """
    start = int(ring.cursors[0]) + int(ring._newest_is_needed[0])
    end = start + len(actions)
    if ring.masks is not None:
        ring.masks[start : end + 1] = True
    ring._write(slice(start, end + 1), observations, ...)
    ring.actions[start:end], ring.rewards[start:end] = actions, rewards
    ring.terminal[start:end], ring.is_step[start:end] = terminal, True
    ring.depth[start : end + 1] = np.arange(len(actions) + 1)
    ring.cursors[0], ring._newest_is_needed[0] = end, not terminal[-1]
    return start


def hidden_states_in(ring: Ring) -> Array:
    """Return the array in which a ring with memory keeps each slot's hidden state."""
    assert ring._state_name
    return ring._memory[ring._state_name]


def gather_frames_with(ring: Ring, take: Callable[[Array], dict[str, Any]]) -> None:
    """Make the ring read the frames of some slots through `take`, from a copy on a GPU."""
    ring._take_from_device = take


@lru_cache(maxsize=8)
def _gamma_and_zero(gamma: float) -> Array:
    return np.array([gamma, 0], np.float32)


def _layout(arrays: dict[str, Array]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape[1:])}" for name, array in arrays.items()}
