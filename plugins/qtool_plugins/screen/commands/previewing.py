"""What the agent sees, in the terminal."""

import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from rich.color import Color
from rich.console import Console, Group
from rich.live import Live
from rich.style import Style
from rich.table import Table
from rich.text import Text

from qtool.plugin import Array, InputError
from qtool_plugins.screen.commands.readings import Reading, read
from qtool_plugins.screen.commands.rehearsal import Frames
from qtool_plugins.screen.commands.sheets import beside_its_observation
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.vision import Vision

_SHADES = " .:+#@"


@dataclass
class _Tally:
    options: ScreenOptions
    matches: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    scores: list[int] = field(default_factory=list)
    final_scores: list[int | None] = field(default_factory=list)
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
    vision, tally, shown = Vision(options), _Tally(options), None
    with closing(frames), Live(console=console, auto_refresh=False) as live:
        for reading in read(vision, frames):
            tally.add(reading)
            shown = shown if shown and reading.is_over else reading.frame
            picture = _as_text(vision.observation(shown), console)
            live.update(Group(picture, tally.table()), refresh=True)
    if out and shown:
        try:
            beside_its_observation(shown, vision).save(out, "PNG")
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror}.") from error


def _as_text(observation: Array, console: Console) -> Text:
    """A character is twice as high as wide, so it shows two pixels."""
    image = Image.fromarray(observation).convert("RGB")
    scale = min(console.width / image.width, 2 * max(console.height - 10, 4) / image.height, 3)
    scale = int(scale) or scale
    size = max(int(image.width * scale), 1), max(round(image.height * scale / 2), 1) * 2
    pixels, text = np.asarray(image.resize(size, Image.Resampling.BOX)).tolist(), Text()
    for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=True):
        for upper, lower in zip(upper_row, lower_row, strict=True):
            if console.color_system and not console.no_color:
                text.append(
                    "▀", Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
                )
            else:
                text.append(_SHADES[-(-sum(upper + lower) * (len(_SHADES) - 1) // (6 * 255))])
        text.append("\n")
    return text
