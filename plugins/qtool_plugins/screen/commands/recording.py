"""A folder of a game's frames."""

import csv
import os
from contextlib import closing
from os.path import expanduser
from pathlib import Path

from PIL import Image

from qtool.plugin import InputError
from qtool_plugins.screen.commands.readings import read
from qtool_plugins.screen.commands.rehearsal import Frames
from qtool_plugins.screen.game import Game
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.vision import Vision


def save(options: ScreenOptions, frames: Frames, folder: Path) -> int:
    """Beside them, frames.csv has what the recipe makes of each. Gives their number."""
    count = 0
    try:
        if os.path.lexists(folder) and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty, and is never overwritten. Name another.")
        with closing(frames):
            for count, reading in enumerate(read(Vision(options), frames), 1):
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
            raise InputError(f"{file} cannot be read as a picture. Remove it.") from error
        if file == files[0]:
            game.check_places(frame.size)
        yield frame
