"""A game as a program and a window: checking, launching and following it."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from os.path import expanduser
from pathlib import Path
from time import perf_counter
from typing import Any

from qtool.plugin import InputError, RunError, suggest
from qtool_plugins.screen import desktop
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.moves import Box, Click, MoveTo, Press, read_move
from qtool_plugins.screen.options import Launch, ScreenOptions
from qtool_plugins.screen.scores import require_ocr
from qtool_plugins.screen.vision import Vision
from qtool_plugins.screen.windows import GameWindow, Window, is_inside

Sleep = Callable[[float], None]
LAUNCH_SECONDS = 60
_OPENING_SECONDS = 3
_POLL_SECONDS = 0.02


class GameLost(RunError):
    """The game has crashed, was closed or hangs. Launching it again may help."""


class GameExited(GameLost):
    """The game's program has ended or closed its window, which for some games is their end."""

    status: int | None = None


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
        self.window: GameWindow | None = None
        self._process: Any = None
        self._size_to_find: tuple[int, int] | None = None
        self._window_size = (1, 1)

    def move_to_the_desktop(self) -> None:
        """Show a game that is set up for a private display. Without a title, its size finds it."""
        options = self.options
        if not (options.is_visible or self.finds_its_window or options.title):
            self._size_to_find = options.region[2:] if options.region else options.display_size
            options = options.model_copy(update={"region": (0, 0, *self._size_to_find)})
        self.options = options.model_copy(update={"visible": True})

    def risks(self) -> list[str]:
        """List one risk per setting, so that a user's `--set` waives only that setting's risk."""
        if not (launch := self.options.launch):
            return ["press keys"]
        return [f"start `{shlex.join(launch.command)}`", f"work in {launch.folder}", "press keys"]

    def presses(self) -> list[Press]:
        moves = map(read_move, [*self.options.start, *self.options.restart])
        actions = [press for choices in self.options.choices for press in choices]
        return actions + [move for move in moves if isinstance(move, Press)]

    def check(self) -> None:
        """Check everything that can be checked without starting the game."""
        options = self.options
        if options.launch:
            _program(options.launch)
        if options.score and not options.score.digits:
            require_ocr("env.score without `digits`")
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
        if options.title and not options.region:
            return  # its size is known once it is open
        region = options.region or (0, 0, *screen_size)
        screen = "the monitor" if options.is_visible else "env.display_size"
        _check_inside("env.region", region, screen, screen_size)
        self.check_places(region[2:])

    def check_places(self, size: tuple[int, int]) -> None:
        for key, box in Vision(self.options).places().items():
            _check_inside(f"env.{key}", box, "the game's region", size)
        for part in (part for press in self.presses() for part in press.parts):
            if isinstance(part, Click | MoveTo) and part.place and not part.place.grid:
                what = "A click" if isinstance(part, Click) else "A move of the pointer"
                _check_inside(what, (part.place.x, part.place.y, 1, 1), "the game's region", size)

    @property
    def grid_area(self) -> Box:
        """The part of the region that a grid of places covers."""
        return self.options.crop or (0, 0, *self.region[2:])

    @contextmanager
    def running(self, capture: ScreenCapture, scratch: Path, sleep: Sleep) -> Iterator[None]:
        options = self.options
        self._screen, self._log = capture.monitor(0), scratch / "game.log"
        left, top, *size = capture.monitor(options.monitor if options.is_visible else 1)
        x, y, width, height = options.region or (0, 0, *size)
        self.region = left + x, top + y, width, height
        if self.is_watched or self._size_to_find or options.title:
            self.window = GameWindow()
        try:
            if options.launch:
                self.launch(sleep)
            elif self.window and options.title:
                self._find_on_the_desktop(self.window, options.title, sleep)
            yield
        finally:
            self._end()

    def launch(self, sleep: Sleep) -> None:
        """Start the game's program, ending any earlier one, and wait for its window."""
        launch, window = self.options.launch, self.window
        assert launch
        self._end()
        if window:
            window.forget_the_open_windows()
        words = [_program(launch), *launch.command[1:]]
        try:
            with self._log.open("wb") as log:
                self._process = desktop.start_process(words, cwd=launch.folder, stderr=log)
        except OSError as error:
            raise InputError(f"env.launch: {words[0]} cannot be run: {error.strerror}.") from error
        if window and (self.options.title or self._size_to_find):
            self._find_the_new_window(window, sleep)
        elif not self.options.is_visible:
            self.wait_until(desktop.focus_the_window, sleep, "opened no window")
            sleep(0.5)  # for its first frame, and because some games open their window twice
            desktop.focus_the_window()

    def _end(self) -> None:
        if self._process:
            desktop.end_process(self._process)
        self._process = None

    def _fits(self, window: Window) -> bool:
        if not (title := self.options.title):
            return window.box[2:] == self._size_to_find
        return window.has_title(title) and (bool(title.strip("* ")) or self._has_opened(window))

    def _has_opened(self, window: Window) -> bool:
        """Whether a window is the launched program's, and not one that the user has just opened."""
        owner = self.window.owner_of(window) if self.window and self.options.is_visible else None
        return owner is None or desktop.is_started_by(self._process, owner)

    def _find_on_the_desktop(self, window: GameWindow, title: str, sleep: Sleep) -> None:
        windows = window.candidates()
        titles = [other.title for other in windows if other.title]
        if len(fitting := list(filter(self._fits, windows))) > 1:
            raise InputError(
                f"{len(fitting)} windows have the title `{title}`. Close the others, or give more "
                "of the game's title in env.window."
            )
        if not window.choose(self._fits):
            raise InputError(
                f"No open window has the title `{title}`. Open the game, or correct env.window, "
                f"in which * stands for any text. {suggest(title, titles) if titles else ''}"
            )
        self.follow_the_window(sleep)

    def _find_the_new_window(self, window: GameWindow, sleep: Sleep) -> None:
        if not (self._size_to_find or (self.options.title or "").strip("* ")):
            failure = "opened no window of its own (give its title as env.window)"
            self.wait_until(lambda: window.choose(self._fits), sleep, failure)
            return self._take_the_window(window, sleep)
        self.wait_until(window.candidates, sleep, "opened no window")
        deadline = perf_counter() + (_OPENING_SECONDS if self._size_to_find else LAUNCH_SECONDS / 4)
        while not window.choose(self._fits):
            self.check_that_it_runs()
            if perf_counter() < deadline:
                sleep(_POLL_SECONDS)
            elif self._size_to_find:
                raise InputError(
                    "This game's coordinates are for a private display, and on the desktop it has "
                    "no window of {} by {}, their size. Set env.visible = true, and env.region to "
                    "where that part of the game is there.".format(*self._size_to_find)
                )
            else:
                titles = ", ".join(f"`{other.title}`" for other in window.candidates())
                raise InputError(
                    f"The game's window has the title {titles}, and not `{self.options.title}`. "
                    "Set env.window = true."
                )
        return self._take_the_window(window, sleep)

    def _take_the_window(self, window: GameWindow, sleep: Sleep) -> None:
        if not self.options.is_visible:
            window.bring_into_view(self._screen)
        self.follow_the_window(sleep)

    def follow_the_window(self, sleep: Sleep) -> bool:
        """Update the region to where the window is, and return whether that has changed."""
        if not (self.window and self.window.is_chosen):
            return False
        if not (box := self.window.box()):
            self._find_the_next_window(self.window, sleep)
            return True
        x, y, width, height = self.options.region or (0, 0, *box[2:])
        before, self.region = self.region, (box[0] + x, box[1] + y, width, height)
        self._window_size = box[2:]
        if not (self.options.is_visible or is_inside(box, self._screen)):
            self.window.bring_into_view(self._screen)
        return self.region != before

    def _find_the_next_window(self, window: GameWindow, sleep: Sleep) -> None:
        """Some games close their window and open another, and others are about to exit."""
        deadline = perf_counter() + _OPENING_SECONDS
        while not window.choose(self._fits):
            self.check_that_it_runs()
            if perf_counter() > deadline:
                raise GameExited("The game's window has closed.")
            sleep(_POLL_SECONDS)
        self._take_the_window(window, sleep)

    def check_the_window(self) -> None:
        """Check the recipe's places against the window. It may change its size while it opens."""
        if not (self.window and self.window.is_chosen):
            return
        if not self.options.is_visible:
            whole = (0, 0, *self._window_size)
            _check_inside("The game's window", whole, "env.display_size", self._screen[2:])
        if region := self.options.region:
            _check_inside("env.region", region, "the game's window", self._window_size)
        self.check_places(self.region[2:])

    def wait_until(self, is_ready: Callable[[], Any], sleep: Sleep, failure: str) -> Any:
        deadline = perf_counter() + LAUNCH_SECONDS
        while not (found := is_ready()):
            self.check_that_it_runs()
            if perf_counter() > deadline:
                raise GameLost(f"The game {failure} in {LAUNCH_SECONDS} seconds.")
            sleep(_POLL_SECONDS)
        return found

    def check_that_it_runs(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            advice = "env.launch must run until the game is closed."
            if self.options.ends_at_exit:
                advice = "If that is not the end of a game, try env.launch in a terminal."
            elif not status:
                advice += ' If it exits when a game is over, set env.game_over = "exit".'
            error = GameExited(
                f"The game's program has ended, with status {status}. {advice}"
                + desktop.last_line(self._log)
            )
            error.status = status
            raise error

    def has_focus(self) -> bool:
        """Whether the game has the keyboard focus, and all of it is on the screen.

        True if that cannot be known.
        """
        if not (self.window and self.options.is_visible):
            return True
        return is_inside(self.region, self._screen) and self.window.has_focus(self.region)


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
