"""`qtool screen preview` and `record`: watch a game, and show or save what a recipe sees."""

import csv
import math
import os
import random
import signal
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from os.path import expanduser
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageDraw
from rich.color import Color
from rich.console import Console, Group
from rich.live import Live
from rich.style import Style
from rich.table import Table
from rich.text import Text

from qtool.plugin import Array, InputError, Shell
from qtool_plugins.screen.environment import Screen
from qtool_plugins.screen.game import Game, GameExited
from qtool_plugins.screen.moves import Box
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.session import GameSession, open_session
from qtool_plugins.screen.vision import Vision

Frames: TypeAlias = Generator[tuple[Image.Image, bool], None, None]
"""Each step's frame, and whether the game's program has ended after it."""

_SECONDS_BEFORE_RESTART = 0.5
_CHANGES_PER_SECOND = 3  # a new action at every step ends most games before they show much
_SHADES = " .:+#@"
_MARGIN = 32
_BACKGROUND, _HIGHLIGHT = "white", "#d0106a"


def game_of(shell: Shell, recipe: str, sets: list[str] | None) -> Game:
    plugin, options = shell.read_env(recipe, sets or [])
    if not issubclass(plugin, Screen):
        raise InputError(
            f'{recipe} is no game on the screen: its env.kind is not "screen" or "dino". '
            "`qtool screen calibrate` writes such a recipe."
        )
    return plugin.game(options)


@contextmanager
def local_session(game: Game, console: Console) -> Iterator[GameSession]:
    """Check and start a game in this process, without a player process."""
    game.check()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so keys are released
    try:
        with open_session(game, time.sleep, console.print) as session:
            yield session
    finally:
        signal.signal(signal.SIGTERM, previous)


def watched(game: Game, console: Console, seconds: float, at_random: bool | None) -> Frames:
    with local_session(game, console) as session:
        at_random = not game.options.is_visible if at_random is None else at_random
        session.count_down()
        if at_random:
            # Skip any wait for the game's end, because its detection is what is being tested.
            session.perform([move for move in game.options.start if "game_over" not in move])
        yield from play_frames(session, seconds, at_random=at_random)


def play_frames(session: GameSession, seconds: float, *, at_random: bool) -> Frames:
    """Yield a frame per step. With random play, restart the game whenever it looks over."""
    options, began = session.game.options, time.perf_counter()
    dimensions, period = options.choices, 1 / options.steps_per_second
    was_on_at, action = began, list(map(random.choice, dimensions))
    ending, frame = _Ending(options), session.grab()
    while (now := time.perf_counter()) < began + seconds:
        try:
            yield (frame := session.grab()), False
            if not ending.is_over(frame):
                was_on_at = now
                if at_random and not session.pause_without_focus():
                    if random.random() < _CHANGES_PER_SECOND * period:
                        action = list(map(random.choice, dimensions))
                    session.press(*action)
            elif at_random and (now > was_on_at + _SECONDS_BEFORE_RESTART or not options.sign):
                session.restart()
                was_on_at = time.perf_counter()
            else:
                session.device.release()
        except GameExited:
            if not options.ends_at_exit:
                raise
            yield frame, True
            ending.reset()
            session.restart()
        time.sleep(max(now + period - time.perf_counter(), 0))
    session.device.release()


class _Ending:
    """Applies `env.game_over` to one step's frame after another."""

    def __init__(self, options: ScreenOptions) -> None:
        self._vision = Vision(options)
        self._still_steps, self._length = (
            (options.seconds_of(word) or math.inf) * options.steps_per_second
            for word in ("still", "after")
        )
        self.reset()

    def reset(self) -> None:
        self._latest: deque[Image.Image] = deque(maxlen=2)
        self._steps = self._unchanged = 0

    def is_over(self, frame: Image.Image) -> bool:
        self._unchanged = self._unchanged + 1 if frame in self._latest else 0
        self._latest.extend([frame] * (not self._unchanged))
        self._steps += 1
        if self._steps > self._length:
            self.reset()
            return True
        return self._unchanged >= self._still_steps or self._vision.is_over(frame)


@dataclass(frozen=True)
class Reading:
    frame: Image.Image
    match: float
    is_over: bool
    score: float | None


def read(options: ScreenOptions, frames: Frames) -> Iterator[Reading]:
    vision, ending = Vision(options), _Ending(options)
    vision.load_the_score_reader()
    for frame, has_exited in frames:
        if has_exited:
            ending.reset()
        is_over = has_exited or ending.is_over(frame)
        reading = Reading(frame, vision.match(frame), is_over, vision.score(frame, is_last=is_over))
        if reading.is_over:
            vision.reset()
        yield reading


def save(options: ScreenOptions, frames: Frames, folder: Path) -> int:
    """Save the frames, with what was detected in each in frames.csv, and return their number."""
    count = 0
    try:
        if os.path.lexists(folder) and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and is never overwritten. Name another.")
        with closing(frames):
            for count, reading in enumerate(read(options, frames), 1):
                folder.mkdir(parents=True, exist_ok=True)
                reading.frame.save(folder / (name := f"{count:06}.png"), compress_level=1)
                row = name, f"{reading.match:.3f}", int(reading.is_over), reading.score
                with (folder / "frames.csv").open("a", encoding="utf-8", newline="") as file:
                    header = [("file", "match", "game_over", "score")] * (count == 1)
                    csv.writer(file, lineterminator="\n").writerows([*header, row])
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Name another.") from error
    return count


def recorded(game: Game, folder: Path) -> Frames:
    if not (files := sorted(Path(expanduser(folder)).glob("*.png"))):
        raise InputError(f"{folder} has no PNG frames. Make some with `qtool screen record`.")
    for file in files:
        try:
            with Image.open(file) as image:
                frame = image.convert("RGB")
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{file} cannot be read as an image. Remove it.") from error
        if file == files[0]:
            game.check_places(frame.size)
        yield frame, False


@dataclass
class _Summary:
    options: ScreenOptions
    matches: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    scores: list[float] = field(default_factory=list)
    final_scores: list[float | None] = field(default_factory=list)
    was_over: bool = False

    def add(self, reading: Reading) -> None:
        self.matches[reading.is_over].append(reading.match)
        self.scores += [] if reading.score is None else [reading.score]
        if reading.is_over and not self.was_over:
            self.final_scores.append(self.scores[-1] if self.scores else None)
        self.was_over = reading.is_over

    def table(self) -> Table:
        playing, over = self.matches[False], self.matches[True]
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        table.add_row("frames", f"{len(playing) + len(over):,}")
        if self.options.game_over:
            table.add_row("game", "over" if self.was_over else "on")
            table.add_row("games ended", f"{len(self.final_scores):,}")
        if self.options.sign:
            table.add_row("match in play", f"at most {max(playing):.2f}" if playing else "-")
            table.add_row("match when over", f"at least {min(over):.2f}" if over else "-")
        if self.options.score:
            latest = self.scores[-1] if self.scores else "-"
            table.add_row("score", f"{latest}, read in {len(self.scores):,} frames")
            finals = ("?" if score is None else str(score) for score in self.final_scores[-12:])
            table.add_row("final scores", " ".join(finals) or "-")
        return table


def show(console: Console, options: ScreenOptions, frames: Frames, out: Path | None) -> None:
    if out and os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Name another with -o.")
    vision, summary, shown = Vision(options), _Summary(options), None
    with closing(frames), Live(console=console, auto_refresh=False) as live:
        for reading in read(options, frames):
            summary.add(reading)
            shown = shown if shown and reading.is_over else reading.frame
            text = _as_text(vision.observation(shown), console)
            live.update(Group(text, summary.table()), refresh=True)
    if out and shown:
        try:
            beside_its_observation(shown, vision).save(out, "PNG")
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror}.") from error


def _as_text(observation: Array, console: Console) -> Text:
    """Draw an observation in the terminal, with two pixels, one above the other, per character."""
    image = Image.fromarray(observation).convert("RGB")
    scale = min(console.width / image.width, 2 * max(console.height - 10, 4) / image.height, 3)
    scale = int(scale) or scale
    size = max(int(image.width * scale), 1), max(round(image.height * scale / 2), 1) * 2
    pixels, text = np.asarray(image.resize(size, Image.Resampling.BOX)).tolist(), Text()
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            if console.color_system and not console.no_color:
                style = Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
                text.append("▀", style)
            else:
                text.append(_SHADES[-(-sum(upper + lower) * (len(_SHADES) - 1) // (6 * 255))])
        text.append("\n")
    return text


def with_rulers(frame: Image.Image) -> Image.Image:
    """Add rulers with the frame's coordinates along its edges, enlarging a small frame."""
    zoom = max(1, min(4, 1200 // frame.width, 800 // frame.height))
    large = frame.resize((frame.width * zoom, frame.height * zoom), Image.Resampling.NEAREST)
    sheet = Image.new("RGB", (large.width + 2 * _MARGIN, large.height + 2 * _MARGIN), _BACKGROUND)
    sheet.paste(large, (_MARGIN, _MARGIN))
    pen, step = ImageDraw.Draw(sheet, "RGBA"), {1: 50, 2: 20}.get(zoom, 10)
    faint = f"{_HIGHLIGHT}50"
    for x in range(0, frame.width + 1, step):
        pen.line((at := _MARGIN + x * zoom, _MARGIN - 5, at, _MARGIN + large.height), faint)
        pen.text((at, _MARGIN - 7), str(x), "black", anchor="mb")
    for y in range(0, frame.height + 1, step):
        pen.line((_MARGIN - 5, at := _MARGIN + y * zoom, _MARGIN + large.width, at), faint)
        pen.text((_MARGIN - 7, at), str(y), "black", anchor="rm")
    return sheet


def in_a_row(images: Sequence[Image.Image]) -> Image.Image:
    width = sum(image.width + 8 for image in images) + 8
    sheet, x = Image.new("RGB", (width, max(i.height for i in images) + 16), _HIGHLIGHT), 8
    for image in images:
        sheet.paste(image, (x, 8))
        x += image.width + 8
    return sheet


def outlined(frame: Image.Image, places: Mapping[str, Box]) -> Image.Image:
    marked = frame.copy()
    for x, y, width, height in places.values():
        ImageDraw.Draw(marked).rectangle((x - 1, y - 1, x + width, y + height), outline=_HIGHLIGHT)
    return marked


def beside_its_observation(frame: Image.Image, vision: Vision) -> Image.Image:
    """Put the frame, with each area that is read outlined, beside the agent's observation."""
    places = vision.places_in(frame)
    size = places["crop"][2:] if "crop" in places else frame.size
    seen = Image.fromarray(vision.observation(frame)).resize(size, Image.Resampling.NEAREST)
    return in_a_row([outlined(frame, places), seen])
