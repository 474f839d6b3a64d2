"""A game as a program: whether it can be played here, starting it, and where it is."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from os.path import expanduser
from pathlib import Path
from time import monotonic
from typing import Any

from qtool.plugin import InputError, RunError
from qtool_plugins.screen import displays, processes
from qtool_plugins.screen.camera import Camera
from qtool_plugins.screen.moves import Click, Press, read_move
from qtool_plugins.screen.options import Box, Launch, ScreenOptions
from qtool_plugins.screen.vision import Vision

Sleep = Callable[[float], None]
LAUNCH_SECONDS = 60


class Lost(RunError):
    """The game has crashed, was closed or hangs. Launching it again may help."""


class Game:
    """The user's own: on the desktop already, or started by `env.launch`."""

    finds_its_window = False

    def __init__(self, options: ScreenOptions) -> None:
        self.options = options
        self.can_launch = options.launch is not None
        self.region: Box = (0, 0, 1, 1)
        """On the whole desktop, while it runs."""
        self._process: Any = None

    def risks(self) -> list[str]:
        """One for each setting: a risk that the user's `--set` rewords is not asked about."""
        if not (launch := self.options.launch):
            return ["press keys"]
        return [f"start `{shlex.join(launch.command)}`", f"work in {launch.folder}", "press keys"]

    def presses(self) -> list[Press]:
        options = self.options
        moves = map(read_move, [*options.actions, *options.start, *options.restart])
        return [move for move in moves if isinstance(move, Press)]

    def check(self) -> None:
        """All that can be known without starting it."""
        options = self.options
        if options.launch:
            _program(options.launch)
        if options.is_visible:
            displays.check_desktop()
            with closing(Camera()) as camera:
                screen_size = camera.monitor(options.monitor)[2:]
        elif self.can_launch:
            displays.check_xvfb()
            screen_size = options.display_size
        else:
            raise InputError(
                "A private display begins empty. Say in env.launch how to start the game, or set "
                "env.visible = true."
            )
        region = options.region or (0, 0, *screen_size)
        screen = "the monitor" if options.is_visible else "env.display_size"
        _check_inside("env.region", region, screen, screen_size)
        self.check_places(region[2:])

    def check_places(self, size: tuple[int, int]) -> None:
        for key, box in Vision(self.options).places().items():
            _check_inside(f"env.{key}", box, "the game's region", size)
        for part in (part for press in self.presses() for part in press.parts):
            if isinstance(part, Click):
                _check_inside("A click", (part.x, part.y, 1, 1), "the game's region", size)

    @contextmanager
    def running(self, camera: Camera, scratch: Path, sleep: Sleep) -> Iterator[None]:
        options = self.options
        left, top, *size = camera.monitor(options.monitor if options.is_visible else 1)
        x, y, width, height = options.region or (0, 0, *size)
        self.region = left + x, top + y, width, height
        if not options.launch:
            yield
            return
        self._log = scratch / "game.log"
        words = [_program(options.launch), *options.launch.command[1:]]
        try:
            with self._log.open("wb") as log:
                self._process = processes.start(words, cwd=options.launch.folder, stderr=log)
        except OSError as error:
            raise InputError(f"env.launch: {words[0]} cannot be run: {error.strerror}.") from error
        try:
            if not options.is_visible:
                self.wait_until(displays.focus_the_window, sleep, "opened no window")
                sleep(0.5)  # for its first picture, and as some open their window twice
                displays.focus_the_window()
            yield
        finally:
            processes.end(self._process)

    def wait_until(self, is_ready: Callable[[], Any], sleep: Sleep, failure: str) -> Any:
        deadline = monotonic() + LAUNCH_SECONDS
        while not (found := is_ready()):
            self.check_that_it_runs()
            if monotonic() > deadline:
                raise Lost(f"The game {failure} in {LAUNCH_SECONDS} seconds.")
            sleep(0.1)
        return found

    def check_that_it_runs(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            raise Lost(
                f"The game's program has ended, with status {status}. env.launch must run until "
                f"the game is closed.{processes.last_words(self._log)}"
            )

    def has_focus(self) -> bool:
        """True where that cannot be known."""
        return True


def _program(launch: Launch) -> str:
    name, folder = launch.command[0], Path(launch.folder)
    if not folder.is_dir():
        raise InputError(f"env.launch: there is no folder {folder}. Set env.launch.folder.")
    is_a_path = "/" in name or os.sep in name
    beside = shutil.which(folder / expanduser(name))
    if not (program := beside if is_a_path else shutil.which(name) or beside):
        raise InputError(
            f"env.launch: there is no program `{name}`, on PATH or in {folder}. Begin with one, "
            'as in "python3 game.py".'
        )
    return os.path.abspath(program)  # noqa: PTH100  # a virtual environment's Python is a link


def _check_inside(what: str, box: Box, where: str, size: tuple[int, int]) -> None:
    x, y, width, height = box
    if x + width > size[0] or y + height > size[1]:
        raise InputError(
            f"{what} reaches to x = {x + width} and y = {y + height}, outside {where}, which is "
            f"{size[0]} by {size[1]}. Correct it, or run `qtool screen calibrate`."
        )
