"""Parses a recipe's moves ("up", "hold shift+left", "click 40 12", "wait 1") and performs them."""

import os
import re
import string
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from qtool.plugin import InputError, RunError, suggest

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
    """Keep them down until a later press does not hold them."""


@dataclass(frozen=True)
class Wait:
    seconds: float | None
    """None waits until the game is over."""


def read_press(text: str) -> Press:
    words = text.lower().split()
    if words in ([], ["nothing"], ["none"]):
        return Press()
    manner = words.pop(0) if words[0] in ("tap", "hold") and words[1:] else "tap"
    parts = (_read_part(part.strip()) for part in " ".join(words).split("+"))
    return Press(tuple(dict.fromkeys(parts)), is_held=manner == "hold")


def read_move(text: str) -> Press | Wait:
    """Parse one move of `env.start` or `env.restart`: a press or a wait."""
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
    key = _ALIASES.get(text, text)
    if key not in KEYS:
        raise ValueError(f"names an unknown key, `{text[:40]}`. {suggest(key, KEYS)}".rstrip("."))
    return key


class InputDevice:
    """The keyboard and mouse. PyAutoGUI binds to a display on import, so a process has only one."""

    def __init__(self, *, has_fail_safe: bool) -> None:
        sys.modules["mouseinfo"] = None  # type: ignore[assignment]  # it exits where Tk is missing
        authority = Path(os.environ.get("XAUTHORITY") or Path.home() / ".Xauthority")
        if sys.platform == "linux" and not authority.exists():  # Xlib wants one, even if X does not
            os.environ["XAUTHORITY"] = os.devnull
        with redirect_stdout(None):
            import pyautogui
        self._gui = pyautogui
        self._gui.PAUSE = self._gui.DARWIN_CATCH_UP_TIME = 0
        self._gui.FAILSAFE = False  # its own check would also refuse to release a key
        self._has_fail_safe = has_fail_safe
        self._down: list[str | Click] = []

    def check(self, presses: Iterable[Press]) -> None:
        for part in (part for press in presses for part in press.parts):
            # On X11 a key that the layout lacks has the code 0. On macOS that is the code of A.
            code = isinstance(part, Click) or self.code_of(part)
            if code is None or (code == 0 and sys.platform == "linux"):
                raise InputError(f"This keyboard has no key `{part}`. Use another.")

    def code_of(self, key: str) -> int | None:
        return self._gui.platformModule.keyboardMapping.get(key)

    def pointer(self) -> tuple[int, int]:
        x, y = self._gui.position()
        return x, y

    def check_the_fail_safe(self) -> None:
        if self._has_fail_safe and self.pointer() in self._gui.FAILSAFE_POINTS:
            raise RunError(
                "The pointer is in a corner of the screen, which is PyAutoGUI's fail-safe. "
                "Move it away before going on."
            )

    def press(self, press: Press, corner: tuple[int, int]) -> None:
        """Perform a press. The coordinates of a click are relative to `corner`."""
        self.check_the_fail_safe()
        self.release(keep=press.parts if press.is_held else ())
        for part in press.parts:
            if part not in self._down:
                self._down.append(part)
                if isinstance(part, Click):
                    self._gui.mouseDown(corner[0] + part.x, corner[1] + part.y, part.button)
                else:
                    self._gui.keyDown(part)
        if not press.is_held:
            self.release()

    def release(self, keep: tuple[str | Click, ...] = ()) -> None:
        for part in self._down[::-1]:
            if part not in keep:
                self._lift(part)
                self._down.remove(part)

    def release_held(self, presses: Iterable[Press]) -> None:
        """Release the keys that a killed process may have left held down."""
        for part in {part for press in presses if press.is_held for part in press.parts}:
            self._lift(part)

    def _lift(self, part: str | Click) -> None:
        if isinstance(part, Click):
            self._gui.mouseUp(button=part.button)
        else:
            self._gui.keyUp(part)
