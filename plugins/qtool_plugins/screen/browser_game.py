"""A page in a browser window that qtool opens."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from qtool_plugins.screen import displays
from qtool_plugins.screen.browser import Browser, find_browser
from qtool_plugins.screen.camera import Camera
from qtool_plugins.screen.game import Game, Sleep
from qtool_plugins.screen.options import ScreenOptions

PAGE_SIZE = 700, 150
DISPLAY_SIZE = 760, 240
_ANSWER_SECONDS_IN_PLAY = 5  # a key may be down meanwhile
_WINDOW = ("--app=data:text/html,", "--window-position=10,10", "--window-size=730,210")
_MARKER = "data:text/html,<body style='margin:0'><div style='height:100vh;background:magenta'>"


class BrowserGame(Game):
    """`options.region` counts from the page's corner, wherever the window has been put."""

    finds_its_window = True

    def __init__(self, options: ScreenOptions, address: str, browser: str | None) -> None:
        super().__init__(options)
        self.can_launch = True
        self._address, self._setting = address, browser

    def risks(self) -> list[str]:
        return [f"start {self._setting or 'a browser'}", *super().risks()]

    def check(self) -> None:
        find_browser(self._setting)
        super().check()

    @contextmanager
    def running(self, camera: Camera, scratch: Path, sleep: Sleep) -> Iterator[None]:
        program = find_browser(self._setting)
        with closing(Browser(program, scratch, list(_WINDOW))) as self.browser:
            self.wait_until(self.browser.attach, sleep, "opened no page")
            width, height = PAGE_SIZE
            metrics = {"width": width, "height": height, "deviceScaleFactor": 0, "mobile": False}
            self.browser.call("Emulation.setDeviceMetricsOverride", **metrics)
            self._show(_MARKER)
            failure = "was not seen on the screen (is it covered? may qtool record the screen?)"
            left, top = self.wait_until(lambda: _find_the_marker(camera), sleep, failure)
            _, window_x, window_y = self._window()
            x, y, width, height = self.options.region or (0, 0, *PAGE_SIZE)
            self.region = left + x, top + y, width, height
            self._from_the_window = left + x - window_x, top + y - window_y
            self._show(self._address)
            self.wait_until(self._is_loaded, sleep, "did not load")
            sleep(0.5)
            self.browser.answer_seconds = _ANSWER_SECONDS_IN_PLAY
            yield

    def check_that_it_runs(self) -> None:
        self.browser.check_that_it_runs()

    def has_focus(self) -> bool:
        if not self.options.is_visible:
            return True
        has_focus, x, y = self._window()
        self.region = x + self._from_the_window[0], y + self._from_the_window[1], *self.region[2:]
        return has_focus

    def _window(self) -> tuple[bool, int, int]:
        return self.browser.evaluate("[document.hasFocus(), screenX, screenY]") or (False, 0, 0)

    def _is_loaded(self) -> bool:
        return self.browser.evaluate("document.readyState == 'complete' && !!document.title")

    def _show(self, address: str) -> None:
        self.browser.call("Page.navigate", url=address)
        self.browser.call("Page.bringToFront")
        if not self.options.is_visible:
            displays.focus_the_window()


def _find_the_marker(camera: Camera) -> tuple[int, int] | None:
    """The page's corner. A window's frame differs from desktop to desktop."""
    desktop = camera.monitor(0)
    red, green, blue = np.moveaxis(np.asarray(camera.grab(desktop)), -1, 0)
    is_marked = (red > 200) & (green < 80) & (blue > 200)
    width, height = PAGE_SIZE
    columns = np.flatnonzero(is_marked.sum(axis=0) > 0.8 * height)
    rows = np.flatnonzero(is_marked.sum(axis=1) > 0.8 * width)
    if abs(len(columns) - width) > 2 or abs(len(rows) - height) > 2:
        return None
    return desktop[0] + int(columns[0]), desktop[1] + int(rows[0])
