"""`qtool screen calibrate`: asks questions about a running game and writes its recipe."""

import json
import math
import os
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from pydantic import ValidationError
from rich.console import Console
from rich.text import Text

from qtool.plugin import Array, InputError, RunError
from qtool_plugins.screen import desktop
from qtool_plugins.screen.commands import previewing
from qtool_plugins.screen.game import Game, GameLost, GameSession
from qtool_plugins.screen.options import LONGEST_SIDE, Box, ScreenOptions, split_command
from qtool_plugins.screen.vision import Vision, background, cut, embed, ink, unpack

Answer = TypeVar("Answer")
Table = dict[str, Any]
Size = tuple[int, int]
_SAMPLE_FRAMES = 30
_MAX_GLYPHS_SHOWN = 20
_CELLS = 256
_IMAGE_KEYS = {"game_over": "picture", "score": "digits"}
_WHERE = ("launch", "visible", "display_size", "monitor", "region")
_ORDER = (*_WHERE, "actions", "start", "restart", *_IMAGE_KEYS)
_LEARNING = """\
steps_per_second = 15
history = 3               # enough to see movement
action_cost = 0.01        # press no key without a reason

[network]
convolve = false          # so few cells need no convolutions
hidden = [128, 128]
layer_norm = true
dueling = true

[replay]
n_step = 2

[exploration]
start = 0.2
end = 0.001
decay_steps = "20%"

[agent]
gamma = 0.95
double = true
loss = "mse"
advantage = 0.5

[optimizer]
learning_rate = { start = 1e-3, end = 1e-4 }

[train]
steps = 15_000            # enough for a simple game; the dinosaur takes ten times as many
every_steps = 2
updates = 1
average_tau = 0.01
window_episodes = 20

[eval]
episodes = 3              # after training
"""


def table_from(launch: str | None, visible: bool, monitor: int, display_size: Size | None) -> Table:
    """Turn the command's flags into the beginning of an [env] table."""
    table: Table = {"actions": ["nothing", "nothing"]}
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
    return table


def calibrate_game(console: Console, path: Path, table: Table, seconds: float) -> None:
    _check_is_free(path)
    game = Game(ScreenOptions.model_validate(table))
    session = previewing.local_session(game, console)
    with TemporaryDirectory(prefix="qtool-") as scratch, session as running:
        only_survives = _Interview(running, console, Path(scratch), table, seconds).run()
    if "launch" in table and path.resolve().parent != Path.cwd():
        folder = os.path.relpath(Path.cwd(), path.resolve().parent)
        table["launch"] = {"command": table["launch"], "folder": Path(folder).as_posix()}
    _write(path, table, is_visible=game.options.is_visible, only_survives=only_survives)


def _image_path(path: Path, key: str) -> Path:
    return path.with_name(f"{path.stem}-{key.replace('_', '-')}.png")


def _check_is_free(path: Path) -> None:
    # Lazily, because a path such as "." exists but has no name to derive an image's from.
    for file in chain([path], (_image_path(path, key) for key in _IMAGE_KEYS)):
        if os.path.lexists(file):
            raise InputError(f"{file} exists, and is never overwritten. Name another recipe.")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"{path.parent} is no folder that can be written to. Name another.")


def _write(path: Path, table: Table, *, is_visible: bool, only_survives: bool) -> None:
    """Write the recipe, and its images as files beside it."""
    _check_is_free(path)
    env: dict[str, Any] = {"kind": "screen"} | {key: table[key] for key in _ORDER if table.get(key)}
    width, height = table["region"][2:]
    shrinkage = max(math.sqrt(width * height / _CELLS), 1)
    env["size"] = [max(round(side / shrinkage), 1) for side in (width, height)]
    rest = {
        "filters": ["contrast"],
        "reward": {"score" if "score" in table else "step": 1},
        "learning_reward": {"end": -1} if only_survives else {"score": 1, "end": -1},
        **({} if only_survives else {"reward_clip": True}),
        "count": 1 if is_visible else 3,
    }
    for key, name in _IMAGE_KEYS.items():
        if image := table.get(key, {}).get(name):
            unpack(image).save(file := _image_path(path, key))
            env[key] = table[key] | {name: file.name}
    lines = "".join(f"{key} = {_inline(value)}\n" for key, value in (env | rest).items())
    path.write_text(f"[env]\n{lines}{_LEARNING}", encoding="utf-8")


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)


class _Interview:
    """Asks the questions, and tries each answer on the game before it goes into the table."""

    def __init__(
        self, session: GameSession, console: Console, scratch: Path, table: Table, seconds: float
    ) -> None:
        self._session, self._console, self._scratch = session, console, scratch
        self._table, self._seconds = table, seconds
        self._is_visible = session.game.options.is_visible
        self._monitor = session.game.region

    def run(self) -> bool:
        """Fill in the table, and return whether the game's aim is only to survive."""
        ask, say = self._ask, self._say
        say(
            "Places are in pixels, as on the rulers of each image."
            + " Or answer `point` to use the mouse." * self._is_visible
        )
        self._session.count_down()
        self._show(previewing.with_rulers(self._session.grab()), "screen")
        window = None if self._is_visible else desktop.focus_the_window()
        usual = " ".join(map(str, window or (0, 0, *self._monitor[2:])))
        ask("The game's region (x y width height)", self._take_the_region, usual)
        say("A move is a key, a chord or a click: up, hold shift+left, click 40 12.")
        ask("The actions, separated by commas", self._take_the_actions)
        ask("The moves to the first game (such as: wait 2, enter)", self._take_the_start, "none")
        question = (
            "A place that shows the game is over (x y width height, or a pixel's x y), or `again`"
        )
        while True:
            say("One game is played to its end.")
            self._watch_a_game()
            self._show(previewing.with_rulers(self._last), "over")
            if ask(question, self._take_the_game_over):
                break
        ask("The moves to the next game", self._take_the_restart, "none")
        if box := ask("The score's number (x y width height)", self._read_the_score_box, "none"):
            self._learn_the_digits(box)
        return "score" not in self._table or ask("Is the aim only to survive", yes, "yes")

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style), soft_wrap=True)

    def _show(self, image: Image.Image, name: str) -> None:
        image.save(path := self._scratch / f"{name}.png")
        self._console.print(Text.assemble("Open ", (str(path), "cyan")), soft_wrap=True)

    def _ask(self, question: str, accept: Callable[[str], Answer], default: str = "") -> Answer:
        """Ask until `accept` takes the answer without raising, and return its result."""
        while True:
            prompt = Text.assemble((question, "bold"), f" [{default}]" * bool(default), ": ")
            self._console.print(prompt, end="", soft_wrap=True)
            try:
                answer = self._console.input().strip() or default
            except EOFError:
                raise InputError(
                    "The input ended before the last question. Nothing was written."
                ) from None
            try:
                return accept(answer)
            except GameLost:
                raise
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(part for part in problem["loc"] if isinstance(part, str))
                self._say(f"{key or 'It'}: {problem['msg'].removeprefix('Value error, ')}", "red")
            except (ValueError, InputError, RunError) as error:
                self._say(str(error), "red")

    def _set(self, **changes: Any) -> None:
        game, trial = self._session.game, Game(ScreenOptions.model_validate(self._table | changes))
        trial.check_places((trial.options.region or game.region)[2:])
        self._session.device.check(trial.presses())
        game.options, self._session.vision = trial.options, Vision(trial.options)
        self._table |= changes

    def _play(self) -> previewing.Frames:
        player = "Play it yourself" if self._is_visible else "Keys are pressed at random"
        self._say(f"{player} for {self._seconds:g} seconds.")
        self._session.count_down()
        return previewing.play_frames(self._session, self._seconds, at_random=not self._is_visible)

    def _watch_a_game(self) -> None:
        frames = self._seconds * self._session.game.options.steps_per_second
        every = math.ceil(frames / _SAMPLE_FRAMES)
        self._samples: list[Image.Image] = []
        for number, frame in enumerate(self._play()):
            self._last = frame
            if number % every == 0:
                self._samples.append(frame)

    def _place(self, answer: str, within: Box, *counts: int) -> Box:
        """Parse a box, or ask for it with the pointer. A pixel is a box of size 1 by 1."""
        if answer == "point" and self._is_visible:
            left, top = self._point("top left", within)
            right, bottom = self._point("bottom right", within)
            given = [left, top, right - left + 1, bottom - top + 1]
        else:
            given = numbers(answer, *counts)
        x, y, width, height = [*given, 1, 1][:4]
        if min(x, y, width - 1, height - 1) < 0 or x + width > within[2] or y + height > within[3]:
            raise ValueError(f"It must lie inside the image, which is {within[2]} by {within[3]}.")
        return x, y, width, height

    def _point(self, corner: str, within: Box) -> tuple[int, int]:
        self._ask(f"Put the pointer on its {corner} corner and press Enter", str)
        x, y = self._session.device.pointer()
        return x - within[0], y - within[1]

    def _take_the_region(self, answer: str) -> None:
        x, y, width, height = box = self._place(answer, self._monitor, 4)
        self._set(region=list(box))
        self._session.game.region = self._monitor[0] + x, self._monitor[1] + y, width, height

    def _take_the_actions(self, answer: str) -> None:
        self._set(actions=list(dict.fromkeys(["nothing", *moves(answer)])))

    def _take_the_start(self, answer: str) -> None:
        self._set(start=moves(answer))
        if not self._is_visible:
            self._session.perform(self._table["start"])

    def _take_the_game_over(self, answer: str) -> bool:
        if answer == "again":
            return False
        x, y, *size = box = self._place(answer, self._session.game.region, 4, 2)
        shown: Any = cut(self._last, box)
        is_pixel = size == [1, 1]
        sign = {"color": list(shown.getpixel((0, 0)))} if is_pixel else {"picture": embed(shown)}
        over = {"game_over": {"at": [x, y], **sign}}
        trial = Vision(ScreenOptions.model_validate(self._table | over))
        if all(map(trial.is_over, self._samples)):
            raise ValueError("That place looked the same throughout. Name another, or `again`.")
        self._set(**over)
        return True

    def _take_the_restart(self, answer: str) -> None:
        self._set(restart=moves(answer))
        self._session.count_down()
        self._session.begin()

    def _read_the_score_box(self, answer: str) -> Box | None:
        return None if answer == "none" else self._place(answer, self._session.game.region, 4)

    def _learn_the_digits(self, box: Box) -> None:
        glyphs = Glyphs()
        digits: dict[str, Array] = {}
        while missing := [digit for digit in string.digits if digit not in digits]:
            if digits and not self._ask(f"Play on, to see {' '.join(missing)}", yes, "yes"):
                return
            found = glyphs.new_in(cut(frame, box) for frame in self._play())
            if not (found or digits):
                self._say("No digits were seen there, so the score is left out.", "yellow")
                return
            digits = (self._name(found) if found else {}) | digits
        self._set(score={"region": list(box), "digits": embed(glyphs.strip(digits))})

    def _name(self, found: list[Array]) -> dict[str, Array]:
        def accept(answer: str) -> dict[str, Array]:
            if len(names := "".join(answer.split())) != len(found):
                raise ValueError(f"Type {len(found)} characters, one for each image.")
            named = list(zip(names, found, strict=True))[::-1]
            return {name: glyph for name, glyph in named if name in string.digits}

        self._show(previewing.in_a_row(found, zoom=3), "digits")
        question = f"Which digits the {len(found)} images show, in order (? for anything else)"
        return self._ask(question, accept)


def numbers(answer: str, *counts: int) -> list[int]:
    words = re.findall(r"[^\s,\[\]()]+", answer)
    if len(words) not in counts or not all(re.fullmatch(r"[0-9]{1,5}", word) for word in words):
        raise ValueError(f"Give {' or '.join(map(str, counts))} whole numbers.")
    return list(map(int, words))


def moves(answer: str) -> list[str]:
    """Split an answer into moves at its commas, except a comma between a click's numbers."""
    answer = re.sub(r"(click\s+\d+)\s*,", r"\1 ", answer)
    parts = [" ".join(part.strip("\"' ").split()) for part in answer.strip("[]").split(",")]
    return [] if answer.lower() == "none" else list(filter(None, parts))


def yes(answer: str) -> bool:
    if answer.lower() not in ("y", "yes", "n", "no"):
        raise ValueError("Answer yes or no.")
    return answer.lower().startswith("y")


class Glyphs:
    """Collects the separate shapes in the score's region, which are candidates for its digits."""

    def __init__(self) -> None:
        self._known: set[tuple[bytes, int]] = set()
        self._background = 0

    def new_in(self, scores: Iterable[Image.Image]) -> list[Array]:
        """Return the most common shapes that were not returned before, in order of appearance."""
        counts: Counter[tuple[bytes, int]] = Counter()
        found: dict[tuple[bytes, int], Array] = {}
        for grey in (np.asarray(score.convert("L")) for score in scores):
            self._background, inked = background(grey), ink(grey)
            edges = np.flatnonzero(np.diff(inked.any(axis=0), prepend=False, append=False))
            padded = np.pad(grey, ((0, 0), (1, 1)), constant_values=self._background)
            for left, right in edges.reshape(-1, 2):
                if (shape := (inked[:, left:right].tobytes(), right - left)) not in self._known:
                    counts[shape] += 1
                    found.setdefault(shape, padded[:, left : right + 2])
        common = {shape for shape, _ in counts.most_common(_MAX_GLYPHS_SHOWN)}
        self._known |= common
        return [glyph for shape, glyph in found.items() if shape in common]

    def strip(self, digits: Mapping[str, Array]) -> Image.Image:
        height, width = np.max([glyph.shape for glyph in digits.values()], axis=0)
        strip = Image.new("L", (10 * width, height), self._background)
        for digit, glyph in digits.items():
            strip.paste(Image.fromarray(glyph), (int(digit) * width, 0))
        return strip
