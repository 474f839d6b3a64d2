"""A running game with the means to play it: capturing, pressing, pausing and restarting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from PIL import Image

from qtool.plugin import RunError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.controls import InputDevice
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.game import Game, GameExited, GameLost, Sleep
from qtool_plugins.screen.moves import Press, Relaunch, read_move
from qtool_plugins.screen.vision import Vision

_RESTART_TRIES = 3
_RESTART_SECONDS = 3
_ENDING_SECONDS = 60
_FIRST_FRAME_SECONDS = 10
_TITLE_SCREEN_SECONDS = 0.5
_CLOSING_SECONDS = 0.2
_POLL_SECONDS = 0.02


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
    pauses: int = 0
    """How many times play has paused for the focus."""
    _was_drawn: bool = False
    _was_covered: bool = False

    def grab(self) -> Image.Image:
        """Capture the game's region."""
        self.game.check_that_it_runs()
        self.game.follow_the_window(self.sleep)
        while True:
            frame = self.capture.grab(self.game.region)
            if self._was_drawn and self.game.options.ends_at_exit and frame.getcolors(1):
                self.sleep(_CLOSING_SECONDS)  # a window is hidden just before it closes
                self.game.check_that_it_runs()
            self._was_drawn = not frame.getcolors(1)
            if not self.game.follow_the_window(self.sleep):  # else it shows what was behind
                return frame

    def press(self, *presses: Press) -> None:
        self.device.press(presses, self.game.region, self.game.grid_area, self._may_click)

    def _may_click(self, x: int, y: int) -> bool:
        window = self.game.window if self.game.options.is_visible else None
        if (is_covered := bool(window and not window.is_on_top_at(x, y))) and not self._was_covered:
            self.say("Another window covers a part of the game, so clicks there are left out.")
        self._was_covered |= is_covered
        return not is_covered

    def has_focus(self) -> bool:
        self.game.check_that_it_runs()
        self.game.follow_the_window(self.sleep)
        return self.game.has_focus()

    def pause_without_focus(self) -> bool:
        """Wait until the game has the focus, and return whether that took a pause."""
        if self.has_focus():
            return False
        self.device.release()
        if self.game.options.ends_at_exit:  # a window loses the focus just before it closes
            self.sleep(_CLOSING_SECONDS)
            if self.has_focus():
                return False
        self.pauses += 1
        self.say("Paused until the game's window has the focus, and is all on the screen.")
        while not self.has_focus():
            self.device.check_the_fail_safe()
            self.sleep(0.1)
        return True

    def count_down(self) -> None:
        options = self.game.options
        is_needed = options.is_visible and not options.title
        for left in range(options.countdown_seconds if is_needed else 0, 0, -1):
            self.say(f"Give the game the focus: {left}")
            self.sleep(1)

    def wait_for_the_first_frames(self) -> None:
        """Wait until a window that has just opened shows a game in motion, or a title screen."""
        if not (self.game.can_launch and self.game.window and self.game.window.is_chosen):
            return
        began = changed_at = perf_counter()
        before, changes = None, 0
        while changes < 2 and perf_counter() < began + _FIRST_FRAME_SECONDS:
            frame = self.grab()
            if frame.getcolors(1) or not before or frame.size != before.size:
                changes, changed_at = 0, perf_counter()
            elif frame != before:
                changes, changed_at = changes + 1, perf_counter()
            elif perf_counter() > changed_at + _TITLE_SCREEN_SECONDS:
                break
            before = frame
            self.sleep(_POLL_SECONDS)

    def perform(self, moves: Sequence[str]) -> None:
        for move in map(read_move, moves):
            if isinstance(move, Press):
                self.pause_without_focus()
                self.press(move)
            elif isinstance(move, Relaunch):
                self.device.release()
                self.game.launch(self.sleep)
                self._was_drawn = False
                self.wait_for_the_first_frames()
                self.start()
            elif move.seconds is not None:
                self.sleep(move.seconds)
            elif not self._wait_for(self.vision.is_over, _ENDING_SECONDS):
                raise self.failure(f"The game was not seen to end in {_ENDING_SECONDS} seconds.")
        self.device.release()

    def start(self) -> None:
        """Perform `env.start`, and let a title screen that also shows at a game's end go away."""
        self.perform(moves := self.game.options.start)
        if moves and isinstance(read_move(moves[-1]), Press):
            # Else it would be restarted at once, and the key that starts a game often pauses it.
            self._wait_for(lambda frame: not self.vision.is_over(frame), _RESTART_SECONDS)

    def restart(self) -> None:
        """Perform `env.restart`, or launch the game again if its program has ended."""
        options = self.game.options
        if options.ends_at_exit and "launch" not in options.restart_moves:
            with suppress(GameExited):
                self.grab()
                return self.perform(options.restart_moves)
            return self.perform(["launch", *options.restart * (options.game_over == "exit")])
        return self.perform(options.restart_moves)

    def begin(self, *, has_ended: bool = False) -> Image.Image:
        """Restart the game if it is over, and return the first frame of the episode.

        `has_ended` tells of an end that the screen does not show.
        """
        options = self.game.options
        for _ in range(_RESTART_TRIES):
            pauses = self.pauses
            try:
                if was_over := has_ended or self.vision.is_over(self.grab()):
                    self.restart()
                if self._wait_until_it_plays():
                    self.sleep(options.settle_seconds)
                    self.pause_without_focus()
                    if not self.vision.is_over(frame := self.grab()):
                        self.has_restarted |= was_over
                        self.vision.reset()
                        return frame
            except GameExited:
                if not (options.ends_at_exit and self.pauses > pauses):
                    raise
                return self.begin(has_ended=True)  # it was lost while nobody played
            has_ended = not options.sign
        raise self.failure(
            f"The game does not restart: it still looks over after {_RESTART_TRIES} tries.",
            "env.restart, env.settle_seconds and env.game_over",
        )

    def failure(self, cause: str, keys: str = "env.start and env.game_over") -> RunError:
        if self.has_restarted:
            return GameLost(cause)
        return RunError(f"{cause} Check {keys} with `qtool screen preview`.")

    def _wait_until_it_plays(self) -> bool:
        if self.game.options.seconds_of("still"):
            seen: list[Image.Image] = []

            def is_the_third_image(frame: Image.Image) -> bool:
                seen.extend([frame] * (frame not in seen))
                return len(seen) > 2

            return self._wait_for(is_the_third_image, _RESTART_SECONDS)
        return self._wait_for(lambda frame: not self.vision.is_over(frame), _RESTART_SECONDS)

    def _wait_for(self, is_ready: Callable[[Image.Image], bool], seconds: float) -> bool:
        deadline = perf_counter() + seconds
        while not is_ready(self.grab()):
            if self.pause_without_focus():
                deadline = perf_counter() + seconds
            if perf_counter() > deadline:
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
        (vision := Vision(options)).load_the_score_reader()
        stack.enter_context(game.running(capture, scratch, sleep))
        stack.callback(device.release)
        session = GameSession(game, capture, device, vision, sleep, say)
        session.wait_for_the_first_frames()
        game.check_the_window()
        yield session
