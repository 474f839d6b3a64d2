"""An environment plugin steps N environments at once. Gymnasium environments need no plugin."""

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


class MyEnvironmentOptions(Options):
    length: int = Field(default=8, ge=2, le=1000)
    """The number of cells in the corridor."""


class MyEnvironment(Environment):
    """A corridor, with a door at its right end."""

    Options = MyEnvironmentOptions

    def __init__(self, options: MyEnvironmentOptions, setup: EnvironmentSetup) -> None:
        super().__init__(options, setup)
        self._door = options.length - 1
        cell = Leaf(path=(), shape=(), dtype="int32", low=0, high=self._door, categorical=True)
        self.spaces = Spaces(leaves=(cell,), actions=Actions(sizes=(2,), starts=(0,)))
        self.max_episode_steps = 4 * options.length
        self._cells = np.zeros(setup.count, np.int32)
        self._ages = np.zeros(setup.count, int)
        self.reset([0] * setup.count)

    def reset(self, seeds: Sequence[int]) -> None:
        self._rngs = [np.random.default_rng(seed) for seed in seeds]
        self._is_over = np.ones(len(seeds), bool)

    def observe(self, copies: Array) -> View:
        for copy in copies[self._is_over[copies]]:
            self._cells[copy] = self._rngs[copy].integers(self._door)
            self._ages[copy], self._is_over[copy] = 0, False
        first = self._ages[copies] == 0
        self._view = View(copies=copies, observations=self._observations(copies), first=first)
        return self._view

    def step(self, actions: Array) -> Steps:
        copies = self._view.copies
        self._cells[copies] = np.maximum(self._cells[copies] + 2 * actions - 1, 0)
        self._ages[copies] += 1
        at_the_door = self._cells[copies] == self._door
        self._is_over[copies] = at_the_door | (self._ages[copies] == self.max_episode_steps)
        rewards = np.where(at_the_door, 1.0, -0.01)
        return Steps(
            copies=copies,
            first=self._view.first,
            observations=self._view.observations,
            actions=actions,
            rewards=rewards,
            learning_rewards=rewards,
            next_observations=self._observations(copies),
            terminal=at_the_door,  # a time limit is not terminal
            episode_over=self._is_over[copies],
            infos=[{} for _ in copies],
        )

    def _observations(self, copies: Array) -> Observations:
        return Observations(frames={"observation": self._cells[copies]})

    def get_state(self) -> State:
        rngs = [rng.bit_generator.state for rng in self._rngs]
        return {"cells": self._cells, "ages": self._ages, "is_over": self._is_over, "rngs": rngs}

    def set_state(self, state: State) -> None:
        self._cells, self._ages, self._is_over = state["cells"], state["ages"], state["is_over"]
        for rng, saved in zip(self._rngs, state["rngs"], strict=True):
            rng.bit_generator.state = saved
