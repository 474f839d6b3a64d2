"""Playing in this process, at random or not at all, for the commands that only look."""

import random
import signal
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from PIL import Image
from rich.console import Console

from qtool.plugin import InputError, Shell
from qtool_plugins.screen.environment import Screen
from qtool_plugins.screen.game import Game
from qtool_plugins.screen.moves import read_press
from qtool_plugins.screen.stage import Stage, open_stage

Frames: TypeAlias = Generator[Image.Image, None, None]

_SECONDS_ON_THE_END = 0.5
_CHANGES_PER_SECOND = 3  # a new action at every step ends most games before they show much


def game_of(shell: Shell, recipe: str, sets: list[str] | None) -> Game:
    plugin, options = shell.read_env(recipe, sets or [])
    if not issubclass(plugin, Screen):
        raise InputError(
            f'{recipe} is no game on the screen: its env.kind is not "screen" or "dino". '
            "`qtool screen calibrate` writes such a recipe."
        )
    return plugin.game(options)


@contextmanager
def staged(game: Game, console: Console) -> Iterator[Stage]:
    game.check()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so keys are let go
    try:
        with open_stage(game, time.sleep, console.print) as stage:
            yield stage
    finally:
        signal.signal(signal.SIGTERM, previous)


def watched(game: Game, console: Console, seconds: float, at_random: bool | None) -> Frames:
    with staged(game, console) as stage:
        at_random = not game.options.is_visible if at_random is None else at_random
        stage.count_down()
        if at_random:
            # Not the waits for the game's end: whether that is recognised is what is in question.
            stage.perform([move for move in game.options.start if "game_over" not in move])
        yield from rehearse(stage, seconds, at_random=at_random)


def rehearse(stage: Stage, seconds: float, *, at_random: bool) -> Frames:
    """A frame for each step. Random play restarts a game that looks over."""
    options, began = stage.game.options, time.monotonic()
    actions, period = list(map(read_press, options.actions)), 1 / options.steps_per_second
    was_on_at, action = began, random.choice(actions)
    while (now := time.monotonic()) < began + seconds:
        yield (frame := stage.grab())
        if not stage.vision.is_over(frame):
            was_on_at = now
            if at_random and not stage.pause_without_focus():
                if random.random() < _CHANGES_PER_SECOND * period:
                    action = random.choice(actions)
                stage.press(action)
        elif at_random and now > was_on_at + _SECONDS_ON_THE_END:
            stage.perform(options.restart)
            was_on_at = time.monotonic()
        else:
            stage.hands.let_go()
        time.sleep(max(now + period - time.monotonic(), 0))
    stage.hands.let_go()
