"""The options of the `screen` environment."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from qtool.plugin import Count, FilePath, Options, as_written
from qtool_plugins.screen.images import DATA_PREFIX, embed, open_image, unpack
from qtool_plugins.screen.moves import Press, Relaunch, Wait, read_choices, read_move, read_seconds
from qtool_plugins.screen.scores import split_strip

STILL_SECONDS = 1.0
_MOST_PARTS = 16


def _embed_file(text: str, info: ValidationInfo) -> str:
    if text.startswith(DATA_PREFIX):
        unpack(text)
        return text
    path = Path(TypeAdapter(FilePath).validate_python(text, context=info.context))
    if not path.is_file():
        raise ValueError(f"is missing: there is no file {path}. `qtool screen calibrate` makes one")
    return embed(open_image(path))


EmbeddedImage = Annotated[str, AfterValidator(_embed_file)]


def _check_action(action: Any) -> Any:
    texts = action if isinstance(action, list | tuple) else [action]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('must be a move in quotes, such as "up", or a list of moves')
    if not read_choices(texts):
        raise ValueError('needs some moves, as in ["nothing", "up"]')
    return action


def _check_actions(actions: list[Any]) -> list[Any]:
    is_one_list = all(isinstance(action, str) for action in actions)
    if not is_one_list and (any(isinstance(a, str) for a in actions) or len(actions) > _MOST_PARTS):
        raise ValueError(f"must be either moves, or at most {_MOST_PARTS} lists of moves")
    if max(len(read_choices(moves)) for moves in ([actions] if is_one_list else actions)) < 2:
        raise ValueError('leaves the agent no choice. Add a move, such as "nothing"')
    return actions


def _read_ending(text: str) -> tuple[str, float]:
    """Parse `env.game_over` into its first word and its seconds."""
    match text.lower().split():
        case ["exit"]:
            return "exit", 0
        case ["still"]:
            return "still", STILL_SECONDS
        case ["still" | "after" as word, *time] if (seconds := read_seconds(time) or 0) >= 0.2:
            return word, seconds
    raise ValueError(
        'must be "exit", "still", a length such as "after 30 seconds" (from 0.2), or a table '
        "with a `picture` or a `color`"
    )


def _check_move(text: str) -> str:
    read_move(text)
    return text


LONGEST_SIDE = 16_384
Offset = Annotated[int, Field(ge=0, le=LONGEST_SIDE)]
Length = Annotated[int, Field(ge=1, le=LONGEST_SIDE)]
Side = Annotated[int, Field(ge=1, le=1024)]
Byte = Annotated[int, Field(ge=0, le=255)]
Box = tuple[Offset, Offset, Length, Length]
Actions = Annotated[
    list[Annotated[str | tuple[str, ...], BeforeValidator(_check_action)]],
    Field(min_length=1, max_length=256),
    AfterValidator(_check_actions),
]
Moves = Annotated[list[Annotated[str, AfterValidator(_check_move)]], Field(max_length=64)]
Filters = Annotated[list[Literal["contrast", "edges", "invert"]], Field(max_length=8)]
Rate = Annotated[float, Field(ge=0.1, le=240)]
Seconds = Annotated[float, Field(ge=0, le=600)]


class Launch(Options):
    command: list[str] = Field(min_length=1, max_length=256)
    """The program and its arguments. They are not passed through a shell."""
    folder: FilePath
    """The working directory. Left out, it is the recipe's folder."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_command(cls, value: Any, info: ValidationInfo) -> Any:
        table = value if isinstance(value, dict) else {"command": value}
        command = table.get("command")
        written = command[-1] if isinstance(command, list) and command else command
        folder = info.context.folder_of(written) if info.context else "."
        return {"folder": os.path.abspath(folder), **table}  # noqa: PTH100

    @field_validator("command", mode="before")
    @classmethod
    def _accept_one_string(cls, command: Any) -> Any:
        return split_command(command) if isinstance(command, str) else command


def split_command(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError:
        raise ValueError("has a quote that is never closed") from None


class GameOver(Options):
    at: tuple[Offset, Offset]
    """The [x, y] in the game's region of the image's top left corner, or of the pixel."""
    picture: EmbeddedImage | None = None
    """An image file of what appears there only when the game is over. It matches in any colours."""
    threshold: float = Field(default=0.8, gt=0, le=1)
    """The lowest absolute correlation between the image and the screen that counts as a match."""
    color: tuple[Byte, Byte, Byte] | None = None
    """The [red, green, blue] that the pixel has only when the game is over."""
    tolerance: Byte = 10
    """How far each channel of the pixel may differ from `color`."""

    @model_validator(mode="after")
    def _need_picture_or_color(self) -> Self:
        if (self.picture is None) == (self.color is None):
            raise ValueError("needs either a `picture` or a pixel's `color`")
        if self.picture and len(set(unpack(self.picture).getextrema())) == 1:
            raise ValueError("has an image all of one shade. Give a pixel's `color` instead")
        return self


class Score(Options):
    region: Box
    """The [x, y, width, height] of the score, in the game's region."""
    color: tuple[Byte, Byte, Byte] | None = None
    """The [red, green, blue] of the digits, to tell them from whatever passes behind them."""
    digits: EmbeddedImage | None = None
    """An image file of the digits 0 to 9 in ten cells of equal width, as high as `region`. Left
    out: the score is read by OCR, which needs `rapidocr` and `onnxruntime`."""
    start: int | None = None
    """The score at which a game begins. By default it is the first score that is read."""

    @model_validator(mode="after")
    def _digits_fit(self) -> Self:
        if not self.digits:
            return self
        if self.color:
            raise ValueError("has `digits`, which match in any colours. Leave out `color`")
        strip = unpack(self.digits)
        if strip.height != self.region[3]:
            raise ValueError(
                f"has digits {strip.height} pixels high in a region {self.region[3]} high. "
                "Make the two equal"
            )
        split_strip(strip)
        return self


class Follow(Options):
    color: tuple[Byte, Byte, Byte]
    """A [red, green, blue] that only the player has."""
    at: tuple[Offset, Offset]
    """The [x, y] in the game's region at which the agent always sees the player."""


class Reward(Options):
    step: float = 0.0
    """The reward for each step survived."""
    end: float = 0.0
    """The reward when the game is over."""
    score: float = 0.0
    """The reward for each point that the score gains."""


class ScreenOptions(Options):
    actions: Actions
    """The agent's actions, such as ["nothing", "up", "hold shift+left", "click grid 8 6"]. Or
    several such lists, from each of which the agent takes one at every step."""
    factored: bool | None = None
    """Learn a head for each list of `actions`, instead of one for all their combinations. Left
    out: if there are more than 64."""
    launch: Launch | None = None
    """The command that starts the game, and runs until the game is closed. Without one, the game
    must already be on the desktop."""
    visible: bool | None = None
    """Play one game on the desktop. On Linux with `launch`, the default is a private display."""
    display_size: tuple[Length, Length] = (1280, 720)
    """The [width, height] of a private display."""
    monitor: int = Field(default=1, ge=1)
    """The number of the desktop's monitor that shows the game."""
    window: str | bool | None = None
    """The title of the game's window, in which * stands for any text, or true for the window that
    `launch` opens. Left out: true if there is no `region`, and `game_over` is text."""
    region: Box | None = None
    """The [x, y, width, height] of the game in its `window`, or else on the monitor. By default all
    of it. All other coordinates are relative to its top left corner."""
    follow: Follow | None = None
    """Shift the image, before `crop`, so that the player stays in one place. The agent then learns
    what lies around it once, and not for each place that it can be in."""
    crop: Box | None = None
    """The [x, y, width, height] of the part of the region that the agent sees, by default all."""
    size: tuple[Side, Side] = (64, 64)
    """The [width, height] to which the observation is shrunk, by averaging."""
    color: bool = False
    """Give the agent RGB observations instead of grey ones."""
    filters: Filters = Field(default=[])
    """Image filters, applied in order before shrinking: "edges", "invert", or "contrast", which
    shows what stands out from the background as white on black."""
    steps_per_second: Rate = 15
    """How many times per second the agent observes and acts."""
    game_over: GameOver | str | None = None
    """How a game ends: "exit" when its program does, "still" when its image stops for a second (or
    "still 3 seconds"), "after 30 seconds", { at = [x, y], picture = "over.png" } or
    { at = [x, y], color = [255, 0, 0] }."""
    score: Score | None = None
    """Where to read info["score"]: { region = [x, y, width, height] }."""
    reward: Reward = as_written({"step": 1.0})
    """The rewards { step, end, score }: per step survived, at the game's end, and per point."""
    learning_reward: Reward | None = None
    """Rewards for the agent to learn from instead of `reward`, which is still the one reported."""
    countdown_seconds: int = Field(default=5, ge=0, le=600)
    """How long to wait for you to give the focus to a game on the desktop that has no `window`."""
    start: Moves = Field(default=[])
    """The moves that start the first game, such as ["wait 2", "enter"]."""
    restart: Moves = Field(default=[])
    """The moves that start the next game when one is over. "launch" launches it again, which is
    the default if `game_over` is text."""
    settle_seconds: Seconds = 0.0
    """How long to wait between the start of a game and its first step."""
    max_episode_steps: Count = 10_000
    """Truncate an episode after this many steps. A game that qtool launched is launched again."""
    stuck_seconds: float | None = Field(default=30.0, gt=0)
    """Treat the game as hung when its image has not changed for this many seconds."""

    @property
    def is_visible(self) -> bool:
        can_be_private = self.launch is not None and sys.platform == "linux"
        return not can_be_private if self.visible is None else self.visible

    @property
    def choices(self) -> list[list[Press]]:
        """The choices in each dimension of an action."""
        parts: Any = [self.actions] if isinstance(self.actions[0], str) else self.actions
        return list(map(read_choices, parts))

    @property
    def sign(self) -> GameOver | None:
        """What the screen shows when the game is over, if that is how its end is recognised."""
        return self.game_over if isinstance(self.game_over, GameOver) else None

    @property
    def ends_at_exit(self) -> bool:
        return isinstance(self.game_over, str) and self.launch is not None

    def seconds_of(self, ending: Literal["still", "after"]) -> float | None:
        """Return the seconds of `game_over`, if it is of this kind."""
        word, seconds = _read_ending(self.game_over) if isinstance(self.game_over, str) else ("", 0)
        return seconds if word == ending else None

    @property
    def restart_moves(self) -> list[str]:
        return self.restart or ["launch"] * self.ends_at_exit

    @property
    def title(self) -> str | None:
        """The pattern of the window's title, or None if the game is a rectangle of the screen."""
        if self.window is None:
            return "*" if self.ends_at_exit and not self.region else None
        return "*" if self.window is True else self.window or None

    @field_validator("window", mode="before")
    @classmethod
    def _check_the_title(cls, window: Any) -> Any:
        if not isinstance(window, str | bool | None) or window == "":
            raise ValueError("must be the window's title in quotes, or true")
        return window

    @field_validator("game_over", mode="before")
    @classmethod
    def _read_text_or_table(cls, value: Any, info: ValidationInfo) -> Any:
        """Choose the form here, so that a mistake gets that form's message."""
        if isinstance(value, dict):
            return GameOver.model_validate(value, context=info.context)
        if isinstance(value, GameOver | bool | None):
            return value
        _read_ending(text := value if isinstance(value, str) else f"after {value} seconds")
        return text.lower().strip()

    @field_validator("start", "restart", mode="before")
    @classmethod
    def _accept_one_move(cls, moves: Any) -> Any:
        return [moves] if isinstance(moves, str) else moves

    @model_validator(mode="after")
    def _need_the_detectors_used(self) -> Self:
        rewards = [reward for reward in (self.reward, self.learning_reward) if reward]
        if not self.score and any(reward.score for reward in rewards):
            raise ValueError("rewards the score, so it needs env.score to say where that is")
        waits_for_it = Wait(None) in map(read_move, self.start + self.restart)
        if not self.game_over and (waits_for_it or any(reward.end for reward in rewards)):
            raise ValueError(
                "refers to the game's end, so it needs env.game_over to recognise that"
            )
        parts = (part for choices in self.choices for press in choices for part in press.parts)
        if self.follow and any(getattr(getattr(p, "place", None), "grid", None) for p in parts):
            raise ValueError('has a grid, which `follow` would shift. Drop one, or use "move by"')
        if waits_for_it and not self.sign:
            raise ValueError('has "wait game_over", which needs a `picture` or a `color` to see')
        return self

    @model_validator(mode="after")
    def _need_a_launch(self) -> Self:
        if Relaunch() in map(read_move, self.start):
            raise ValueError('has "launch" in env.start, which follows every launch. Leave it out')
        needs = {
            'env.game_over = "exit"': self.game_over == "exit",
            '"launch" in env.restart': Relaunch() in map(read_move, self.restart),
            "a window of any title": not (self.title or "a").strip("* "),
        }
        for what in (what for what, is_used in needs.items() if is_used and not self.launch):
            raise ValueError(f"has {what}, so it needs env.launch to say how to start the game")
        return self
