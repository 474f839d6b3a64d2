"""The words in which a recipe presses keys: "up", "hold shift+left", "click 40 12", "wait 1"."""

import re
import string
from dataclasses import dataclass

from qtool.plugin import suggest

# Those that PyAutoGUI presses without adding Shift. It passes over any other name in silence.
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
_ALSO_CALLED = {"escape": "esc", "return": "enter", "control": "ctrl", "cmd": "command"}
_CLICK = re.compile(r"(?:(left|middle|right)[- ])?click (\d{1,5})[ ,]+(\d{1,5})")
LONGEST_WAIT_SECONDS = 600


@dataclass(frozen=True)
class Click:
    button: str
    x: int
    y: int


@dataclass(frozen=True)
class Press:
    """Keys and mouse buttons that go down together."""

    parts: tuple[str | Click, ...] = ()
    is_held: bool = False
    """They stay down until a press that does not hold them."""


@dataclass(frozen=True)
class Wait:
    seconds: float | None
    """None: until the game is over."""


def read_press(text: str) -> Press:
    words = text.lower().split()
    if words in ([], ["nothing"], ["none"]):
        return Press()
    manner = words.pop(0) if words[0] in ("tap", "hold") and words[1:] else "tap"
    parts = (_read_part(part.strip()) for part in " ".join(words).split("+"))
    return Press(tuple(dict.fromkeys(parts)), is_held=manner == "hold")


def read_move(text: str) -> Press | Wait:
    """A step of a sequence, which may also wait."""
    match text.lower().split():
        case ["wait", "game_over"]:
            return Wait(None)
        case ["wait", *time]:
            found = re.fullmatch(r"(\d*\.?\d+)s?", "".join(time))
            if not found or float(found[1]) > LONGEST_WAIT_SECONDS:
                raise ValueError(
                    f'must give at most {LONGEST_WAIT_SECONDS} seconds, as in "wait 0.5", '
                    'or be "wait game_over"'
                )
            return Wait(float(found[1]))
    return read_press(text)


def _read_part(text: str) -> str | Click:
    if found := _CLICK.fullmatch(text):
        return Click(found[1] or "left", int(found[2]), int(found[3]))
    if "click" in text:
        raise ValueError('must say where to click, from the region\'s corner, as in "click 40 12"')
    key = _ALSO_CALLED.get(text, text)
    if key not in KEYS:
        raise ValueError(f"names an unknown key, `{text[:40]}`. {suggest(key, KEYS)}".rstrip("."))
    return key
