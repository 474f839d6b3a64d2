"""A game as a program (`Game`), and a running game with the means to play it (`GameSession`)."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

from PIL import Image

from qtool.plugin import InputError, RunError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.controls import Click, InputDevice, Press, read_move
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.options import Box, Launch, ScreenOptions
from qtool_plugins.screen.vision import Vision
from qtool_plugins.screen.windows import GameWindow

Sleep = Callable[[float], None]
LAUNCH_SECONDS = 60
_RESTART_TRIES = 3
_RESTART_SECONDS = 3
_ENDING_SECONDS = 60
_POLL_SECONDS = 0.02


class GameLost(RunError):
    """The game has crashed, was closed or hangs. Launching it again may help."""


class Game:
    """A user's game, which is either on the desktop already or started by `env.launch`."""

    finds_its_window = False

    def __init__(self, options: ScreenOptions) -> None:
        self.options = options
        self.can_launch = options.launch is not None
        self.region: Box = (0, 0, 1, 1)
        """The game's box in desktop coordinates, set while it runs."""
        self.is_watched = False
        """A person plays it, so the keys count only while its window has the focus."""
        self._process: Any = None
        self._own_window: GameWindow | None = None
        self._size_to_find: tuple[int, int] | None = None

    def move_to_the_desktop(self) -> None:
        """Show a game that is set up for a private display. Its window is found by its size."""
        options = self.options
        if not (options.is_visible or self.finds_its_window):
            self._size_to_find = options.region[2:] if options.region else options.display_size
            options = options.model_copy(update={"region": (0, 0, *self._size_to_find)})
        self.options = options.model_copy(update={"visible": True})

    def risks(self) -> list[str]:
        """List one risk per setting, so that a user's `--set` waives only that setting's risk."""
        if not (launch := self.options.launch):
            return ["press keys"]
        return [f"start `{shlex.join(launch.command)}`", f"work in {launch.folder}", "press keys"]

    def presses(self) -> list[Press]:
        options = self.options
        moves = map(read_move, [*options.actions, *options.start, *options.restart])
        return [move for move in moves if isinstance(move, Press)]

    def check(self) -> None:
        """Check everything that can be checked without starting the game."""
        options = self.options
        if options.launch:
            _program(options.launch)
        if options.is_visible:
            desktop.check_desktop()
            with closing(ScreenCapture()) as capture:
                screen_size = capture.monitor(options.monitor)[2:]
        elif self.can_launch:
            desktop.check_xvfb()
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
    def running(self, capture: ScreenCapture, scratch: Path, sleep: Sleep) -> Iterator[None]:
        options = self.options
        left, top, *size = capture.monitor(options.monitor if options.is_visible else 1)
        x, y, width, height = options.region or (0, 0, *size)
        self.region = left + x, top + y, width, height
        if self.is_watched or self._size_to_find:
            self._own_window = GameWindow(is_yet_to_open=self.can_launch)
        if not options.launch:
            yield
            return
        self._log = scratch / "game.log"
        words = [_program(options.launch), *options.launch.command[1:]]
        try:
            with self._log.open("wb") as log:
                self._process = desktop.start_process(words, cwd=options.launch.folder, stderr=log)
        except OSError as error:
            raise InputError(f"env.launch: {words[0]} cannot be run: {error.strerror}.") from error
        try:
            if not options.is_visible:
                self.wait_until(desktop.focus_the_window, sleep, "opened no window")
                sleep(0.5)  # for its first frame, and because some games open their window twice
                desktop.focus_the_window()
            elif self._own_window and self._size_to_find:
                self._find(self._own_window, self._size_to_find, sleep)
            yield
        finally:
            desktop.end_process(self._process)

    def _find(self, window: GameWindow, size: tuple[int, int], sleep: Sleep) -> None:
        self.wait_until(window.new_sizes, sleep, "opened no window")
        deadline = monotonic() + _RESTART_SECONDS
        sleep(0.5)  # some games open their window twice
        while not window.find(size):
            if monotonic() > deadline:
                raise InputError(
                    "This game's coordinates are for a private display, and on the desktop it has "
                    "no window of {} by {}, their size. Set env.visible = true, and env.region to "
                    "where that part of the game is there.".format(*size)
                )
            sleep(0.1)
        self.region = window.box() or self.region

    def wait_until(self, is_ready: Callable[[], Any], sleep: Sleep, failure: str) -> Any:
        deadline = monotonic() + LAUNCH_SECONDS
        while not (found := is_ready()):
            self.check_that_it_runs()
            if monotonic() > deadline:
                raise GameLost(f"The game {failure} in {LAUNCH_SECONDS} seconds.")
            sleep(0.1)
        return found

    def check_that_it_runs(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            raise GameLost(
                f"The game's program has ended, with status {status}. env.launch must run until "
                f"the game is closed.{desktop.last_line(self._log)}"
            )

    def has_focus(self) -> bool:
        """Whether the game has the keyboard focus. True if that cannot be known."""
        if not self._own_window:
            return True
        self.check_that_it_runs()
        self.region = self._own_window.box() or self.region
        return self._own_window.has_focus(self.region)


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
    # Not `resolve`: a virtual environment's Python is a symbolic link that must not be followed.
    return os.path.abspath(program)  # noqa: PTH100


def _check_inside(what: str, box: Box, where: str, size: tuple[int, int]) -> None:
    x, y, width, height = box
    if x + width > size[0] or y + height > size[1]:
        raise InputError(
            f"{what} reaches to x = {x + width} and y = {y + height}, outside {where}, which is "
            f"{size[0]} by {size[1]}. Correct it, or run `qtool screen calibrate`."
        )


@dataclass
class GameSession:
    """A running game, with its screen capture, input device and detectors."""

    game: Game
    capture: ScreenCapture
    device: InputDevice
    vision: Vision
    sleep: Sleep
    say: Callable[[str], None]
    has_restarted: bool = False
    """A restart has worked, so any later failure is the game's fault and not the recipe's."""

    def grab(self) -> Image.Image:
        self.game.check_that_it_runs()
        return self.capture.grab(self.game.region)

    def press(self, press: Press) -> None:
        self.device.press(press, self.game.region[:2])

    def pause_without_focus(self) -> bool:
        """Wait until the game has the focus, and return whether that took a pause."""
        if self.game.has_focus():
            return False
        self.device.release()
        self.say("Paused until the game's window has the focus.")
        while not self.game.has_focus():
            self.device.check_the_fail_safe()
            self.sleep(0.1)
        return True

    def count_down(self) -> None:
        options = self.game.options
        for left in range(options.countdown_seconds if options.is_visible else 0, 0, -1):
            self.say(f"Give the game the focus: {left}")
            self.sleep(1)

    def perform(self, moves: Sequence[str]) -> None:
        for move in map(read_move, moves):
            if isinstance(move, Press):
                self.pause_without_focus()
                self.press(move)
            elif move.seconds is not None:
                self.sleep(move.seconds)
            elif not self._wait_for(is_over=True, seconds=_ENDING_SECONDS):
                raise self.failure(f"The game was not seen to end in {_ENDING_SECONDS} seconds.")
        self.device.release()

    def begin(self) -> Image.Image:
        """Restart the game if it is over, and return the first frame of the episode."""
        options = self.game.options
        for _ in range(_RESTART_TRIES):
            if was_over := self.vision.is_over(self.grab()):
                self.perform(options.restart)
            if self._wait_for(is_over=False, seconds=_RESTART_SECONDS):
                self.sleep(options.settle_seconds)
                self.pause_without_focus()
                if not self.vision.is_over(frame := self.grab()):
                    self.has_restarted |= was_over
                    self.vision.reset()
                    return frame
        raise self.failure(
            f"The game does not restart: it still looks over after {_RESTART_TRIES} tries.",
            "env.restart, env.settle_seconds and env.game_over",
        )

    def failure(self, cause: str, keys: str = "env.start and env.game_over") -> RunError:
        if self.has_restarted:
            return GameLost(cause)
        return RunError(f"{cause} Check {keys} with `qtool screen preview`.")

    def _wait_for(self, *, is_over: bool, seconds: float) -> bool:
        deadline = monotonic() + seconds
        while self.vision.is_over(self.grab()) != is_over:
            if self.pause_without_focus():
                deadline = monotonic() + seconds
            if monotonic() > deadline:
                return False
            self.sleep(_POLL_SECONDS)
        return True


@contextmanager
def open_session(game: Game, sleep: Sleep, say: Callable[[str], None]) -> Iterator[GameSession]:
    """Start a game. However the block ends, keys are released and started programs are ended."""
    options = game.options
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory("", "qtool-", None, True)))
        if not options.is_visible:
            stack.enter_context(desktop.private_display(options.display_size, scratch))
        capture = stack.enter_context(closing(ScreenCapture()))
        device = InputDevice(has_fail_safe=options.is_visible)
        device.check(game.presses())
        stack.enter_context(game.running(capture, scratch, sleep))
        stack.callback(device.release)
        yield GameSession(game, capture, device, Vision(options), sleep, say)
