"""Plays a page in Chromium or Chrome, with a temporary profile and no network access."""

import json
import os
import queue
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from os.path import expanduser
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from qtool.plugin import InputError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.game import Game, GameLost, Sleep
from qtool_plugins.screen.options import ScreenOptions

PAGE_SIZE = 700, 150
DISPLAY_SIZE = 760, 240
_ANSWER_SECONDS_IN_PLAY = 5  # short, because a key may be held down meanwhile
_WINDOW = ("--app=data:text/html,", "--window-position=10,10", "--window-size=730,210")
_MARKER = "data:text/html,<body style='margin:0'><div style='height:100vh;background:magenta'>"
_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_USUAL_PLACES = (
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/opt/google/chrome/chrome",
    *(
        rf"{os.environ[root]}\{maker}\Application\chrome.exe"
        for root in ("PROGRAMFILES", "PROGRAMFILES(X86)", "LOCALAPPDATA")
        for maker in (r"Google\Chrome", "Chromium")
        if root in os.environ
    ),
)
_FLAGS = (
    "--remote-debugging-pipe --force-device-scale-factor=1 --force-color-profile=srgb --mute-audio "
    "--no-first-run --no-default-browser-check --password-store=basic --use-mock-keychain "
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic "
    "--disable-extensions --disable-breakpad --no-proxy-server --disable-gpu --test-type "
    "--disable-features=MediaRouter,Translate --ozone-platform=x11 --disable-dev-shm-usage"
)
_FIRST_ANSWER_SECONDS = 30


class BrowserGame(Game):
    """A page in a browser that qtool opens. `options.region` is relative to the page's corner."""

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
    def running(self, capture: ScreenCapture, scratch: Path, sleep: Sleep) -> Iterator[None]:
        program = find_browser(self._setting)
        with closing(Browser(program, scratch)) as self.browser:
            self.wait_until(self.browser.attach, sleep, "opened no page")
            width, height = PAGE_SIZE
            metrics = {"width": width, "height": height, "deviceScaleFactor": 0, "mobile": False}
            self.browser.call("Emulation.setDeviceMetricsOverride", **metrics)
            self._show(_MARKER)
            failure = "was not seen on the screen (is it covered? may qtool record the screen?)"
            left, top = self.wait_until(lambda: _find_the_marker(capture), sleep, failure)
            _, window_x, window_y = self._window()
            x, y, width, height = self.options.region or (0, 0, *PAGE_SIZE)
            self.region = left + x, top + y, width, height
            self._from_the_window = left + x - window_x, top + y - window_y
            self._show(self._address)
            is_loaded = "document.readyState == 'complete' && !!document.title"
            self.wait_until(lambda: self.browser.evaluate(is_loaded), sleep, "did not load")
            sleep(0.5)
            self.browser.answer_seconds = _ANSWER_SECONDS_IN_PLAY
            yield

    def check_that_it_runs(self) -> None:
        if self.browser.has_crashed:
            raise self.browser.lost_error()

    def has_focus(self) -> bool:
        if not self.options.is_visible:
            return True
        has_focus, x, y = self._window()
        self.region = x + self._from_the_window[0], y + self._from_the_window[1], *self.region[2:]
        return has_focus

    def _window(self) -> tuple[bool, int, int]:
        return self.browser.evaluate("[document.hasFocus(), screenX, screenY]") or (False, 0, 0)

    def _show(self, address: str) -> None:
        self.browser.call("Page.navigate", url=address)
        self.browser.call("Page.bringToFront")
        if not self.options.is_visible:
            desktop.focus_the_window()


def _find_the_marker(capture: ScreenCapture) -> tuple[int, int] | None:
    """Find the page's corner by its magenta fill, because window borders differ by desktop."""
    area = capture.monitor(0)
    red, green, blue = np.moveaxis(np.asarray(capture.grab(area)), -1, 0)
    is_marked = (red > 200) & (green < 80) & (blue > 200)
    width, height = PAGE_SIZE
    columns = np.flatnonzero(is_marked.sum(axis=0) > 0.8 * height)
    rows = np.flatnonzero(is_marked.sum(axis=1) > 0.8 * width)
    if abs(len(columns) - width) > 2 or abs(len(rows) - height) > 2:
        return None
    return area[0] + int(columns[0]), area[1] + int(rows[0])


def find_browser(setting: str | None) -> str:
    for name in [setting] if setting else [*_NAMES, *_USUAL_PLACES]:
        if program := shutil.which(expanduser(name)):
            return program
    raise InputError(
        (f"There is no browser {setting}. " if setting else "No Chromium or Chrome was found. ")
        + "Install one (sudo apt install chromium), or give its path as env.browser."
    )


class Browser:
    """A browser with one page, controlled over the DevTools pipe, which opens no port."""

    def __init__(self, program: str, scratch: Path) -> None:
        self._log = scratch / "browser.log"
        words = [program, *_FLAGS.split(), f"--user-data-dir={scratch / 'profile'}", *_WINDOW]
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        words += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * is_root]
        its_input, commands = os.pipe()
        answers, its_output = os.pipe()
        with self._log.open("wb") as log:
            self.process = _start_with_pipes(words, its_input, its_output, log)
        os.close(its_input)
        os.close(its_output)
        self._commands = os.fdopen(commands, "wb", buffering=0)
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._numbers, self._session = count(1), {}  # type: ignore[var-annotated]
        self.has_crashed = False
        self.answer_seconds = _FIRST_ANSWER_SECONDS
        threading.Thread(target=self._listen, args=[answers], daemon=True).start()

    def attach(self) -> bool:
        """Attach to the browser's page. Return False if it has none yet."""
        for target in self.call("Target.getTargets")["targetInfos"]:
            if target["type"] == "page":
                page = target["targetId"]
                found = self.call("Target.attachToTarget", targetId=page, flatten=True)
                self._session = {"sessionId": found["sessionId"]}
                self.call("Inspector.enable")
                return True
        return False

    def call(self, method: str, **parameters: Any) -> dict[str, Any]:
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": parameters, **self._session}
        try:
            self._commands.write(json.dumps(message).encode() + b"\0")
            while answer := self._answers.get(timeout=self.answer_seconds):
                if answer["id"] == number:
                    return answer.get("result", {})
        except (OSError, queue.Empty):
            pass
        raise self.lost_error()

    def lost_error(self) -> GameLost:
        if self._session:
            return GameLost("The browser has crashed, was closed or does not answer.")
        return GameLost(
            "The browser did not start. Name a Chromium or Chrome that does, as env.browser."
            + desktop.last_line(self._log)
        )

    def evaluate(self, expression: str) -> Any:
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return answer.get("result", {}).get("value")

    def close(self) -> None:
        desktop.end_process(self.process)
        self._commands.close()

    def _listen(self, descriptor: int) -> None:
        rest = b""
        with os.fdopen(descriptor, "rb", 0) as pipe:
            while received := pipe.read(65536):
                *messages, rest = (rest + received).split(b"\0")
                for message in map(json.loads, messages):
                    if "id" in message:
                        self._answers.put(message)
                    elif message["method"] in ("Inspector.targetCrashed", "Inspector.detached"):
                        self._record_crash()
        self._record_crash()

    def _record_crash(self) -> None:
        self.has_crashed = True
        self._answers.put(None)


def _start_with_pipes(words: list[str], its_input: int, its_output: int, log: BinaryIO) -> Any:
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(pipe) for pipe in (its_input, its_output)]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        flag = f"--remote-debugging-io-pipes={handles[0]},{handles[1]}"
        return desktop.start_process([*words, flag], close_fds=False, stderr=log)

    def move_to_descriptors_3_and_4() -> None:
        import fcntl

        spares = [fcntl.fcntl(p, fcntl.F_DUPFD_CLOEXEC, 5) for p in (its_input, its_output)]
        for number, pipe in enumerate(spares, 3):
            os.dup2(pipe, number)

    return desktop.start_process(words, move_to_descriptors_3_and_4, close_fds=False, stderr=log)
