"""Finding a game's window on the desktop, and telling whether it has the keyboard focus."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from qtool_plugins.screen.options import Box


class GameWindow:
    """The game's window: the first that has the focus where the game is, unless `find` set it.

    Create it before launching a game, so that it cannot take an older window for the game's.
    """

    def __init__(self, *, is_yet_to_open: bool) -> None:
        self._x11 = _X11() if sys.platform == "linux" else None
        self._older = set(self._x11.windows()) if self._x11 and is_yet_to_open else set()
        self._found: Any = None
        self._identity: object = None

    def new_sizes(self) -> list[tuple[int, int]]:
        """Return the sizes of the windows that have opened since, on X11."""
        return [box[2:] for box in self._new().values()]

    def find(self, size: tuple[int, int]) -> bool:
        """Look for a new window of this size, on X11."""
        for window in (window for window, box in self._new().items() if box[2:] == size):
            self._found = window
        return self._found is not None

    def _new(self) -> dict[Any, Box]:
        windows = self._x11.windows() if self._x11 else {}
        return {window: box for window, box in windows.items() if window not in self._older}

    def box(self) -> Box | None:
        """Return where the window from `find` is now."""
        return self._x11.box(self._found) if self._x11 and self._found else None

    def has_focus(self, region: Box) -> bool:
        if not self._x11:
            focused = _application_in_front()
        elif (focused := self._x11.focused()) is None or focused in self._older:
            return False
        elif self._found:
            return focused == self._x11.outermost(self._found)
        elif self._identity is None and not _mostly_overlap(self._x11.box(focused), region):
            return False
        self._identity = focused if self._identity is None else self._identity
        return focused == self._identity


def _mostly_overlap(first: Box | None, second: Box) -> bool:
    if first is None:
        return False
    width, height = (
        max(min(first[i] + first[i + 2], second[i] + second[i + 2]) - max(first[i], second[i]), 0)
        for i in (0, 1)
    )
    return 2 * width * height >= min(first[2] * first[3], second[2] * second[3])


def _application_in_front() -> object:
    if sys.platform == "win32":
        return ctypes.windll.user32.GetForegroundWindow()
    from AppKit import NSWorkspace

    return NSWorkspace.sharedWorkspace().activeApplication()["NSApplicationProcessIdentifier"]


class _X11:
    """Questions about X windows, by their ids. Any of them may close while it is asked about."""

    def __init__(self) -> None:
        from Xlib import X, error
        from Xlib.display import Display

        self._display, self._constants, self._gone = Display(), X, suppress(error.XError)
        self._root = self._display.screen().root

    def _window(self, number: int) -> Any:
        return self._display.create_resource_object("window", number)

    def windows(self) -> dict[int, Box]:
        """Return the visible windows, each before those inside it."""
        boxes = {window: self.box(window) for window in self._visible_in(self._root)}
        return {window: box for window, box in boxes.items() if box}

    def _visible_in(self, parent: Any) -> Iterator[int]:
        with self._gone:
            for window in parent.query_tree().children:
                with self._gone:
                    if window.get_attributes().map_state == self._constants.IsViewable:
                        yield window.id
                        yield from self._visible_in(window)

    def box(self, number: int) -> Box | None:
        with self._gone:
            window = self._window(number)
            size, corner = window.get_geometry(), self._root.translate_coords(window, 0, 0)
            return corner.x, corner.y, size.width, size.height
        return None

    def focused(self) -> int | None:
        """Return the outermost window that gets the keys."""
        focus = self._display.get_input_focus().focus
        if focus == self._constants.PointerRoot:  # as without a window manager
            focus = self._root.query_pointer().child
        return self.outermost(focus.id) if hasattr(focus, "id") else None

    def outermost(self, number: int) -> int | None:
        """Return the window itself, or the frame that a window manager has put around it."""
        with self._gone:
            while hasattr(parent := self._window(number).query_tree().parent, "id"):
                if parent.id == self._root.id:
                    return number
                number = parent.id
        return None
