"""Performs presses with the real keyboard and mouse."""

import ctypes
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from qtool.plugin import InputError, RunError
from qtool_plugins.screen.moves import Box, Click, MoveBy, MoveTo, Part, Press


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
        self._keyboard = _scan_code_keyboard(pyautogui) if sys.platform == "win32" else pyautogui
        self._has_fail_safe = has_fail_safe
        self._down: list[str | Click] = []

    def check(self, presses: Iterable[Press]) -> None:
        for part in (part for press in presses for part in press.parts):
            # On X11 a key that the layout lacks has the code 0. On macOS that is the code of A.
            code = self.code_of(part) if isinstance(part, str) else True
            if code is None or (code == 0 and sys.platform == "linux"):
                raise InputError(f"This keyboard has no key `{part}`. Use another.")

    def code_of(self, key: str) -> int | None:
        if sys.platform == "win32":
            return self._keyboard.KEYBOARD_MAPPING.get(key)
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

    def press(
        self,
        presses: Sequence[Press],
        region: Box,
        grid_area: Box,
        may_click: Callable[[int, int], bool] = lambda x, y: True,
    ) -> None:
        """Perform presses at once. The pointer moves first, and stays inside `region`."""
        self.check_the_fail_safe()
        held = {part for press in presses if press.is_held for part in press.parts}
        self.release(keep=held)
        parts = [part for press in presses for part in press.parts]
        for part in sorted(parts, key=lambda part: isinstance(part, str | Click)):
            if part in self._down:
                continue
            if isinstance(part, str):
                self._down.append(part)
                self._keyboard.keyDown(part)
            elif isinstance(part, Click):
                if may_click(*(target := self._target(part, region, grid_area))):
                    self._down.append(part)
                    self._gui.mouseDown(*target, part.button)
            else:
                self._gui.moveTo(*self._target(part, region, grid_area))
        self.release(keep=held)

    def _target(self, part: Click | MoveTo | MoveBy, region: Box, area: Box) -> tuple[int, int]:
        left, top, width, height = region
        if not isinstance(part, MoveBy) and part.place:
            x, y = part.place.pixel(area)
        else:
            x, y = self.pointer()
            x, y = x - left, y - top
            if not (0 <= x < width and 0 <= y < height):
                x, y = width // 2, height // 2
            if isinstance(part, MoveBy):
                # One pixel from the edge, because a corner of the screen is the fail-safe.
                x, y = min(max(x + part.x, 1), width - 2), min(max(y + part.y, 1), height - 2)
        return left + x, top + y

    def release(self, keep: Collection[Part] = ()) -> None:
        for part in self._down[::-1]:
            if part not in keep:
                self._lift(part)
                self._down.remove(part)

    def release_held(self, presses: Iterable[Press]) -> None:
        """Release the keys that a killed process may have left held down."""
        for part in {part for press in presses if press.is_held for part in press.parts}:
            self._lift(part)

    def _lift(self, part: Part) -> None:
        if isinstance(part, Click):
            self._gui.mouseUp(button=part.button)
        elif isinstance(part, str):
            self._keyboard.keyUp(part)


def _scan_code_keyboard(pyautogui: Any) -> Any:
    """Return a keyboard for Windows that sends scan codes. DirectInput games ignore PyAutoGUI's."""
    import pydirectinput

    pydirectinput.PAUSE, pydirectinput.FAILSAFE = 0, False
    scan_code_of = vars(ctypes)["windll"].user32.MapVirtualKeyW
    # Its table is for a US keyboard. A letter means the key that types it on this one.
    for key, virtual in pyautogui.platformModule.keyboardMapping.items():
        if len(key) == 1 and virtual and virtual > 0 and (code := scan_code_of(virtual & 0xFF, 0)):
            pydirectinput.KEYBOARD_MAPPING[key] = code
    return pydirectinput
