"""The `atari` environment kind: Atari 2600 games, from their pixels."""

import importlib
import re
import zlib
from array import array
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from qtool.plugin import (
    Actions,
    Array,
    Count,
    Environment,
    EnvironmentSetup,
    Fraction,
    InputError,
    Leaf,
    Observations,
    Options,
    Spaces,
    State,
    Steps,
    View,
    as_written,
    require_packages,
    suggest,
    warn,
)

_HEIGHT, _WIDTH = 210, 160
_MIN_ROWS = 16
_MOST_EMULATORS = 4096  # each takes megabytes, and a tenth of a second to load

_Side = Annotated[Count, Field(le=512)]
_Row = Annotated[int, Field(ge=0, le=_HEIGHT)]
_CONSOLE_FRAMES_PER_SECOND = 60
_KEEP_SEED = -1
_NO_FRAME_LIMIT = 2**31 - 2
_MULTIPLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}  # loading one ends the process
_ZOOM = 2


class AtariOptions(Options):
    id: str
    """The game, such as "Pong", "ms_pacman" or "ALE/Breakout-v5". A version suffix is ignored."""
    size: tuple[_Side, _Side] = as_written(84)
    """Shrink the image to this many pixels a side, or to [width, height]."""
    crop_rows: tuple[_Row, _Row] = (0, _HEIGHT)
    """Keep only the rows [top, bottom] of the screen's 210, for example to leave out the score."""
    grey: bool = True
    """Convert the image to grey. false keeps the colours."""
    frame_skip: Count = Field(default=4, le=1000)
    """Repeat each action for this many frames."""
    max_pool: bool = True
    """Take the pixel-wise maximum of a step's last two frames, because some games flicker."""
    max_noops: int = Field(default=30, ge=0, le=10_000)
    """Begin each game with a random number of no-op frames, up to this many."""
    fire: bool = True
    """Press FIRE in the first step of each life, whatever the action: some games wait for it."""
    sticky_actions: Fraction = 0.25
    """The probability, at each frame, that the previous action is repeated instead. The shipped
    recipes have 0, as their papers do."""
    life_loss: bool = False
    """Treat a lost life as terminal for learning. The game goes on, and is reported whole."""
    all_actions: bool = False
    """Offer all 18 actions, and not only those that the game uses."""
    max_episode_steps: Count | None = 27_000
    """Truncate a game after this many steps (30 minutes at frame skip 4). false sets no limit."""
    steps_per_seed: Count = 4000
    """After this many steps an environment's next game gets a new seed, which pauses all of them
    for a tenth of a second. A resume replays every step since the latest seed."""
    threads: int = Field(default=0, ge=0, le=1024)
    """The number of emulator threads, or 0 for one per core. It does not affect the results."""

    @field_validator("size", mode="before")
    @classmethod
    def _accept_one_side(cls, size: Any) -> Any:
        return size if isinstance(size, list | tuple) else (size, size)

    @field_validator("crop_rows")
    @classmethod
    def _keep_enough_rows(cls, rows: tuple[int, int]) -> tuple[int, int]:
        if rows[1] - rows[0] < _MIN_ROWS:
            raise ValueError(f"must be [top, bottom], at least {_MIN_ROWS} rows apart")
        return rows


class Atari(Environment):
    """An Atari 2600 game, on the Arcade Learning Environment's threaded emulators.

    An emulator's state cannot be read, so each is saved as its last seed and the actions since.
    """

    Options = AtariOptions
    examples = ({"id": "Breakout", "size": 42, "life_loss": True, "max_episode_steps": 70},)

    @classmethod
    def most_copies(cls, options: AtariOptions) -> int:
        return _MOST_EMULATORS

    @classmethod
    def preprocessing(cls, options: AtariOptions) -> list[str]:
        steps = {
            f"holding each action for {options.frame_skip} frames": options.frame_skip > 1,
            "taking the brighter of two frames": options.max_pool,
            "turning grey": options.grey,
            "a crop to the rows from {} to {}".format(*options.crop_rows): options.crop_rows
            != (0, _HEIGHT),
            "shrinking to {} by {}".format(*options.size): True,
            "pressing FIRE at each new life": options.fire,
        }
        return [step for step, is_done in steps.items() if is_done]

    def __init__(self, options: AtariOptions, setup: EnvironmentSetup) -> None:
        super().__init__(options, setup)
        self._emulators = _Emulators(options, setup.count)
        shape = self._emulators.frames.shape[1:]
        self.spaces = Spaces(
            leaves=(Leaf(path=(), shape=shape, dtype="uint8", low=0, high=255),),
            actions=Actions(sizes=(self._emulators.actions,), starts=(0,)),
        )
        self.max_episode_steps = options.max_episode_steps
        self.frames_per_second = _CONSOLE_FRAMES_PER_SECOND / options.frame_skip
        self._renderer = _Renderer(options, setup.render_mode) if setup.render_mode else None
        self._lengths = np.zeros(setup.count, np.int64)
        self._is_new_life = np.zeros(setup.count, bool)
        self.reset([0] * setup.count)

    def reset(self, seeds: Sequence[int]) -> None:
        self._seeds = list(seeds)
        self._actions = [array("b") for _ in seeds]
        """Each environment's actions since its latest seed."""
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
            seeds[copy] = _KEEP_SEED if self._actions[copy] else self._seeds[copy]
        self._emulators.reset(seeds)
        if self._renderer and 0 in seeds:
            self._renderer.emulator.reset({0: seeds[0]})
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
        if self._renderer:
            self._renderer.step(int(pressed[0]), self.frames_per_second)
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
        """Abandon the games of idle environments, whose emulators have stepped with the others."""
        self._is_over[idle] = True
        for copy in idle.tolist():
            if self._actions[copy]:
                self._move_to_the_next_seed(copy)

    def _observations(self, copies: Array) -> Observations:
        return Observations(frames={self.spaces.leaves[0].name: self._emulators.frames[copies]})

    def render(self) -> Array | None:
        return self._renderer.image() if self._renderer else None

    def get_state(self) -> State:
        return {
            "seeds": list(self._seeds),
            "actions": [np.array(actions, np.int8) for actions in self._actions],
            "checksums": self._checksums(),
        }

    def _checksums(self) -> list[int | None]:
        """Return a checksum of the current frame of each game that is under way."""
        rows = zip(self._emulators.frames, self._is_over | (self._lengths == 0), strict=True)
        return [None if is_between else zlib.crc32(frame.tobytes()) for frame, is_between in rows]

    def set_state(self, state: State) -> None:
        """Replay the actions. Emulators step together, so one with fewer starts later."""
        self.reset(state["seeds"])
        lengths = np.array([len(actions) for actions in state["actions"]])
        for left in range(lengths.max(), 0, -1):
            copies = np.flatnonzero(lengths >= left)
            self.observe(copies)
            self.step(np.array([state["actions"][copy][-left] for copy in copies.tolist()]))
        if self._checksums() != state["checksums"]:
            self._drop_the_games_of(np.arange(self.setup.count))
            warn(
                "The games did not come back to their saved state when their actions were "
                "replayed, so new ones begin. To resume exactly, use the same version of ale-py."
            )

    def close(self) -> None:
        self._emulators.close()
        if self._renderer:
            self._renderer.close()


class _Emulators:
    """ale-py's threaded emulators. They all step together, and each is reset on its own."""

    def __init__(self, options: AtariOptions, count: int) -> None:
        require_packages("Atari", {"ale_py": "ale-py"})
        from ale_py import Action
        from ale_py.vector_env import AtariVectorEnv

        (width, height), (top, bottom) = options.size, options.crop_rows
        # ale-py cannot crop, so it resizes the whole screen until the wanted rows have `height`.
        whole = round(height * _HEIGHT / (bottom - top))
        first_row = min(round(top * whole / _HEIGHT), whole - height)
        self._rows = slice(first_row, first_row + height)
        self._games: Any = AtariVectorEnv(
            _rom(options.id),
            count,
            num_threads=min(options.threads, count),
            max_num_frames_per_episode=_NO_FRAME_LIMIT,  # ale-py's truncation gives a stale frame
            repeat_action_probability=options.sticky_actions,
            full_action_space=options.all_actions,
            img_height=whole,
            img_width=width,
            grayscale=options.grey,
            stack_num=1,
            frameskip=options.frame_skip,
            maxpool=options.max_pool and options.frame_skip > 1,
            noop_max=options.max_noops + 1,  # ale-py's bound is exclusive
            reward_clipping=False,
            use_fire_reset=False,
        )
        actions = list(self._games.ale.get_action_set())
        self.actions = len(actions)
        self.fire = actions.index(Action.FIRE) if Action.FIRE in actions else None
        self.frames = np.zeros((count, height, width, *(() if options.grey else (3,))), np.uint8)
        self.lives = np.zeros(count, np.int32)
        self._has_started = False

    def reset(self, seeds: dict[int, int]) -> None:
        """Begin a new game in these emulators. Any seed but _KEEP_SEED reloads the ROM, slowly."""
        copies = range(len(self.frames))
        if not self._has_started:  # the first reset must include every emulator
            seeds, self._has_started = dict.fromkeys(copies, _KEEP_SEED) | seeds, True
        frames, info = self._games.reset(
            seed=np.array([seeds[copy] for copy in sorted(seeds)]),
            options={"reset_mask": np.array([copy in seeds for copy in copies])},
        )
        self._store(frames, info)

    def step(self, actions: Array) -> tuple[Array, Array]:
        """Return the rewards [N], and whether each game is over [N]."""
        frames, rewards, is_over, _, info = self._games.step(actions)
        self._store(frames, info)
        return rewards.astype(float), is_over

    def _store(self, frames: Array, info: dict[str, Array]) -> None:
        self.frames, self.lives = frames[:, 0, self._rows], info["lives"]

    def close(self) -> None:
        self._games = None  # this ends the emulators' threads


def _rom(game: str) -> str:
    from ale_py import roms

    names = {
        rom.title().replace("_", ""): rom
        for rom in roms.get_all_rom_ids()
        if rom not in _MULTIPLAYER_ROMS
    }
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[\s_.*'-]", "", game.lower())
    for name, rom in names.items():
        if name.lower() == bare:
            return rom
    raise InputError(f"There is no Atari game `{game}` for one player. {suggest(bare, names)}")


class _Renderer:
    """Shows the first environment's game at full size, by playing it on one more emulator."""

    def __init__(self, options: AtariOptions, render_mode: str) -> None:
        whole = {"size": (_WIDTH, _HEIGHT), "crop_rows": (0, _HEIGHT), "grey": False}
        self.emulator = _Emulators(options.model_copy(update=whole), 1)
        self._pygame = None
        if render_mode == "human":
            require_packages("Watching a game", {"pygame": "pygame-ce"})
            self._pygame = pygame = importlib.import_module("pygame")
            pygame.display.init()
            pygame.display.set_caption(options.id)
            self._surface = pygame.display.set_mode((_ZOOM * _WIDTH, _ZOOM * _HEIGHT))
            self._clock = pygame.time.Clock()

    def step(self, action: int, frames_per_second: float) -> None:
        self.emulator.step(np.array([action]))
        if pygame := self._pygame:
            if any(event.type == pygame.QUIT for event in pygame.event.get()):
                raise KeyboardInterrupt
            self._surface.blit(pygame.surfarray.make_surface(self.image().swapaxes(0, 1)), (0, 0))
            self._clock.tick(frames_per_second)
            pygame.display.flip()

    def image(self) -> Array:
        return self.emulator.frames[0].repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1)

    def close(self) -> None:
        self.emulator.close()
        if self._pygame:
            self._pygame.display.quit()
