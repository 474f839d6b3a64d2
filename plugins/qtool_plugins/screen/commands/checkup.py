"""`qtool screen doctor`: checks that this machine can play screen games."""

import ctypes
import sys
import time
from collections.abc import Callable
from contextlib import closing
from urllib.parse import quote

from rich.console import Console
from rich.text import Text

from qtool.plugin import InputError, RunError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.browser import DISPLAY_SIZE, BrowserGame, find_browser
from qtool_plugins.screen.commands.previewing import local_session
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.moves import read_press
from qtool_plugins.screen.options import ScreenOptions

_PAGE = "<title>qtool</title><body onkeydown='document.body.bgColor=\"black\"' bgcolor=white>"
_ROUND_TRIP_SECONDS = 3
_MAC_PERMISSIONS = {
    "Screen Recording": ("CoreGraphics", "CGPreflightScreenCaptureAccess"),
    "Accessibility": ("ApplicationServices", "AXIsProcessTrusted"),
}


def check_up(console: Console, *, visible: bool, browser: str | None) -> None:
    """Print the result of each check. On Linux the desktop is optional, given a private display."""
    visible, failed = visible or sys.platform != "linux", []

    def report(name: str, check: Callable[[], str], *, is_needed: bool = True) -> bool:
        try:
            verdict, finding = ("ok", "green"), check()
        except (InputError, RunError) as error:
            verdict, finding = ("no", "red" if is_needed else "yellow"), str(error)
            failed.extend([name] * is_needed)
        console.print(Text.assemble(verdict, f"  {name:17}{finding}"), soft_wrap=True)
        return verdict[0] == "ok"

    if report("desktop", _desktop, is_needed=visible):
        report("scaling", _scaling, is_needed=visible)
    report("permissions", _permissions)
    report("private display", desktop.check_xvfb, is_needed=not visible)
    report("browser", lambda: find_browser(browser))
    if not failed:
        report("key", lambda: _round_trip(console, visible, browser))
    if failed:
        raise InputError(f"Games cannot be played here yet. See above: {', '.join(failed)}.")
    console.print(f"Ready to play on {'the desktop' if visible else 'a private display'}.")


def _desktop() -> str:
    desktop.check_desktop()
    with closing(ScreenCapture()) as capture:
        width, height = capture.monitor(1)[2:]
    return f"the first monitor is {width} by {height}" + ", on X11" * (sys.platform == "linux")


def _scaling() -> str:
    with closing(ScreenCapture()) as capture:
        monitor = capture.monitor(1)
        return f"{capture.pixels(monitor).width / monitor[2]:g} pixel(s) to a unit of env.region"


def _permissions() -> str:
    if sys.platform != "darwin":
        return "none are needed"
    for name, (framework, function) in _MAC_PERMISSIONS.items():
        library = ctypes.CDLL(f"/System/Library/Frameworks/{framework}.framework/{framework}")
        if not ctypes.CFUNCTYPE(ctypes.c_bool)((function, library))():
            raise InputError(
                f"Allow this terminal {name} in System Settings, under Privacy & Security."
            )
    return " and ".join(_MAC_PERMISSIONS)


def _round_trip(console: Console, visible: bool, browser: str | None) -> str:
    """Time a key press, using a test page that turns black when it gets one."""
    options = ScreenOptions.model_validate(
        {
            "actions": ["nothing", "space"],
            "visible": visible,
            "display_size": DISPLAY_SIZE,
            "region": (10, 10, 10, 10),
            "game_over": {"at": (0, 0), "color": (0, 0, 0)},
        }
    )
    game = BrowserGame(options, f"data:text/html,{quote(_PAGE)}", browser)
    with local_session(game, console) as session:
        session.pause_without_focus()
        if session.vision.is_over(session.grab()):
            raise RunError("The screen reads as black. Allow this terminal to record it.")
        began = time.perf_counter()
        session.press(read_press("space"))
        while not session.vision.is_over(session.grab()):
            if time.perf_counter() > began + _ROUND_TRIP_SECONDS:
                raise RunError("A key that was pressed did not reach the browser's window.")
            time.sleep(0.001)
        return f"from the press to the screen in {1000 * (time.perf_counter() - began):.0f} ms"
