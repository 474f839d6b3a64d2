"""Access to the operating system: displays, screen capture and child processes."""

import ctypes
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from qtool.plugin import InputError, RunError
from qtool_plugins.screen.moves import Box

_LOCAL_FAMILY = 256
_SET_PARENT_DEATH_SIGNAL = 1
OWN_SESSION: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
"""The arguments of `Popen` for a process that Ctrl-C in the terminal does not reach."""


class ScreenCapture:
    """Captures the screen, in the units of the pointer's coordinates.

    On Windows, creating one makes the process DPI-aware, so PyAutoGUI counts true pixels too.
    """

    def __init__(self) -> None:
        import mss

        try:
            self._screen: Any = mss.MSS()
        except mss.ScreenShotError as error:
            raise InputError(
                f"The display cannot be read ({error}). Check DISPLAY, or have qtool start the "
                "game on a private display, with env.launch."
            ) from error

    def monitor(self, number: int) -> Box:
        """Return a monitor's box. Number 0 is all monitors together."""
        monitors = self._screen.monitors
        if number >= len(monitors):
            raise InputError(
                f"env.monitor is {number}, but the last monitor is number {len(monitors) - 1}."
            )
        found = monitors[number]
        return found["left"], found["top"], found["width"], found["height"]

    def pixels(self, box: Box) -> Image.Image:
        """Capture a box at full resolution, which on a Retina display is larger than the box."""
        shot = self._screen.grab(dict(zip(("left", "top", "width", "height"), box, strict=True)))
        return Image.frombytes("RGB", tuple(shot.size), shot.raw, "raw", "BGRX")

    def grab(self, box: Box) -> Image.Image:
        """Capture a box. Any part of it that is off the screen is black."""
        screen = self.monitor(0)
        left, top = (max(box[i], screen[i]) for i in (0, 1))
        right, bottom = (min(box[i] + box[i + 2], screen[i] + screen[i + 2]) for i in (0, 1))
        if (shown := (left, top, right - left, bottom - top)) != box or not all(box[2:]):
            frame = Image.new("RGB", (max(box[2], 1), max(box[3], 1)))
            if min(shown[2:]) > 0:
                frame.paste(self.grab(shown), (left - box[0], top - box[1]))
            return frame
        frame = self.pixels(box)
        return frame if frame.size == box[2:] else frame.resize(box[2:], Image.Resampling.BOX)

    def close(self) -> None:
        self._screen.close()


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
    """Start an Xvfb display, and permanently switch this process and its children to it."""
    authority, cookie = folder / "Xauthority", secrets.token_bytes(16)
    _write_authority(authority, "", cookie)
    reading, writing = os.pipe()
    screen = f"-screen 0 {size[0]}x{size[1]}x24 -nolisten tcp -noreset -displayfd {writing}"
    words = [check_xvfb(), *screen.split(), "-auth", str(authority)]
    server = start_process(words, pass_fds=[writing])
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
        end_process(server)


def focus_the_window() -> Box | None:
    """Focus the top window and return its box, if any. A private display has no window manager."""
    from Xlib import X
    from Xlib.display import Display
    from Xlib.error import XError

    with closing(Display()) as display, suppress(XError):  # a window may have just closed
        for window in reversed(display.screen().root.query_tree().children):
            if window.get_attributes().map_state == X.IsViewable:
                window.set_input_focus(X.RevertToPointerRoot, X.CurrentTime)
                place = window.get_geometry()
                return place.x, place.y, place.width, place.height
    return None


def _write_authority(path: Path, number: str, cookie: bytes) -> None:
    """Write the X cookie that keeps other users from watching the display and typing on it."""
    fields = (socket.gethostname().encode(), number.encode(), b"MIT-MAGIC-COOKIE-1", cookie)
    record = b"".join(struct.pack(">H", len(field)) + field for field in fields)
    path.write_bytes(struct.pack(">H", _LOCAL_FAMILY) + record)


def start_process(
    words: Sequence[str], before: Callable[[], None] | None = None, **how: Any
) -> Any:
    """Start a program in its own session. On Linux it is terminated if this process is killed."""
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    how = quiet | how | OWN_SESSION
    if sys.platform != "linux":
        return subprocess.Popen(words, preexec_fn=before, **how)
    prctl = ctypes.CDLL(None).prctl

    def tie_to_parent() -> None:
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
        if before:
            before()

    return subprocess.Popen(words, preexec_fn=tie_to_parent, **how)


def end_process(process: Any, grace_seconds: float = 2.0) -> None:
    """End a process and all its descendants. It must have been started in its own session."""
    children = []
    if process.poll() is None:
        with suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
    for member in (*children, process):
        with suppress(psutil.Error):
            member.kill()
    if sys.platform != "win32":
        with suppress(OSError):  # what an exited launcher started is not among its children
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def is_started_by(process: Any, pid: int) -> bool:
    """Whether a process id is that of a process, or of one of its descendants."""
    with suppress(psutil.Error):
        return process.pid in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
    return False


def last_line(log: Path) -> str:
    """Quote the last line of a program's log, for the end of an error message."""
    lines = log.read_text("utf-8", errors="replace").strip().splitlines()
    return f" It said: {lines[-1][:300]}" if lines else ""
