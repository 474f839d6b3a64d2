"""What a recipe says of a game on the screen."""

import os
import shlex
import sys
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from qtool.plugin import Count, FilePath, Options, as_written
from qtool_plugins.screen.digits import split_strip
from qtool_plugins.screen.moves import Wait, read_move, read_press
from qtool_plugins.screen.pictures import Picture, unpack


def _press(text: str) -> str:
    read_press(text)
    return text


def _move(text: str) -> str:
    read_move(text)
    return text


LONGEST_SIDE = 16_384
Offset = Annotated[int, Field(ge=0, le=LONGEST_SIDE)]
Length = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Side = Annotated[int, Field(ge=1, le=1024)]
Byte = Annotated[int, Field(ge=0, le=255)]
Box = tuple[Offset, Offset, Length, Length]
Actions = Annotated[
    list[Annotated[str, AfterValidator(_press)]], Field(min_length=2, max_length=256)
]
Moves = Annotated[list[Annotated[str, AfterValidator(_move)]], Field(max_length=64)]
Filters = Annotated[list[Literal["contrast", "edges", "invert"]], Field(max_length=8)]
Rate = Annotated[float, Field(ge=0.1, le=240)]
Seconds = Annotated[float, Field(ge=0, le=600)]


class Launch(Options):
    command: list[str] = Field(min_length=1, max_length=256)
    """The program and its arguments. No shell reads them."""
    folder: FilePath
    """Where it runs. Left out: beside the recipe."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_a_command(cls, value: Any, info: ValidationInfo) -> Any:
        table = value if isinstance(value, dict) else {"command": value}
        command = table.get("command")
        written = command[-1] if isinstance(command, list) and command else command
        folder = info.context.folder_of(written) if info.context else "."
        return {"folder": os.path.abspath(folder), **table}  # noqa: PTH100

    @field_validator("command", mode="before")
    @classmethod
    def _may_be_one_line(cls, command: Any) -> Any:
        return split_command(command) if isinstance(command, str) else command


def split_command(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError:
        raise ValueError("has a quote that is never closed") from None


class GameOver(Options):
    at: tuple[Offset, Offset]
    """[x, y] in the region: the picture's top left corner, or the pixel."""
    picture: Picture | None = None
    """What is shown there only when the game is over, in these colours or any others."""
    threshold: float = Field(default=0.8, gt=0, le=1)
    """How well the picture must match: the size of its correlation with the screen."""
    color: tuple[Byte, Byte, Byte] | None = None
    """[red, green, blue] that the pixel has only when the game is over."""
    tolerance: Byte = 10
    """How far each of the three may be off."""

    @model_validator(mode="after")
    def _has_one_sign(self) -> Self:
        if (self.picture is None) == (self.color is None):
            raise ValueError("needs either a `picture` or a pixel's `color`")
        if self.picture and len(set(unpack(self.picture).getextrema())) == 1:
            raise ValueError("has a picture all of one shade. Give a pixel's `color` instead")
        return self


class Score(Options):
    region: Box
    """[x, y, width, height] of the number, in the game's region."""
    digits: Picture
    """The digits from 0 to 9, side by side in cells of equal width, as high as `region`."""
    start: int | None = None
    """The score at which a game begins. Left out: the first that is read."""

    @model_validator(mode="after")
    def _digits_fit(self) -> Self:
        strip = unpack(self.digits)
        if strip.height != self.region[3]:
            raise ValueError(
                f"has digits {strip.height} pixels high in a region {self.region[3]} high. "
                "Make the two equal"
            )
        split_strip(strip)
        return self


class Reward(Options):
    step: float = 0.0
    """For each step survived."""
    end: float = 0.0
    """When the game is over."""
    score: float = 0.0
    """For each point that the score gains."""


class ScreenOptions(Options):
    actions: Actions
    """What the agent chooses from, as in ["nothing", "up", "hold shift+left", "click 40 12"]."""
    launch: Launch | None = None
    """The command that starts the game, which runs until the game is closed. Left out: the game
    is already on the desktop."""
    visible: bool | None = None
    """Play on the desktop, with one copy. Left out: a private display, given Linux and `launch`."""
    display_size: tuple[Length, Length] = (1280, 720)
    """[width, height] of a private display."""
    monitor: int = Field(default=1, ge=1)
    """Which of the desktop's monitors."""
    region: Box | None = None
    """[x, y, width, height] of the game on the monitor. Left out: all of it. Every other place
    counts from this one's top left corner."""
    crop: Box | None = None
    """The part of the region that the agent sees. Left out: all of it."""
    size: tuple[Side, Side] = (64, 64)
    """[width, height] that it is shrunk to, by averaging."""
    color: bool = False
    """Keep red, green and blue apart."""
    filters: Filters = Field(default=[])
    """Applied in order before shrinking. "contrast" keeps what stands out from the background,
    as white on black; also "edges" and "invert"."""
    steps_per_second: Rate = 15
    """How often the agent looks and acts."""
    game_over: GameOver | None = None
    """{ at = [x, y], picture = "over.png" } or { at = [x, y], color = [255, 0, 0] }."""
    score: Score | None = None
    """{ region = [x, y, width, height], digits = "digits.png" }: gives info["score"]."""
    reward: Reward = as_written({"step": 1.0})
    """{ step, end, score }: for each step survived, at the game's end, and for each point."""
    learning_reward: Reward | None = None
    """Learn from this instead. Reports keep to `reward`."""
    countdown_seconds: int = Field(default=5, ge=0, le=600)
    """On the desktop: the time to give the game the focus."""
    start: Moves = Field(default=[])
    """What leads to the first game, as in ["wait 2", "enter"]."""
    restart: Moves = Field(default=[])
    """What leads from a game that is over to the next."""
    settle_seconds: Seconds = 0.0
    """The time from a game's beginning to its first step."""
    max_episode_steps: Count = 10_000
    """The time limit. A game that qtool has launched is then launched anew."""
    stuck_seconds: float | None = Field(default=30.0, gt=0)
    """A game whose picture stays the same for so long is taken to hang."""

    @property
    def is_visible(self) -> bool:
        can_be_private = self.launch is not None and sys.platform == "linux"
        return not can_be_private if self.visible is None else self.visible

    @field_validator("start", "restart", mode="before")
    @classmethod
    def _may_be_one_move(cls, moves: Any) -> Any:
        return [moves] if isinstance(moves, str) else moves

    @model_validator(mode="after")
    def _has_what_it_refers_to(self) -> Self:
        rewards = [reward for reward in (self.reward, self.learning_reward) if reward]
        if not self.score and any(reward.score for reward in rewards):
            raise ValueError("rewards the score, so it needs env.score to say where that is")
        waits_for_it = Wait(None) in map(read_move, self.start + self.restart)
        if not self.game_over and (waits_for_it or any(reward.end for reward in rewards)):
            raise ValueError(
                "refers to the game's end, so it needs env.game_over to recognise that"
            )
        return self
