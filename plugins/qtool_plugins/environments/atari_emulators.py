"""ale-py's threaded emulators, behind the few calls that qtool needs of them."""

import re
from typing import Any

import numpy as np

from qtool.plugin import Array, InputError, require_packages, suggest
from qtool_plugins.environments.atari_options import SCREEN_HEIGHT, AtariOptions

KEEP_SEED = -1
_NO_FRAME_LIMIT = 2**31 - 2
_FOR_SEVERAL_PLAYERS = {"combat", "joust", "maze_craze", "warlords"}  # loading one ends the process


class Emulators:
    """All copies take every step. Each is reset on its own."""

    def __init__(self, options: AtariOptions, count: int) -> None:
        require_packages("Atari", {"ale_py": "ale-py"})
        from ale_py import Action
        from ale_py.vector_env import AtariVectorEnv

        (width, height), (top, bottom) = options.size, options.crop_rows
        # They cannot crop, so they shrink the whole screen until the wanted rows are high enough.
        whole = round(height * SCREEN_HEIGHT / (bottom - top))
        first_row = min(round(top * whole / SCREEN_HEIGHT), whole - height)
        self._rows = slice(first_row, first_row + height)
        self._games: Any = AtariVectorEnv(
            _rom(options.id),
            count,
            num_threads=min(options.threads, count),
            max_num_frames_per_episode=_NO_FRAME_LIMIT,  # at their own, the last frame is stale
            repeat_action_probability=options.sticky_actions,
            full_action_space=options.all_actions,
            img_height=whole,
            img_width=width,
            grayscale=options.grey,
            stack_num=1,
            frameskip=options.frame_skip,
            maxpool=options.max_pool and options.frame_skip > 1,
            noop_max=options.max_noops + 1,  # their bound is exclusive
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
        """Begin a new game in these copies. Any seed but KEEP_SEED loads it anew, which is slow."""
        copies = range(len(self.frames))
        if not self._has_started:  # the first reset must be of all
            seeds, self._has_started = dict.fromkeys(copies, KEEP_SEED) | seeds, True
        frames, info = self._games.reset(
            seed=np.array([seeds[copy] for copy in sorted(seeds)]),
            options={"reset_mask": np.array([copy in seeds for copy in copies])},
        )
        self._see(frames, info)

    def step(self, actions: Array) -> tuple[Array, Array]:
        """[N] twice: the rewards, and whether the game is over."""
        frames, rewards, is_over, _, info = self._games.step(actions)
        self._see(frames, info)
        return rewards.astype(float), is_over

    def _see(self, frames: Array, info: dict[str, Array]) -> None:
        self.frames, self.lives = frames[:, 0, self._rows], info["lives"]

    def close(self) -> None:
        self._games = None  # their threads end with them


def _rom(game: str) -> str:
    from ale_py import roms

    names = {
        rom.title().replace("_", ""): rom
        for rom in roms.get_all_rom_ids()
        if rom not in _FOR_SEVERAL_PLAYERS
    }
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$|[\s_.*'-]", "", game.lower())
    for name, rom in names.items():
        if name.lower() == bare:
            return rom
    raise InputError(f"There is no Atari game `{game}` for one player. {suggest(bare, names)}")
