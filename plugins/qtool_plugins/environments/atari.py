"""Atari 2600 games, from their pixels."""

import warnings
import zlib
from array import array
from collections.abc import Sequence

import numpy as np

from qtool.plugin import (
    Actions,
    Array,
    Environment,
    EnvironmentSetup,
    Leaf,
    Observations,
    QtoolWarning,
    Spaces,
    State,
    Steps,
    View,
)
from qtool_plugins.environments.atari_emulators import KEEP_SEED, Emulators
from qtool_plugins.environments.atari_options import SCREEN_HEIGHT, AtariOptions
from qtool_plugins.environments.atari_screen import Screen

_CONSOLE_FRAMES_PER_SECOND = 60


class Atari(Environment):
    """An Atari 2600 game, on the Arcade Learning Environment's threaded emulators.

    An emulator's state cannot be read, so a copy's state is its last seed and the actions since.
    """

    Options = AtariOptions
    examples = ({"id": "Breakout", "size": 42, "life_loss": True, "max_episode_steps": 70},)

    @classmethod
    def preprocessing(cls, options: AtariOptions) -> list[str]:
        steps = {
            f"holding each action for {options.frame_skip} frames": options.frame_skip > 1,
            "taking the brighter of two frames": options.max_pool,
            "turning grey": options.grey,
            "a crop to the rows from {} to {}".format(*options.crop_rows): options.crop_rows
            != (0, SCREEN_HEIGHT),
            "shrinking to {} by {}".format(*options.size): True,
            "pressing FIRE at each new life": options.fire,
        }
        return [step for step, is_done in steps.items() if is_done]

    def __init__(self, options: AtariOptions, setup: EnvironmentSetup) -> None:
        super().__init__(options, setup)
        self._emulators = Emulators(options, setup.count)
        shape = self._emulators.frames.shape[1:]
        self.spaces = Spaces(
            leaves=(Leaf(path=(), shape=shape, dtype="uint8", low=0, high=255),),
            actions=Actions(sizes=(self._emulators.actions,), starts=(0,)),
        )
        self.max_episode_steps = options.max_episode_steps
        self.frames_per_second = _CONSOLE_FRAMES_PER_SECOND / options.frame_skip
        self._screen = None
        if setup.render_mode:
            is_watched, rate = setup.render_mode == "human", self.frames_per_second
            self._screen = Screen(options, is_watched=is_watched, frames_per_second=rate)
        self._lengths = np.zeros(setup.count, np.int64)
        self._is_new_life = np.zeros(setup.count, bool)
        self.reset([0] * setup.count)

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds = list(seeds)
        self._actions = [array("b") for _ in seeds]
        """Of each copy, since its seed."""
        self._is_over = np.ones(len(seeds), bool)

    def observe(self, copies: Array) -> View:
        if (beginning := copies[self._is_over[copies]]).size:
            self._begin_games(beginning)
        first = self._lengths[copies] == 0
        self._view = View(copies=copies, observations=self._observations(copies), first=first)
        return self._view

    def _begin_games(self, copies: Array) -> None:
        seeds = {}
        for copy in copies.tolist():
            if len(self._actions[copy]) >= self.options.steps_per_seed:
                self._move_to_the_next_seed(copy)
            seeds[copy] = KEEP_SEED if self._actions[copy] else self._seeds[copy]
        self._emulators.reset(seeds)
        if self._screen and 0 in seeds:
            self._screen.reset(seeds[0])
        self._is_over[copies], self._lengths[copies], self._is_new_life[copies] = False, 0, True

    def _move_to_the_next_seed(self, copy: int) -> None:
        self._seeds[copy] = zlib.crc32(self._actions[copy], self._seeds[copy]) >> 1
        self._actions[copy] = array("b")

    def step(self, actions: Array) -> Steps:
        view, copies, emulators = self._view, self._view.copies, self._emulators
        pressed = np.zeros(self.setup.count, np.int64)
        pressed[copies] = actions
        if self.options.fire and emulators.fire is not None:
            pressed[self._is_new_life] = emulators.fire
        lives = emulators.lives
        rewards, is_game_over = emulators.step(pressed)
        if self._screen:
            self._screen.step(int(pressed[0]))
        for copy, action in zip(copies.tolist(), actions.tolist(), strict=True):
            self._actions[copy].append(action)
        self._lengths += 1
        self._is_new_life = emulators.lives < lives
        self._is_over = is_game_over | (self._lengths >= (self.max_episode_steps or np.inf))
        if len(copies) < self.setup.count:
            self._drop_the_games_of(np.setdiff1d(np.arange(self.setup.count), copies))
        return Steps(
            copies=copies,
            first=view.first,
            observations=view.observations,
            actions=actions,
            rewards=rewards[copies],
            learning_rewards=rewards[copies],
            next_observations=self._observations(copies),
            terminal=(is_game_over | (self._is_new_life & self.options.life_loss))[copies],
            episode_over=self._is_over[copies],
            infos=[{} for _ in range(len(copies))],
        )

    def _drop_the_games_of(self, idle: Array) -> None:
        """Their emulators have run on with the others, so they begin anew when next observed."""
        self._is_over[idle] = True
        for copy in idle.tolist():
            if self._actions[copy]:
                self._move_to_the_next_seed(copy)

    def _observations(self, copies: Array) -> Observations:
        return Observations(frames={self.spaces.leaves[0].name: self._emulators.frames[copies]})

    def render(self) -> Array | None:
        return self._screen.picture() if self._screen else None

    def get_state(self) -> State:
        return {
            "seeds": list(self._seeds),
            "actions": [np.array(actions, np.int8) for actions in self._actions],
            "checksums": self._checksums(),
        }

    def _checksums(self) -> list[int | None]:
        """Of the pictures of the games that are under way."""
        rows = zip(self._emulators.frames, self._is_over | (self._lengths == 0), strict=True)
        return [None if is_between else zlib.crc32(frame.tobytes()) for frame, is_between in rows]

    def set_state(self, state: State) -> None:
        """Each copy joins in when it has as many actions left as the others: none can wait."""
        self.reset(state["seeds"])
        lengths = np.array([len(actions) for actions in state["actions"]])
        for left in range(lengths.max(), 0, -1):
            copies = np.flatnonzero(lengths >= left)
            self.observe(copies)
            self.step(np.array([state["actions"][copy][-left] for copy in copies.tolist()]))
        if self._checksums() != state["checksums"]:
            self._drop_the_games_of(np.arange(self.setup.count))
            warnings.warn(
                "The games did not come back to their saved state when their actions were played "
                "again, so new ones begin. To resume exactly, use the same version of ale-py.",
                QtoolWarning,
                stacklevel=1,
            )

    def close(self) -> None:
        self._emulators.close()
        if self._screen:
            self._screen.close()
