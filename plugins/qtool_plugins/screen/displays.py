"""The display that a game is on: the user's desktop, or a private X server."""

import os
import secrets
import shutil
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from qtool.plugin import InputError, RunError
from qtool_plugins.screen import processes

_LOCAL_FAMILY = 256


def check_xvfb() -> str:
    if sys.platform != "linux":
        raise InputError("A private display needs Linux. Set env.visible = true.")
    if not (program := shutil.which("Xvfb")):
        raise InputError(
            "A private display needs Xvfb. Install it (sudo apt install xvfb), or set "
            "env.visible = true to play on the desktop."
        )
    return program


def check_desktop() -> None:
    if sys.platform != "linux":
        return
    private = "or have qtool start the game on a private display, with env.launch."
    if os.environ.get("WAYLAND_DISPLAY") or os.environ.get("XDG_SESSION_TYPE") == "wayland":
        raise InputError(
            "This is a Wayland desktop, which lets no program read the screen or press keys. "
            f"Log in to an X11 session, {private}"
        )
    if not os.environ.get("DISPLAY"):
        raise InputError(f"There is no display: DISPLAY is not set. Use a desktop, {private}")


@contextmanager
def private_display(size: tuple[int, int], folder: Path) -> Iterator[None]:
    """From now on this process and its children see only the new display."""
    authority, cookie = folder / "Xauthority", secrets.token_bytes(16)
    _write_authority(authority, "", cookie)
    reading, writing = os.pipe()
    screen = f"-screen 0 {size[0]}x{size[1]}x24 -nolisten tcp -noreset -displayfd {writing}"
    words = [check_xvfb(), *screen.split(), "-auth", str(authority)]
    server = processes.start(words, pass_fds=[writing])
    try:
        os.close(writing)
        with os.fdopen(reading) as pipe:
            number = pipe.readline().strip()
        if not number:
            raise RunError("Xvfb did not start. Run `Xvfb :99` to see why.")
        _write_authority(authority, number, cookie)
        os.environ.update(DISPLAY=f":{number}", XAUTHORITY=str(authority), XDG_SESSION_TYPE="x11")
        for name in ("WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "QT_QPA_PLATFORM"):
            os.environ.pop(name, None)
        yield
    finally:
        processes.end(server)


def focus_the_window() -> tuple[int, int, int, int] | None:
    """A private display has no window manager to do it. Gives the window's box, if there is one."""
    from Xlib import X
    from Xlib.display import Display
    from Xlib.error import XError

    with closing(Display()) as display:
        try:
            for window in reversed(display.screen().root.query_tree().children):
                if window.get_attributes().map_state == X.IsViewable:
                    window.set_input_focus(X.RevertToPointerRoot, X.CurrentTime)
                    place = window.get_geometry()
                    return place.x, place.y, place.width, place.height
        except XError:  # a window that has just gone
            pass
    return None


def _write_authority(path: Path, number: str, cookie: bytes) -> None:
    """Without the cookie, any user of this machine could watch the display and type on it."""
    fields = (socket.gethostname().encode(), number.encode(), b"MIT-MAGIC-COOKIE-1", cookie)
    record = b"".join(struct.pack(">H", len(field)) + field for field in fields)
    path.write_bytes(struct.pack(">H", _LOCAL_FAMILY) + record)
