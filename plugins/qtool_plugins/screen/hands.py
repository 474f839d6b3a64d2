"""Pressing keys and mouse buttons, and letting go of them."""

import os
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from qtool.plugin import InputError, RunError
from qtool_plugins.screen.moves import Click, Press


class Hands:
    """PyAutoGUI keeps to the display that it was imported on, so a process plays on only one."""

    def __init__(self, *, has_fail_safe: bool) -> None:
        self._gui = _import_pyautogui()
        self._gui.PAUSE = self._gui.DARWIN_CATCH_UP_TIME = 0
        self._gui.FAILSAFE = False  # its own check would also refuse to let a key go
        self._has_fail_safe = has_fail_safe
        self._down: list[str | Click] = []

    def check(self, presses: Iterable[Press]) -> None:
        for part in (part for press in presses for part in press.parts):
            # On X11 a key that the layout lacks has the code 0. On macOS that is the code of A.
            code = isinstance(part, Click) or self._gui.platformModule.keyboardMapping.get(part)
            if code is None or (code == 0 and sys.platform == "linux"):
                raise InputError(f"This keyboard has no key `{part}`. Use another.")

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
        """Clicks count from the corner."""
        self.check_the_fail_safe()
        self.let_go(but=press.parts if press.is_held else ())
        for part in press.parts:
            if part not in self._down:
                self._down.append(part)
                if isinstance(part, Click):
                    self._gui.mouseDown(corner[0] + part.x, corner[1] + part.y, part.button)
                else:
                    self._gui.keyDown(part)
        if not press.is_held:
            self.let_go()

    def let_go(self, but: tuple[str | Click, ...] = ()) -> None:
        for part in self._down[::-1]:
            if part not in but:
                self._lift(part)
                self._down.remove(part)

    def let_go_of(self, presses: Iterable[Press]) -> None:
        """Of what a process that was killed may have left down."""
        for part in {part for press in presses if press.is_held for part in press.parts}:
            self._lift(part)

    def _lift(self, part: str | Click) -> None:
        if isinstance(part, Click):
            self._gui.mouseUp(button=part.button)
        else:
            self._gui.keyUp(part)


def _import_pyautogui() -> Any:
    sys.modules["mouseinfo"] = None  # type: ignore[assignment]  # it exits where Tk is missing
    authority = Path(os.environ.get("XAUTHORITY") or Path.home() / ".Xauthority")
    if sys.platform == "linux" and not authority.exists():  # Xlib wants one, even if X does not
        os.environ["XAUTHORITY"] = os.devnull
    with redirect_stdout(None):
        import pyautogui
    return pyautogui
