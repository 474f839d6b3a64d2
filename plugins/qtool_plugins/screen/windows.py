"""Finding a game's window on the desktop, and telling whether it has the keyboard focus."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qtool_plugins.screen.moves import Box


@dataclass(frozen=True)
class Window:
    number: int
    title: str
    box: Box
    """Its inside, without the title bar and the borders."""

    def has_title(self, pattern: str) -> bool:
        """Match the whole title, because a terminal's often has the game's name in it."""
        rest, parts = self.title.casefold().strip(), pattern.casefold().strip().split("*")
        if len(parts) == 1:
            return rest == parts[0]
        if not rest.startswith(parts[0]):
            return False
        rest = rest.removeprefix(parts[0])
        for part in filter(None, parts[1:-1]):
            if part not in rest:
                return False
            rest = rest.partition(part)[2]
        return rest.endswith(parts[-1])


class GameWindow:
    """The game's window: the first that has the focus where the game is, unless `choose` set it.

    Create it before launching a game, so that it cannot take an older window for the game's.
    """

    def __init__(self, *, is_yet_to_open: bool = False) -> None:
        self._system: Any = {"win32": _Windows, "darwin": _Quartz}.get(sys.platform, _X11)()
        self._older: set[int] = set()
        self._number: int | None = None
        self.is_chosen = False
        if is_yet_to_open:
            self.forget_the_open_windows()

    def forget_the_open_windows(self) -> None:
        self._older = {window.number for window in self._system.windows()}
        self._number, self.is_chosen = None, False

    def candidates(self) -> list[Window]:
        return [window for window in self._system.windows() if window.number not in self._older]

    def choose(self, fits: Callable[[Window], bool]) -> bool:
        """Take the largest window that fits, and return whether there is one."""
        if found := list(filter(fits, self.candidates())):
            self._number = max(found, key=lambda window: window.box[2] * window.box[3]).number
            self.is_chosen = True
        return bool(found)

    def box(self) -> Box | None:
        """Return where the chosen window is now, or None if it has closed."""
        return None if self._number is None else self._system.box(self._number)

    def title(self) -> str:
        return next((w.title for w in self._system.windows() if w.number == self._number), "")

    def owner_of(self, window: Window) -> int | None:
        """Return the id of the process that has opened a window, if the system tells."""
        return self._system.owner(window.number)

    def is_on_top_at(self, x: int, y: int) -> bool:
        return self._number is None or self._system.is_on_top(self._number, x, y)

    def has_focus(self, region: Box) -> bool:
        if self._number is None:
            there = (w.number for w in self.candidates() if _mostly_overlap(w.box, region))
            self._number = next(filter(self._system.has_focus, there), None)
        return self._number is not None and self._system.has_focus(self._number)

    def bring_into_view(self, screen: Box) -> None:
        """Do a window manager's job on a private display: focus the window, and place it."""
        if isinstance(self._system, _X11) and self._number and (box := self.box()):
            self._system.focus(self._number, move_to_the_corner=not is_inside(box, screen))


def is_inside(box: Box, outer: Box) -> bool:
    return all(outer[i] <= box[i] <= outer[i] + outer[i + 2] - box[i + 2] for i in (0, 1))


def _mostly_overlap(first: Box, second: Box) -> bool:
    width, height = (
        max(min(first[i] + first[i + 2], second[i] + second[i + 2]) - max(first[i], second[i]), 0)
        for i in (0, 1)
    )
    return 2 * width * height >= min(first[2] * first[3], second[2] * second[3])


class _X11:
    """Questions about X windows, by their ids. Any of them may close while it is asked about."""

    def __init__(self) -> None:
        from Xlib import X, error
        from Xlib.display import Display

        self._display, self._constants, self._gone = Display(), X, suppress(error.XError)
        self._display.set_error_handler(lambda *_: None)
        self._root = self._display.screen().root

    def _window(self, number: int) -> Any:
        return self._display.create_resource_object("window", number)

    def _property(self, window: Any, name: str) -> Any:
        atom = self._display.get_atom(name)
        found = window.get_full_property(atom, self._constants.AnyPropertyType)
        return found.value if found else b""

    def windows(self) -> Iterator[Window]:
        for outer in self._root.query_tree().children:
            with self._gone:
                state = outer.get_attributes()
                if state.map_state == self._constants.IsViewable and not state.override_redirect:
                    window = next(self._managed_in(outer), outer)
                    if box := self.box(window.id):
                        yield Window(window.id, self._title(window), box)

    def _title(self, window: Any) -> str:
        title = self._property(window, "_NET_WM_NAME") or self._property(window, "WM_NAME")
        return title if isinstance(title, str) else title.decode(errors="replace")

    def _managed_in(self, window: Any) -> Iterator[Any]:
        """Yield the programs' own windows inside a frame that a window manager has made."""
        if len(self._property(window, "WM_STATE")):
            yield window
        else:
            for child in window.query_tree().children:
                yield from self._managed_in(child)

    def box(self, number: int) -> Box | None:
        with self._gone:
            window = self._window(number)
            size, corner = window.get_geometry(), self._root.translate_coords(window, 0, 0)
            return corner.x, corner.y, size.width, size.height
        return None

    def has_focus(self, number: int) -> bool:
        focus = self._display.get_input_focus().focus
        if focus == self._constants.PointerRoot:  # as without a window manager
            focus = self._root.query_pointer().child
        outermost = self._outermost(focus.id) if hasattr(focus, "id") else None
        return outermost is not None and outermost == self._outermost(number)

    def is_on_top(self, number: int, x: int, y: int) -> bool:
        child = self._root.translate_coords(self._root, x, y).child
        return getattr(child, "id", None) == self._outermost(number)

    def owner(self, number: int) -> int | None:
        """Ask the X-Resource extension, because not every toolkit sets _NET_WM_PID."""
        from Xlib.protocol import rq

        class QueryClientIds(rq.ReplyRequest):  # type: ignore[misc]
            _request = rq.Struct(
                *(rq.Card8("opcode"), rq.Opcode(4), rq.RequestLength()),
                *(rq.Card32("count"), rq.Card32("client"), rq.Card32("mask")),
            )
            _reply = rq.Struct(
                *(rq.ReplyCode(), rq.Pad(1), rq.Card16("sequence_number"), rq.ReplyLength()),
                *(rq.Pad(24), rq.List("words", rq.Card32Obj)),
            )

        with self._gone:
            if extension := self._display.query_extension("X-Resource"):
                asked = {"opcode": extension.major_opcode, "count": 1, "client": number, "mask": 2}
                words = QueryClientIds(display=self._display.display, **asked).words
                return words[3] if len(words) > 3 else None
        return None

    def _outermost(self, number: int) -> int | None:
        """Return the window itself, or the frame that a window manager has put around it."""
        with self._gone:
            while hasattr(parent := self._window(number).query_tree().parent, "id"):
                if parent.id == self._root.id:
                    return number
                number = parent.id
        return None

    def focus(self, number: int, *, move_to_the_corner: bool) -> None:
        window = self._window(number)
        if move_to_the_corner:
            window.configure(x=0, y=0)
        window.set_input_focus(self._constants.RevertToPointerRoot, self._constants.CurrentTime)
        self._display.sync()


class _Windows:
    def __init__(self) -> None:
        from ctypes import wintypes

        self._types, self._user = wintypes, vars(ctypes)["windll"].user32

    def windows(self) -> Iterator[Window]:
        number = 0
        while number := self._user.FindWindowExW(None, number, None, None):
            self._user.GetWindowTextW(number, title := ctypes.create_unicode_buffer(512), 512)
            if self._user.IsWindowVisible(number) and (box := self.box(number)) and all(box[2:]):
                yield Window(number, title.value, box)

    def box(self, number: int) -> Box | None:
        inside, corner = self._types.RECT(), self._types.POINT()
        if not self._user.GetClientRect(number, ctypes.byref(inside)):
            return None
        self._user.ClientToScreen(number, ctypes.byref(corner))
        return corner.x, corner.y, inside.right, inside.bottom

    def has_focus(self, number: int) -> bool:
        return number == self._user.GetForegroundWindow()

    def is_on_top(self, number: int, x: int, y: int) -> bool:
        root_of = 2  # GA_ROOT
        under = self._user.WindowFromPoint(self._types.POINT(x, y))
        return number == self._user.GetAncestor(under, root_of)

    def owner(self, number: int) -> int | None:
        self._user.GetWindowThreadProcessId(number, ctypes.byref(pid := self._types.DWORD()))
        return pid.value or None


class _Quartz:
    """macOS does not tell a window's inside, so here a box includes the title bar."""

    def windows(self) -> Iterator[Window]:
        """Yield the windows from front to back."""
        import Quartz

        return self._listed(Quartz.kCGWindowListOptionOnScreenOnly, 0)

    def box(self, number: int) -> Box | None:
        import Quartz

        found = self._listed(Quartz.kCGWindowListOptionIncludingWindow, number)
        return next((window.box for window in found), None)

    def has_focus(self, number: int) -> bool:
        return number == next((window.number for window in self.windows()), None)

    def is_on_top(self, number: int, x: int, y: int) -> bool:
        under = (window.number for window in self.windows() if is_inside((x, y, 1, 1), window.box))
        return number == next(under, None)

    def owner(self, number: int) -> int | None:
        import Quartz

        found = Quartz.CGWindowListCopyWindowInfo(Quartz.kCGWindowListOptionIncludingWindow, number)
        return next((about["kCGWindowOwnerPID"] for about in found or ()), None)

    def _listed(self, option: int, number: int) -> Iterator[Window]:
        import Quartz

        for about in Quartz.CGWindowListCopyWindowInfo(option, number) or ():
            if about["kCGWindowLayer"] == 0:  # not the menu bar or the dock
                box: Any = (about["kCGWindowBounds"][key] for key in ("X", "Y", "Width", "Height"))
                x, y, width, height = map(int, box)
                title = about.get("kCGWindowName") or about["kCGWindowOwnerName"]
                yield Window(about["kCGWindowNumber"], title, (x, y, width, height))
