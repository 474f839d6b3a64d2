"""Chrome's dinosaur: a preset of the `screen` environment."""

import sys
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from qtool.plugin import Count, Options, as_written
from qtool_plugins.screen.browser_game import DISPLAY_SIZE, BrowserGame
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
    "start": ["space", "wait game_over"],  # the first game begins unlike all others
    "restart": ["enter"],  # space works only after 1.2 seconds
    "settle_seconds": 2.5,  # no obstacle comes in the first 3
    "stuck_seconds": 5,
}


class DinoOptions(Options):
    browser: str | None = None
    """Chromium or Chrome, by name or path. Left out: looked for on PATH and in the usual places."""
    visible: bool | None = None
    """Play on the desktop, with one copy. Left out: only where there is no Linux."""
    actions: Actions = Field(default=["nothing", "up", "hold down"])
    """What the agent chooses from."""
    crop: Box = (0, 26, 312, 110)
    """[x, y, width, height] that the agent sees, of the game's 552 by 140 pixels."""
    size: tuple[Side, Side] = (26, 5)
    """[width, height] that it is shrunk to."""
    filters: Filters = Field(default=["contrast"])
    """Applied before shrinking. "contrast" makes the night look like the day."""
    steps_per_second: Rate = 15
    """How often the agent looks and acts."""
    learning_reward: Reward | None = as_written({"end": -1.0})
    """{ step, end, score } to learn from. The return that is reported is the game's score."""
    max_episode_steps: Count = 10_000
    """The time limit, after which the browser is launched anew."""


class Dino(Screen):
    """The real chrome://dino, in Chromium or Chrome."""

    Options: ClassVar[Any] = DinoOptions
    examples: ClassVar[Any] = ({},)

    @classmethod
    def game(cls, options: DinoOptions) -> BrowserGame:
        settings = {name: value for name, value in options if name != "browser"}
        if options.visible is None:
            settings["visible"] = sys.platform != "linux"
        rules = ScreenOptions.model_validate(_PRESET | settings)
        return BrowserGame(rules, "chrome://dino", options.browser)
