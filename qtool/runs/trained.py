"""A trained agent that acts on raw observations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from qtool.acting.actor import Actor, greedy_policy
from qtool.backend import choose_backend, prepare_for_keras, start_keras
from qtool.errors import InputError, RunError, warn
from qtool.experience.actions import without_a_legal_choice
from qtool.experience.recurrence import RecurrentQ
from qtool.experience.spaces import MASK_KEY, stacked
from qtool.plugin import Array, Leaf, Observations, QFunction, Setup, Spaces, View
from qtool.runs import checkpoint
from qtool.runs.loading import import_own_layers, load_model


def open_q_function(path: Path, backend: str | None) -> QFunction:
    """Load a checkpoint, and return the fastest function for its Q-values."""
    start_keras(choose_backend(backend))
    from qtool.learner.forward import q_function_of

    return q_function_of(load_model(path), checkpoint.read_description(path).memory)


class TrainedAgent:
    """Acts greedily on a raw observation, or on a batch of them. `qtool.load` makes one.

    A batch has a leading axis, as from a vector environment, or is a list of observations.
    """

    def __init__(self, path: Path, backend: str | None = None, *, trust: bool = False) -> None:
        def consent(risks: list[str]) -> None:
            if not trust:
                raise InputError(
                    f"Opening {path} would {risks[0]}. If you trust it, pass trust=True."
                )

        stored = checkpoint.read_description(path)
        prepare_for_keras(choose_backend(backend))
        import_own_layers(path, stored.recipe, consent, moved={})
        q = open_q_function(path, backend)
        self._prepare(stored.spaces, q, stored.history, stored.masked, stored.recipe.get("env", {}))

    def _prepare(
        self, spaces: Spaces, q: QFunction, history: int, masked: bool, env: Mapping[str, Any]
    ) -> None:
        self._spaces, self._history, self._env, self._expects_a_mask = spaces, history, env, masked
        self._memory = q.inputs if isinstance(q, RecurrentQ) else None
        self._new_actor = partial(
            Actor,
            spaces,
            q,
            greedy_policy(spaces.actions),
            history=history,
            mask_no_ops=env.get("mask_no_ops", False),
        )
        self._actor, self._first = self._new_actor(), np.ones(1, bool)
        named = env.get("action_mask", True)
        self._mask_keys = [named] if isinstance(named, str) else [MASK_KEY] * bool(named)
        self._is_by_convention = masked and named is True

    def reset(self, done: Any = None) -> None:
        """Begin a new episode, which empties the frame stack and the memory.

        With batches, `done` has a boolean for each row: whether its next observation is a first.
        """
        if done is None:
            self._first[:] = True
        elif np.size(done) != len(self._first):
            raise InputError(f"`done` needs a boolean for each of the {len(self._first)} rows.")
        else:
            self._first |= np.ravel(done).astype(bool)

    def act(self, observation: Any, mask: Any = None, *, reward: Any = None) -> Any:
        """Return the best legal action, as `env.step` takes it, and remember the observation.

        Pass `info["action_mask"]` or `env.action_masks()` as the mask. One in a Dict observation
        is found by itself. A batch takes a mask for each row, and stacks the actions as a vector
        environment takes them.

        An agent with memory assumes that its previous action was taken. If `network.memory_inputs`
        has "reward", pass the `reward` that came with the observation, unless that is a first.
        """
        frames, rows = self._read(observation)
        masks = self._masks(self._mask_in(observation) if mask is None else mask, rows)
        if (count := rows or 1) != len(self._first):
            if (self._history > 1 or self._memory) and not self._first.all():
                raise InputError(
                    f"The {'memory' if self._memory else 'frame stack'} holds {len(self._first)} "
                    f"episodes, and the batch has {count}. Keep each episode in its row, or call "
                    "`reset` first."
                )
            self._actor, self._first = self._new_actor(count=count), np.ones(count, bool)
        self._note(reward, self._actor, self._first)
        numbers = self._actor.act(_view(frames, masks, self._first)).tolist()
        self._first = np.zeros(count, bool)
        actions = list(map(self._spaces.actions.decode, numbers))
        return stacked(actions) if rows else actions[0]

    def q_values(self, observation: Any, *, unscaled: bool = False, reward: Any = None) -> Array:
        """Return the unmasked Q-values that `act` would choose from, and remember nothing.

        With factored heads there is one for each choice of each dimension in turn. They are in
        the units of the rewards for learning. `unscaled` undoes `env.reward_scale`.
        """
        frames, rows = self._read(observation)
        actor, first = self._actor, self._first
        if (count := rows or 1) != len(first):
            actor, first = self._new_actor(count=count), np.ones(count, bool)
        self._note(reward, actor, first)
        values = actor.q_values(_view(frames, None, first))
        if unscaled:
            if others := [key for key in ("reward_clip", "action_cost") if self._env.get(key)]:
                warn(f"The Q-values were learned with env.{others[0]}, which cannot be undone.")
            values = values / self._env.get("reward_scale", 1)
        return values if rows else values[0]

    def _note(self, reward: Any, actor: Actor, first: Array) -> None:
        """Give the previous reward to an actor that takes it."""
        takes_it = self._memory and self._memory.previous_reward
        if not (takes_it and actor.hidden_states) or first.all():
            return
        with suppress(TypeError, ValueError):
            rewards = np.reshape(reward, len(first))
            if np.isfinite(rewards).all():
                actor.hidden_states.note_rewards(np.arange(len(first)), rewards)
                return
        wanted = "a finite number" + f" for each of the {len(first)} rows" * (len(first) > 1)
        raise InputError(
            f"This agent takes the previous reward as an input. Pass `reward=`, {wanted}, from "
            "the step that gave the observation. At a new episode, call `reset` first."
        )

    def _read(self, observation: Any) -> tuple[dict[str, Array], int]:
        """Return the frames, [n, ...], and the number of rows of a batch, or 0 if it is none."""
        spaces = self._spaces
        leaves = spaces.leaves
        if getattr(observation, "shape", ())[:1] == (0,):
            raise InputError("The batch is empty. Pass at least one observation.")
        try:
            if _is_a_list_of_observations(leaves, observation):
                frames, rows = spaces.stack(list(map(spaces.read, observation))), len(observation)
            elif rows := _rows_of_arrays(leaves, observation):
                frames = {leaf.name: _batched(leaf, rows).read(observation) for leaf in leaves}
            else:
                frames = spaces.stack([spaces.read(observation)])
        except RunError as error:
            raise InputError(str(error)) from None
        for name, values in frames.items():
            if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
                raise InputError(
                    f"`{name}` holds {values[~is_finite][0]}, from which no action follows. "
                    "Pass finite numbers only, as in training."
                )
        return frames, rows

    def _mask_in(self, observation: Any) -> Any:
        if isinstance(observation, list) and all(isinstance(row, Mapping) for row in observation):
            masks = list(map(self._mask_in, observation))
            return None if any(mask is None for mask in masks) else masks
        if not isinstance(observation, Mapping):
            return None
        usual = ["action_masks", *["mask"] * ("obs" in observation)] * self._is_by_convention
        return next((observation[k] for k in self._mask_keys + usual if k in observation), None)

    def _masks(self, mask: Any, rows: int) -> Array | None:
        if mask is None:
            if self._expects_a_mask:
                self._expects_a_mask = False  # one warning is enough
                warn(
                    "The agent was trained with an action mask, and was given none, so it may "
                    'choose illegal actions. Call act(observation, mask=info["action_mask"]), '
                    "or pass what the environment's `action_masks()` returns."
                )
            return None
        actions = self._spaces.actions
        if rows and _has_a_batch_for_each_part(mask, rows):
            mask = [_row(mask, index) for index in range(rows)]
        if rows and (isinstance(mask, Mapping) or len(mask) != rows or np.isscalar(mask[0])):
            raise InputError(f"A batch of {rows} observations needs a mask for each of them.")
        try:
            masks = np.array([actions.read_mask(own) for own in (mask if rows else [mask])])
        except RunError as error:
            raise InputError(str(error)) from None
        is_empty = without_a_legal_choice(actions, masks)
        if not rows and is_empty.any():
            raise InputError(
                "The mask allows no action. Once an episode is over, call `reset`. If it goes on "
                "all the same, pass a mask that allows every action."
            )
        return masks | is_empty  # a vector environment ignores the action for a finished episode


def _has_a_batch_for_each_part(mask: Any, rows: int) -> bool:
    """Recognise a vector environment's masks: a tuple or dict of [rows, choices] arrays."""

    def fits(part: Any) -> bool:
        if isinstance(part, tuple | Mapping):
            return all(map(fits, _masks_in(part).values() if isinstance(part, Mapping) else part))
        return part is None or (np.ndim(part) == 2 and len(part) == rows)

    return isinstance(mask, tuple | Mapping) and fits(mask)


def _masks_in(batch: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leave out the `_key` that a vector environment's `info` has beside each `key`."""
    flags = {f"_{key}" for key in batch}
    return {key: masks for key, masks in batch.items() if key not in flags}


def _row(mask: Any, index: int) -> Any:
    if isinstance(mask, Mapping):
        return {key: _row(part, index) for key, part in _masks_in(mask).items()}
    if isinstance(mask, tuple):
        return tuple(_row(part, index) for part in mask)
    return None if mask is None else mask[index]


def _view(frames: dict[str, Array], masks: Array | None, first: Array) -> View:
    observations = Observations(frames=frames, masks=masks)
    return View(copies=np.arange(len(first)), observations=observations, first=first)


def _rows_of_arrays(leaves: Sequence[Leaf], observation: Any) -> int:
    """Return n if every part of the observation has the shape [n, *its own], and else 0."""
    try:
        shapes = [np.shape(reduce(getitem, leaf.path, observation)) for leaf in leaves]
    except (LookupError, TypeError, ValueError):
        return 0
    rows = shapes[0][0] if shapes[0] else 0
    return rows * (shapes == [(rows, *leaf.shape) for leaf in leaves])


def _is_a_list_of_observations(leaves: Sequence[Leaf], observation: Any) -> bool:
    if not (isinstance(observation, list) and observation):
        return False
    is_a_tuple = bool(leaves[0].path) and isinstance(leaves[0].path[0], int)
    return all(isinstance(row, tuple if is_a_tuple else Mapping) for row in observation)


def _batched(leaf: Leaf, rows: int) -> Leaf:
    low, high = (b * rows if isinstance(b, list) else b for b in (leaf.low, leaf.high))
    return replace(leaf, shape=(rows, *leaf.shape), low=low, high=high)


class LiveAgent(TrainedAgent):
    """Acts on the current weights of a run that is training, for a callback."""

    def __init__(self, setup: Setup, q: QFunction, env: Mapping[str, Any]) -> None:
        self._prepare(setup.spaces, q, setup.history, setup.masked, env)
