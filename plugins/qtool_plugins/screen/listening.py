"""Hearing a person's keys and clicks, and which of a game's actions they amount to."""

import math
import struct
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from qtool.plugin import RunError
from qtool_plugins.screen.controls import InputDevice
from qtool_plugins.screen.moves import Box, Click, MoveBy, MoveTo, Part, Place, Press

_X_EVENT = struct.Struct("=BB18xhh8x")  # its type, its key or button, and the pointer's place
_X_BUTTONS = {1: "left", 2: "middle", 3: "right"}
_ON_BOTH_SIDES = ("shift", "ctrl", "alt")
_PYNPUT_NAMES = {"cmd": "command", "page_up": "pageup", "page_down": "pagedown"}
_SECONDS_TO_START = 5


class EventSource(ABC):
    """Receives the real keyboard's and mouse's events, on a thread."""

    keys: Collection[str]
    """The keys to hear. Every other is discarded at once."""

    def start(self, device: InputDevice) -> None:
        """Listen until the process ends."""
        if sys.platform == "linux":
            self._listen_to_x11(device)
        else:
            self._listen_with_pynput()

    @abstractmethod
    def hear_a_key(self, name: str | None, is_down: bool) -> None: ...

    @abstractmethod
    def hear_a_click(self, button: str | None, x: int, y: int, is_down: bool) -> None: ...

    def _listen_to_x11(self, device: InputDevice) -> None:
        """Use the RECORD extension. pynput would too, but needs a compiler and another Xlib."""
        from Xlib import X, error
        from Xlib.display import Display
        from Xlib.ext import record

        sides = [key + side for key in _ON_BOTH_SIDES for side in ("left", "right")]
        names = {device.code_of(name): name for name in (*self.keys, *sides)}
        display, has_started = Display(), threading.Event()
        if not display.has_extension("RECORD"):
            raise RunError("This X server lacks the RECORD extension, so no keys can be heard.")

        def receive(reply: Any) -> None:
            has_started.set()
            events = reply.data if reply.category == record.FromServer else b""
            for kind, code, x, y in _X_EVENT.iter_unpack(events):
                if kind in (X.KeyPress, X.KeyRelease):
                    self.hear_a_key(names.get(code), kind == X.KeyPress)
                else:
                    self.hear_a_click(_X_BUTTONS.get(code), x, y, kind == X.ButtonPress)

        unwanted = ("core_requests", "core_replies", "delivered_events", "errors")
        wanted: dict[str, Any] = dict.fromkeys(unwanted, (0, 0))
        wanted |= dict.fromkeys(("ext_requests", "ext_replies"), (0, 0, 0, 0))
        wanted |= dict.fromkeys(("client_started", "client_died"), False)
        wanted["device_events"] = X.KeyPress, X.ButtonRelease
        context = display.record_create_context(0, [record.AllClients], [wanted])

        def listen() -> None:
            with suppress(error.ConnectionClosedError):  # the next capture reports it
                display.record_enable_context(context, receive)

        threading.Thread(target=listen, daemon=True).start()
        has_started.wait(_SECONDS_TO_START)

    def _listen_with_pynput(self) -> None:
        from pynput import keyboard, mouse

        def name_of(key: Any) -> str:
            name = getattr(key, "name", None) or (getattr(key, "char", None) or "").lower()
            base, _, side = name.partition("_")
            if base in _ON_BOTH_SIDES:
                return base + ("right" if side == "r" else "left")
            return _PYNPUT_NAMES.get(name, name)

        keyboard.Listener(
            on_press=lambda key: self.hear_a_key(name_of(key), is_down=True),
            on_release=lambda key: self.hear_a_key(name_of(key), is_down=False),
        ).start()
        mouse.Listener(
            on_click=lambda x, y, button, is_down: self.hear_a_click(button.name, x, y, is_down)
        ).start()


class Listener(EventSource):
    """Collects presses as events, so that a tap between two frames is not missed."""

    def __init__(self, dimensions: Sequence[Sequence[Press]]) -> None:
        self._dimensions = dimensions
        self._parts = {part for choices in dimensions for press in choices for part in press.parts}
        self.keys = {part for part in self._parts if isinstance(part, str)}
        self._lock = threading.Lock()
        self._down: set[Part] = set()
        self._pressed: list[Part] = []
        self._latest = [0] * len(dimensions)
        self._pointer: tuple[int, int] | None = None
        self.region: Box = (0, 0, 0, 0)
        """The game's box on the desktop. A click outside it is not the game's."""
        self.grid_area: Box = (0, 0, 0, 0)

    def take(self, pointer: tuple[int, int]) -> list[int]:
        """Return each dimension's choice that fits best what was pressed since the last call.

        A tap counts once, however long its key stays down. Of two that fit, the one with more
        parts wins, and then the one pressed last. With no fit, the previous choice goes on.
        """
        with self._lock:
            pressed, self._pressed, down = self._pressed, [], set(self._down)
        pressed = [*self._movements(pointer), *pressed]

        def fit(action: Press) -> tuple[int, int]:
            latest = max((i for i, part in enumerate(pressed) if part in action.parts), default=-1)
            is_new = action.is_held or not action.parts or latest >= 0
            fits = is_new and down.union(pressed).issuperset(action.parts)
            return (len(action.parts), latest) if fits else (-1, -1)

        for dimension, choices in enumerate(self._dimensions):
            if max(fits := list(map(fit, choices)))[0] >= 0:
                self._latest[dimension] = fits.index(max(fits))
        return list(self._latest)

    def _movements(self, pointer: tuple[int, int]) -> Iterator[Part]:
        """Yield the actions' movements that are nearest to the pointer's, if it has moved."""
        before, self._pointer = self._pointer or pointer, pointer
        if (shift := (pointer[0] - before[0], pointer[1] - before[1])) == (0, 0):
            return
        if places := [part for part in self._parts if isinstance(part, MoveTo)]:
            yield min(places, key=lambda move: self._distance(move.place, *pointer))
        shifts = [MoveBy(0, 0), *(part for part in self._parts if isinstance(part, MoveBy))]
        yield min(shifts, key=lambda move: math.dist((move.x, move.y), shift))

    def _distance(self, place: Place | None, x: int, y: int) -> float:
        inside = x - self.region[0], y - self.region[1]
        return math.dist(place.pixel(self.grid_area), inside) if place else 0

    def hear_a_key(self, name: str | None, is_down: bool) -> None:
        sideless = (name or "").removesuffix("left").removesuffix("right")
        for key in {name, sideless}.intersection(self.keys):
            self._hear(key, is_down)

    def hear_a_click(self, button: str | None, x: int, y: int, is_down: bool) -> None:
        """A click counts as the nearest one among the actions."""
        own = [part for part in self._parts if isinstance(part, Click) and part.button == button]
        left, top, width, height = self.region
        if not is_down:
            for click in own:
                self._hear(click, is_down=False)
        elif own and 0 <= x - left < width and 0 <= y - top < height:
            self._hear(min(own, key=lambda click: self._distance(click.place, x, y)), is_down=True)

    def _hear(self, part: Any, is_down: bool) -> None:
        with self._lock:
            if is_down and part not in self._down:  # else the keyboard is repeating it
                self._pressed.append(part)
            (self._down.add if is_down else self._down.discard)(part)
