"""What a recipe says of an Atari game. Reading it imports no emulator."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from qtool.plugin import Count, Fraction, Options, as_written

SCREEN_HEIGHT, SCREEN_WIDTH = 210, 160
_FEWEST_ROWS = 16

_Side = Annotated[Count, Field(le=512)]
_Row = Annotated[int, Field(ge=0, le=SCREEN_HEIGHT)]


class AtariOptions(Options):
    id: str
    """The game, as "Pong", "ms_pacman" or "ALE/Breakout-v5". A version changes no setting."""
    size: tuple[_Side, _Side] = as_written(84)
    """The picture is shrunk to this many pixels a side, or to [width, height]."""
    crop_rows: tuple[_Row, _Row] = (0, SCREEN_HEIGHT)
    """Show only from this row of the screen's 210 to that one, such as to leave out the score."""
    grey: bool = True
    """false: in colour."""
    frame_skip: Count = Field(default=4, le=1000)
    """An action is held for this many frames."""
    max_pool: bool = True
    """Show the brighter of a step's last two frames, as some games draw on every other one."""
    max_noops: int = Field(default=30, ge=0, le=10_000)
    """A game begins with a random number of idle frames, up to this many."""
    fire: bool = True
    """The first step of each life presses FIRE, whatever is chosen, as some games wait for it."""
    sticky_actions: Fraction = 0.25
    """The probability, at each frame, that the previous action goes on instead. The shipped
    recipes have 0, as their papers do."""
    life_loss: bool = False
    """A lost life is terminal, for learning only. The game goes on, and is reported whole."""
    all_actions: bool = False
    """Offer all 18 actions, and not only those that the game uses."""
    max_episode_steps: Count | None = 27_000
    """The time limit: by default half an hour of play at a frame skip of 4. false: none."""
    steps_per_seed: Count = 4000
    """After this many steps a copy's next game gets a new seed, which holds all copies up for a
    tenth of a second. A resume plays again all steps since the last."""
    threads: int = Field(default=0, ge=0, le=1024)
    """How many copies are emulated at once. 0: one per core. It changes no result."""

    @field_validator("size", mode="before")
    @classmethod
    def _one_side_makes_a_square(cls, size: Any) -> Any:
        return size if isinstance(size, list | tuple) else (size, size)

    @field_validator("crop_rows")
    @classmethod
    def _leaves_a_picture(cls, rows: tuple[int, int]) -> tuple[int, int]:
        if rows[1] - rows[0] < _FEWEST_ROWS:
            raise ValueError(f"must be [top, bottom], at least {_FEWEST_ROWS} rows apart")
        return rows
