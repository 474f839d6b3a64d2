"""Chrome's dinosaur: a preset of the `screen` environment."""

import sys
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from qtool.plugin import Count, Options, as_written
from qtool_plugins.screen.browser import DISPLAY_SIZE, BrowserGame
from qtool_plugins.screen.environment import Screen
from qtool_plugins.screen.options import Actions, Box, Filters, Rate, Reward, ScreenOptions, Side

_HERE = Path(__file__).parent
_PRESET = {
    "display_size": DISPLAY_SIZE,
    "region": (74, 10, 552, 140),
    "game_over": {"at": (181, 42), "picture": str(_HERE / "dino_game_over.png")},
    "score": {"region": (484, 10, 58, 13), "digits": str(_HERE / "dino_digits.png"), "start": 0},
    "reward": {"score": 1},
    "countdown_seconds": 0,
    "start": ["space", "wait game_over"],  # the first game starts differently, so it is skipped
    "restart": ["enter"],  # space works only after 1.2 seconds
    "settle_seconds": 2.5,  # no obstacle comes in the first 3
    "stuck_seconds": 5,
}


class DinoOptions(Options):
    browser: str | None = None
    """The name or path of Chromium or Chrome. By default PATH and the usual places are searched."""
    visible: bool | None = None
    """Play one game on the desktop. The default is a private display on Linux, else the desktop."""
    actions: Actions = Field(default=["nothing", "up", "hold down"])
    """The agent's actions."""
    crop: Box = (0, 26, 312, 110)
    """The [x, y, width, height] that the agent sees, of the game's 552 by 140 pixels."""
    size: tuple[Side, Side] = (26, 5)
    """The [width, height] to which the observation is shrunk."""
    filters: Filters = Field(default=["contrast"])
    """Image filters, applied before shrinking. "contrast" makes the night look like the day."""
    steps_per_second: Rate = 15
    """How many times per second the agent observes and acts."""
    learning_reward: Reward | None = as_written({"end": -1.0})
    """The rewards { step, end, score } to learn from. The reported return is the game's score."""
    max_episode_steps: Count = 10_000
    """Truncate an episode after this many steps, and launch the browser again."""


class Dino(Screen):
    """The real chrome://dino, in Chromium or Chrome."""

    Options: ClassVar[Any] = DinoOptions
    examples: ClassVar[Any] = ({},)

    @classmethod
    def game(cls, options: DinoOptions) -> BrowserGame:
        given = {name: value for name, value in options if name != "browser"}
        if options.visible is None:
            given["visible"] = sys.platform != "linux"
        settings = ScreenOptions.model_validate(_PRESET | given)
        return BrowserGame(settings, "chrome://dino", options.browser)
