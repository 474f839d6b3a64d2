"""Putting a plugin through its paces, to see whether it does the same again."""

from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from qtool.conformance.check import are_equal, expect
from qtool.conformance.subject import Subject
from qtool.experience.choices import random_actions
from qtool.experience.history import History
from qtool.experience.records import Array, Progress, State, Steps, View
from qtool.recipe.recipe import Recipe
from qtool.runs.state_store import StateStore
from qtool.training import seeds
from qtool.training.assembly import begin, make_environment

_STEPS = 300


class Rehearsal(ABC):
    source_of_chance = "`self.setup.rng`"

    @abstractmethod
    def __init__(self, subject: Subject) -> None: ...

    @abstractmethod
    def play(self, steps: int) -> list[Any]:
        """What the plugin did."""

    @abstractmethod
    def get_state(self) -> State: ...

    @abstractmethod
    def set_state(self, state: State) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @classmethod
    def seeding(cls, subject: Subject) -> None:
        with closing(cls(subject)) as first, closing(cls(subject)) as second:
            expect(
                are_equal(first.play(_STEPS), second.play(_STEPS)),
                "It does something else the second time, from the same seed",
                f"Draw all random numbers from {cls.source_of_chance}, and keep nothing in the "
                "class or the module",
            )

    @classmethod
    def resume(cls, subject: Subject) -> None:
        with (
            closing(cls(subject)) as unbroken,
            closing(cls(subject)) as resumed,
            TemporaryDirectory() as folder,
        ):
            for steps in (_STEPS + 1, 7, 11):  # a state may be wrong at some moments only
                unbroken.play(steps)
                (store := StateStore(Path(folder))).save(unbroken.get_state())
                resumed.set_state(store.fill(store.outline(), resumed.get_state()))
                expect(
                    are_equal(unbroken.play(_STEPS // 3), resumed.play(_STEPS // 3)),
                    "After a resume it goes another way than an unbroken run",
                    "Give all that changes in `get_state`, with that of `super()`, and put it "
                    "back in `set_state`",
                )


class WithoutKeras(Rehearsal):
    """Steps of some of the copies, as a game in real time gives them, for one plugin to see."""

    def _build(self, recipe: Recipe, table: str) -> None:
        self.environment = make_environment(recipe.env)
        self.setup = begin(recipe, self.environment)
        own = replace(self.setup, rng=seeds.generator(recipe.seed, table))
        self.plugin = getattr(recipe, table).create(own)
        self.progress = Progress()
        env = recipe.env.core
        self._history = History(self.setup.spaces.leaves, count=env.count, length=env.history)

    def _at_random(self, view: View) -> Array:
        actions, masks = self.setup.spaces.actions.count, view.observations.masks
        return random_actions(self.setup.rng, len(view.copies), actions, masks)

    @abstractmethod
    def _act(self, view: View) -> Array: ...

    @abstractmethod
    def _see(self, steps: Steps) -> Any:
        """What the plugin made of them."""

    def play(self, steps: int) -> list[Any]:
        course, progress, end = [], self.progress, self.progress.steps + steps
        while progress.steps < end:
            is_one_busy = self.setup.count > 1 and self.setup.rng.random() < 0.2
            copies = np.arange(int(is_one_busy), self.setup.count)
            view = self._history.push(self.environment.observe(copies))
            is_warming_up = progress.steps < self.setup.warmup_steps
            taken = self.environment.step(
                self._at_random(view) if is_warming_up else self._act(view)
            )
            progress.steps += len(copies)
            progress.episodes += int(taken.episode_over.sum())
            course.append(self._see(taken))
        return course

    def get_state(self) -> State:
        return {
            "progress": [self.progress.steps, self.progress.episodes, self.progress.updates],
            "generators": [setup.rng.bit_generator.state for setup in self._setups()],
            "parts": [part.get_state() for part in self._parts()],
        }

    def set_state(self, state: State) -> None:
        self.progress.steps, self.progress.episodes, self.progress.updates = state["progress"]
        for setup, saved in zip(self._setups(), state["generators"], strict=True):
            setup.rng.bit_generator.state = saved
        for part, saved in zip(self._parts(), state["parts"], strict=True):
            part.set_state(saved)

    def _setups(self) -> list[Any]:
        return [self.setup, self.plugin.setup]

    def _parts(self) -> list[Any]:
        return [self.environment, self._history, self.plugin]

    def close(self) -> None:
        self.environment.close()
