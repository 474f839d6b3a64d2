"""From a running game and a few answers to its [env] table."""

import math
import os
import string
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image
from rich.console import Console

from qtool.plugin import Array, InputError
from qtool_plugins.screen import displays
from qtool_plugins.screen.commands import starter
from qtool_plugins.screen.commands.glyphs import Glyphs
from qtool_plugins.screen.commands.questions import Questions, moves, numbers, yes
from qtool_plugins.screen.commands.rehearsal import Frames, rehearse, staged
from qtool_plugins.screen.commands.sheets import in_a_row, with_rulers
from qtool_plugins.screen.game import Game
from qtool_plugins.screen.options import LONGEST_SIDE, Box, ScreenOptions, split_command
from qtool_plugins.screen.pictures import embed
from qtool_plugins.screen.stage import Stage
from qtool_plugins.screen.vision import Vision, cut

_GLIMPSES = 30


def calibrate_game(
    console: Console,
    path: Path,
    launch: str | None,
    *,
    visible: bool,
    monitor: int,
    display_size: tuple[int, int] | None,
    seconds: float,
) -> None:
    starter.check_is_free(path)
    table: dict[str, Any] = {"actions": ["nothing", "nothing"]}
    table |= {"visible": True} if visible else {}
    table |= {"monitor": monitor} if monitor > 1 else {}
    if display_size:
        if not all(1 <= side <= LONGEST_SIDE for side in display_size):
            raise InputError(f"--display-size needs two numbers from 1 to {LONGEST_SIDE:,}.")
        table["display_size"] = list(display_size)
    try:
        if launch and split_command(launch):
            table["launch"] = launch
    except ValueError as error:
        raise InputError(f"--launch {error}.") from None
    game = Game(ScreenOptions.model_validate(table))
    with TemporaryDirectory(prefix="qtool-") as scratch, staged(game, console) as stage:
        interview = _Interview(stage, Questions(console, Path(scratch)), table, seconds)
        only_survives = interview.hold()
    if "launch" in table and path.resolve().parent != Path.cwd():
        folder = os.path.relpath(Path.cwd(), path.resolve().parent)
        table["launch"] = {"command": launch, "folder": Path(folder).as_posix()}
    starter.write(path, table, is_visible=game.options.is_visible, only_survives=only_survives)


class _Interview:
    """Each answer is tried on the game before it goes into the table."""

    def __init__(self, stage: Stage, ask: Questions, table: dict[str, Any], seconds: float) -> None:
        self._stage, self._questions, self._table, self._seconds = stage, ask, table, seconds
        self._is_visible = stage.game.options.is_visible
        self._monitor = stage.game.region

    def hold(self) -> bool:
        """Whether the game's aim is only to survive."""
        ask = self._questions.ask
        self._questions.say(
            "Places are in pixels, as on the rulers of each picture."
            + " Or answer `point` to use the mouse." * self._is_visible
        )
        self._stage.count_down()
        self._questions.show(with_rulers(self._stage.grab()), "screen")
        window = None if self._is_visible else displays.focus_the_window()
        usual = " ".join(map(str, window or (0, 0, *self._monitor[2:])))
        ask("The game's region (x y width height)", self._take_the_region, usual)
        self._questions.say(
            "A move is a key, a chord or a click: up, hold shift+left, click 40 12."
        )
        ask("The actions, parted by commas", self._take_the_actions)
        ask("The moves to the first game (such as: wait 2, enter)", self._take_the_start, "none")
        question = (
            "A place that shows the game is over (x y width height, or a pixel's x y), or `again`"
        )
        while True:
            self._questions.say("One game is played to its end.")
            self._watch_a_game()
            self._questions.show(with_rulers(self._last), "over")
            if ask(question, self._take_the_sign):
                break
        ask("The moves to the next game", self._take_the_restart, "none")
        if box := ask("The score's number (x y width height)", self._read_the_score_box, "none"):
            self._learn_the_digits(box)
        return "score" not in self._table or ask("Is the aim only to survive", yes, "yes")

    def _set(self, **changes: Any) -> None:
        game, trial = self._stage.game, Game(ScreenOptions.model_validate(self._table | changes))
        trial.check_places((trial.options.region or game.region)[2:])
        self._stage.hands.check(trial.presses())
        game.options, self._stage.vision = trial.options, Vision(trial.options)
        self._table |= changes

    def _play(self) -> Frames:
        player = "Play it yourself" if self._is_visible else "Keys are pressed at random"
        self._questions.say(f"{player} for {self._seconds:g} seconds.")
        self._stage.count_down()
        return rehearse(self._stage, self._seconds, at_random=not self._is_visible)

    def _watch_a_game(self) -> None:
        frames = self._seconds * self._stage.game.options.steps_per_second
        every = math.ceil(frames / _GLIMPSES)
        self._glimpses: list[Image.Image] = []
        for number, frame in enumerate(self._play()):
            self._last = frame
            if number % every == 0:
                self._glimpses.append(frame)

    def _place(self, answer: str, within: Box, *counts: int) -> Box:
        """A pixel is a box of one."""
        if answer == "point" and self._is_visible:
            left, top = self._point("top left", within)
            right, bottom = self._point("bottom right", within)
            given = [left, top, right - left + 1, bottom - top + 1]
        else:
            given = numbers(answer, *counts)
        x, y, width, height = [*given, 1, 1][:4]
        if min(x, y, width - 1, height - 1) < 0 or x + width > within[2] or y + height > within[3]:
            raise ValueError(
                f"It must lie inside the picture, which is {within[2]} by {within[3]}."
            )
        return x, y, width, height

    def _point(self, corner: str, within: Box) -> tuple[int, int]:
        self._questions.ask(f"Put the pointer on its {corner} corner and press Enter", str)
        x, y = self._stage.hands.pointer()
        return x - within[0], y - within[1]

    def _take_the_region(self, answer: str) -> None:
        x, y, width, height = box = self._place(answer, self._monitor, 4)
        self._set(region=list(box))
        self._stage.game.region = self._monitor[0] + x, self._monitor[1] + y, width, height

    def _take_the_actions(self, answer: str) -> None:
        self._set(actions=list(dict.fromkeys(["nothing", *moves(answer)])))

    def _take_the_start(self, answer: str) -> None:
        self._set(start=moves(answer))
        if not self._is_visible:
            self._stage.perform(self._table["start"])

    def _take_the_sign(self, answer: str) -> bool:
        if answer == "again":
            return False
        x, y, *size = box = self._place(answer, self._stage.game.region, 4, 2)
        shown: Any = cut(self._last, box)
        sign = (
            {"color": list(shown.getpixel((0, 0)))} if size == [1, 1] else {"picture": embed(shown)}
        )
        over = {"game_over": {"at": [x, y], **sign}}
        trial = Vision(ScreenOptions.model_validate(self._table | over))
        if all(map(trial.is_over, self._glimpses)):
            raise ValueError("That place looked the same throughout. Name another, or `again`.")
        self._set(**over)
        return True

    def _take_the_restart(self, answer: str) -> None:
        self._set(restart=moves(answer))
        self._stage.count_down()
        self._stage.begin()

    def _read_the_score_box(self, answer: str) -> Box | None:
        return None if answer == "none" else self._place(answer, self._stage.game.region, 4)

    def _learn_the_digits(self, box: Box) -> None:
        glyphs, questions = Glyphs(), self._questions
        digits: dict[str, Array] = {}
        while missing := [digit for digit in string.digits if digit not in digits]:
            if digits and not questions.ask(f"Play on, to see {' '.join(missing)}", yes, "yes"):
                return
            found = glyphs.new_in(cut(frame, box) for frame in self._play())
            if not (found or digits):
                questions.say("No digits were seen there, so the score is left out.", "yellow")
                return
            digits = (self._name(found) if found else {}) | digits
        strip: Image.Image = glyphs.strip(digits)
        self._set(score={"region": list(box), "digits": embed(strip)})

    def _name(self, found: list[Array]) -> dict[str, Array]:
        def accept(answer: str) -> dict[str, Array]:
            if len(names := "".join(answer.split())) != len(found):
                raise ValueError(f"Type {len(found)} characters, one for each picture.")
            named = list(zip(names, found, strict=True))[::-1]
            return {name: glyph for name, glyph in named if name in string.digits}

        self._questions.show(in_a_row(found, zoom=3), "digits")
        question = f"What the {len(found)} pictures show, in order, with ? for any but one digit"
        return self._questions.ask(question, accept)
