"""Catch, a minimal game from pixels, with all parallel environments in one array."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from qtool.plugin import (
    Actions,
    Array,
    Environment,
    EnvironmentSetup,
    Leaf,
    Observations,
    Options,
    Spaces,
    State,
    Steps,
    View,
)

_PIXELS_PER_CELL = 32


class CatchOptions(Options):
    rows: int = Field(default=10, ge=2, le=256)
    """The height of the board."""
    columns: int = Field(default=5, ge=2, le=256)
    """The width of the board."""


class Catch(Environment):
    """A ball falls a row at each step. Move the paddle under it: left, not at all, or right."""

    Options = CatchOptions
    frames_per_second = 10

    def __init__(self, options: CatchOptions, setup: EnvironmentSetup) -> None:
        super().__init__(options, setup)
        self._shape = options.rows, options.columns
        board = Leaf(path=(), shape=self._shape, dtype="uint8", low=0, high=1)
        self.spaces = Spaces(leaves=(board,), actions=Actions(sizes=(3,), starts=(-1,)))
        self.max_episode_steps = self._floor = options.rows - 1
        self._places = np.zeros((3, setup.count), int)
        self._heights, self._balls, self._paddles = self._places
        self.reset([0] * setup.count)

    def reset(self, seeds: Sequence[int]) -> None:
        self._rngs = [np.random.default_rng(seed) for seed in seeds]
        self._heights[:] = 0

    def observe(self, copies: Array) -> View:
        for copy in copies[self._heights[copies] == 0]:
            self._heights[copy], self._paddles[copy] = self._floor, self.options.columns // 2
            self._balls[copy] = self._rngs[copy].integers(self.options.columns)
        first = self._heights[copies] == self._floor
        self._view = View(copies=copies, observations=self._boards(copies), first=first)
        return self._view

    def step(self, actions: Array) -> Steps:
        copies = self._view.copies
        paddles = np.clip(self._paddles[copies] + actions - 1, 0, self.options.columns - 1)
        self._paddles[copies] = paddles
        self._heights[copies] -= 1
        has_landed = self._heights[copies] == 0
        rewards = np.where(has_landed, np.where(paddles == self._balls[copies], 1.0, -1.0), 0.0)
        return Steps(
            copies=copies,
            first=self._view.first,
            observations=self._view.observations,
            actions=actions,
            rewards=rewards,
            learning_rewards=rewards,
            next_observations=self._boards(copies),
            terminal=has_landed,
            episode_over=has_landed,
            infos=[{} for _ in copies],
        )

    def _boards(self, copies: Array) -> Observations:
        boards, each = np.zeros((len(copies), *self._shape), np.uint8), np.arange(len(copies))
        boards[each, self._floor - self._heights[copies], self._balls[copies]] = 1
        boards[each, self._floor, self._paddles[copies]] = 1
        return Observations(frames={"observation": boards})

    def render(self) -> Array:
        board = self._boards(np.zeros(1, int)).frames["observation"][0]
        return np.kron(board[..., None], np.full((_PIXELS_PER_CELL,) * 2 + (3,), 255, np.uint8))

    def get_state(self) -> State:
        return {"places": self._places, "rngs": [rng.bit_generator.state for rng in self._rngs]}

    def set_state(self, state: State) -> None:
        self._places[...] = state["places"]
        for rng, saved in zip(self._rngs, state["rngs"], strict=True):
            rng.bit_generator.state = saved
