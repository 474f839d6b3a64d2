"""Parses a recipe's moves, such as "up", "hold shift+left", "click grid 8 6" and "wait 1"."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from qtool.plugin import suggest

# The keys that PyAutoGUI presses without adding Shift. It silently ignores unknown names.
_NAMED_KEYS = (
    "up down left right space enter esc tab backspace delete insert home end pageup pagedown "
    "shift shiftleft shiftright ctrl ctrlleft ctrlright alt altleft altright win command option "
    "capslock pause add subtract multiply divide decimal"
)
KEYS = (
    *_NAMED_KEYS.split(),
    *(string.ascii_lowercase + string.digits + "`-=[]\\;',./"),
    *(f"f{number}" for number in range(1, 13)),
    *(f"num{number}" for number in range(10)),
)
_ALIASES = {"escape": "esc", "return": "enter", "control": "ctrl", "cmd": "command"}
_PLACE = r"(grid )?(\d{1,5})(?:[ ,]+| ?x ?)(\d{1,5})"
_CLICK = re.compile(rf"(?:(left|middle|right)[- ])?click(?: {_PLACE})?")
_MOVE_TO = re.compile(rf"move to {_PLACE}")
_MOVE_BY = re.compile(r"move by (-?\d{1,5})[ ,]+(-?\d{1,5})")
LONGEST_WAIT_SECONDS = 600
MOST_CHOICES = 1024

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Place:
    """A pixel of the game's region, or a cell of a grid of (columns, rows)."""

    x: int
    y: int
    grid: tuple[int, int] | None = None

    def pixel(self, area: Box) -> tuple[int, int]:
        """Return the place in the game's region. `area` is the part of it that a grid covers."""
        if not self.grid:
            return self.x, self.y
        return (
            area[0] + int((self.x + 0.5) * area[2] / self.grid[0]),
            area[1] + int((self.y + 0.5) * area[3] / self.grid[1]),
        )


@dataclass(frozen=True)
class Click:
    button: str
    place: Place | None = None
    """None clicks where the pointer is."""


@dataclass(frozen=True)
class MoveTo:
    place: Place


@dataclass(frozen=True)
class MoveBy:
    x: int
    y: int


Part = str | Click | MoveTo | MoveBy


@dataclass(frozen=True)
class Press:
    """Keys and mouse buttons that go down together, and movements of the pointer."""

    parts: tuple[Part, ...] = ()
    is_held: bool = False
    """Keep them down until a later press does not hold them."""


@dataclass(frozen=True)
class Wait:
    seconds: float | None
    """None waits until the game is over."""


@dataclass(frozen=True)
class Relaunch:
    """End the game's program, launch it again and perform `env.start`."""


def read_choices(texts: Sequence[str]) -> list[Press]:
    """Parse a list of actions. One with a grid stands for an action per cell, row by row."""
    choices: list[Press] = []
    for press in (press for text in texts for press in _presses(text)):
        if len(choices) == MOST_CHOICES:
            raise ValueError(f"makes more than {MOST_CHOICES:,} actions. Use a coarser grid")
        choices.append(press)
    return choices


def read_press(text: str) -> Press:
    press, *others = read_choices([text])
    if others:
        raise ValueError('has a grid, which only env.actions can have. Write "click 40 12"')
    return press


def read_move(text: str) -> Press | Wait | Relaunch:
    """Parse one move of `env.start` or `env.restart`."""
    match text.lower().split():
        case ["launch"]:
            return Relaunch()
        case ["wait", "game_over"]:
            return Wait(None)
        case ["wait", *time]:
            if (seconds := read_seconds(time)) is None or seconds > LONGEST_WAIT_SECONDS:
                raise ValueError(
                    f'must give at most {LONGEST_WAIT_SECONDS} seconds, as in "wait 0.5", '
                    'or be "wait game_over"'
                )
            return Wait(seconds)
    return read_press(text)


def read_seconds(words: Sequence[str]) -> float | None:
    found = re.fullmatch(r"(\d{0,9}\.?\d{1,9})(?:s|seconds?|(min(?:utes?)?))?", "".join(words))
    return float(found[1]) * (60 if found[2] else 1) if found else None


def _presses(text: str) -> Iterator[Press]:
    words = text.lower().split()
    if words in ([], ["nothing"], ["none"]):
        yield Press()
        return
    manner = words.pop(0) if words[0] in ("tap", "hold") and words[1:] else "tap"
    chord = re.sub(r"(?<=move by )\+|(?<=\d[ ,])\+(?=\d)|(?<=\d, )\+(?=\d)", "", " ".join(words))
    for parts in product(*(_read_part(part.strip()) for part in chord.split("+"))):
        yield Press(tuple(dict.fromkeys(parts)), is_held=manner == "hold")


def _read_part(text: str) -> Sequence[Part]:
    if found := _CLICK.fullmatch(text):
        places = _places(*found.groups()[1:]) if found[3] else [None]
        return [Click(found[1] or "left", place) for place in places]
    if found := _MOVE_TO.fullmatch(text):
        return list(map(MoveTo, _places(*found.groups())))
    if found := _MOVE_BY.fullmatch(text):
        return [MoveBy(int(found[1]), int(found[2]))]
    if "click" in text:
        raise ValueError('must be like "click 40 12", "click grid 8 6", "right click" or "click"')
    if "move" in text:
        raise ValueError('must be like "move by -20 0", "move to 40 12" or "move to grid 8 1"')
    key = _ALIASES.get(text, text)
    if key not in KEYS:
        raise ValueError(f"names an unknown key, `{text[:40]}`. {suggest(key, KEYS)}".rstrip("."))
    return [key]


def _places(is_a_grid: str | None, first: str, second: str) -> list[Place]:
    x, y = int(first), int(second)
    if not is_a_grid:
        return [Place(x, y)]
    if not 1 <= x * y <= MOST_CHOICES:
        raise ValueError(f"needs a grid of 1 to {MOST_CHOICES:,} cells")
    return [Place(column, row, (x, y)) for row in range(y) for column in range(x)]
