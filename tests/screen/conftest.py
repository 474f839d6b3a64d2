import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from qtool_plugins.screen.desktop import focus_the_window, private_display
from tests.screen.kit import DODGE, LOG, eventually


@pytest.fixture(autouse=True)
def _away_from_the_real_desktop():
    with mock.patch.dict(os.environ):
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "XDG_SESSION_TYPE"):
            os.environ.pop(name, None)
        yield


@pytest.fixture
def desktop(tmp_path):
    """An X server that qtool takes for the user's own."""
    from Xlib.display import Display

    with private_display((900, 600), tmp_path), closing(Display()) as display:
        yield display


@pytest.fixture
def managed_desktop(tmp_path):
    """A larger one, with a window manager."""
    from Xlib.display import Display

    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with (
        private_display((1280, 800), tmp_path),
        closing(Display()) as display,
        subprocess.Popen(
            ["openbox", "--sm-disable", "--startup", f"touch '{tmp_path}/ready'"], **quiet
        ) as manager,
    ):
        try:
            eventually(Path("ready").exists)
            yield display
        finally:
            manager.kill()


@pytest.fixture
def game_on_the_desktop(desktop):
    """Dodge, without an end, at (300, 100)."""
    words = [sys.executable, DODGE, "--log", LOG, "--endless"]
    place = os.environ | {"SDL_VIDEO_WINDOW_POS": "300,100"}
    with subprocess.Popen(words, env=place, stdout=subprocess.DEVNULL) as game:
        try:
            eventually(focus_the_window)
            yield {"launch": None, "region": [300, 100, 180, 240]}
        finally:
            game.kill()
