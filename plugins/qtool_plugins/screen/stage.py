"""One running game, with the eyes and hands that play it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from PIL import Image

from qtool.plugin import RunError
from qtool_plugins.screen.camera import Camera
from qtool_plugins.screen.displays import private_display
from qtool_plugins.screen.game import Game, Lost, Sleep
from qtool_plugins.screen.hands import Hands
from qtool_plugins.screen.moves import Press, read_move
from qtool_plugins.screen.vision import Vision

_RESTART_TRIES = 3
_RESTART_SECONDS = 3
_ENDING_SECONDS = 60
_GLANCE_SECONDS = 0.02


@dataclass(kw_only=True)
class Stage:
    game: Game
    camera: Camera
    hands: Hands
    vision: Vision
    sleep: Sleep
    say: Callable[[str], None]
    is_proven: bool = False
    """A restart has worked, so the recipe is right, and a fault from now on is the game's."""

    def grab(self) -> Image.Image:
        self.game.check_that_it_runs()
        return self.camera.grab(self.game.region)

    def press(self, press: Press) -> None:
        self.hands.press(press, self.game.region[:2])

    def pause_without_focus(self) -> bool:
        """Whether it had to."""
        if self.game.has_focus():
            return False
        self.hands.let_go()
        self.say("Paused until the game's window has the focus.")
        while not self.game.has_focus():
            self.hands.check_the_fail_safe()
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
            elif not self._comes_to(is_over=True, seconds=_ENDING_SECONDS):
                raise self.fault(f"The game was not seen to end in {_ENDING_SECONDS} seconds.")
        self.hands.let_go()

    def begin(self) -> Image.Image:
        """The first frame of a game that is on, after a restart if one is needed."""
        options = self.game.options
        for _ in range(_RESTART_TRIES):
            if was_over := self.vision.is_over(self.grab()):
                self.perform(options.restart)
            if self._comes_to(is_over=False, seconds=_RESTART_SECONDS):
                self.sleep(options.settle_seconds)
                self.pause_without_focus()
                if not self.vision.is_over(frame := self.grab()):
                    self.is_proven |= was_over
                    self.vision.forget()
                    return frame
        raise self.fault(
            f"The game does not restart: it still looks over after {_RESTART_TRIES} tries.",
            "env.restart, env.settle_seconds and env.game_over",
        )

    def fault(self, cause: str, keys: str = "env.start and env.game_over") -> RunError:
        if self.is_proven:
            return Lost(cause)
        return RunError(f"{cause} Check {keys} with `qtool screen preview`.")

    def _comes_to(self, *, is_over: bool, seconds: float) -> bool:
        deadline = monotonic() + seconds
        while self.vision.is_over(self.grab()) != is_over:
            if self.pause_without_focus():
                deadline = monotonic() + seconds
            if monotonic() > deadline:
                return False
            self.sleep(_GLANCE_SECONDS)
        return True


@contextmanager
def open_stage(game: Game, sleep: Sleep, say: Callable[[str], None]) -> Iterator[Stage]:
    """However the block ends, the keys are let go and all that was started is ended."""
    options = game.options
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory("", "qtool-", None, True)))
        if not options.is_visible:
            stack.enter_context(private_display(options.display_size, scratch))
        camera = stack.enter_context(closing(Camera()))
        hands = Hands(has_fail_safe=options.is_visible)
        hands.check(game.presses())
        stack.enter_context(game.running(camera, scratch, sleep))
        stack.callback(hands.let_go)
        vision = Vision(options)
        yield Stage(game=game, camera=camera, hands=hands, vision=vision, sleep=sleep, say=say)
