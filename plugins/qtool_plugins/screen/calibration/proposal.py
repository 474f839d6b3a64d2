"""The recipe that calibration proposes, and the answers that change it."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import ValidationError

from qtool.plugin import InputError
from qtool_plugins.screen.calibration import effects, endings, following, learning, scoring
from qtool_plugins.screen.calibration.exploring import USUAL_CONTROLS, Findings
from qtool_plugins.screen.calibration.recording import Frame
from qtool_plugins.screen.calibration.showing import Shown
from qtool_plugins.screen.game import Game
from qtool_plugins.screen.images import unpack
from qtool_plugins.screen.moves import Box
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.scores import require_ocr
from qtool_plugins.screen.vision import Vision

Table = dict[str, Any]
AIMS = "survive", "score", "both"
_POINT_BESIDE_A_LOSS = 0.1
"""The worth of the least gain in score, if losing is −1. More keeps an agent from dodging."""
_ORDER = (
    *("launch", "visible", "display_size", "monitor", "window", "actions", "start", "game_over"),
    *("restart", "score", "reward", "learning_reward", "follow", "crop"),
)
_ENDLESS_SECONDS = 60


@dataclass(frozen=True)
class Question:
    name: str
    hint: str
    key: str | None = None
    """The key of its box in `Vision.places`, if it can be answered with a box."""


QUESTIONS = (
    Question("actions", "such as: left, right. A semicolon starts a list to combine: left; space"),
    Question("start", "the moves to the first game, such as: wait 2, enter. Or: none"),
    Question("game over", "exit, still, after 30 seconds, or x y width height", "game_over"),
    Question("restart", "the moves to the next game, such as: click 200 150. Or: launch"),
    Question("score", "x y width height, or: none", "score.region"),
    Question(
        "player", "x y width height of the player, to keep it in one place. Or: none", "follow.at"
    ),
    Question("view", "x y width height of what the agent sees, or: all", "crop"),
    Question("aim", "survive, score, or both"),
)


@dataclass
class Proposal:
    table: Table
    """The recipe's [env], without its settings for learning."""
    found: Findings
    path: Path
    notes: dict[str, str] = field(default_factory=dict)
    """For each question, the evidence for its answer and whatever was left out."""
    aim: str = "survive"
    least_gain: float = 1
    """The smallest rise of the score that was seen."""
    written_folder: str | None = None
    """The game's working folder, relative to the recipe, if that is another."""
    count: int = 4
    """How many games to play in parallel on private displays. The trial measures how many fit."""

    @property
    def options(self) -> ScreenOptions:
        return ScreenOptions.model_validate(self._complete(self.table))

    def _complete(self, table: Table) -> Table:
        aim, gain = self.aim if table.get("score") else "survive", self.least_gain
        rewards = {
            "survive": {"end": -1},
            "score": {"score": float(f"{1 / gain:.2g}")},
            "both": {"score": float(f"{_POINT_BESIDE_A_LOSS / gain:.2g}"), "end": -1},
        }
        reported = {"score" if table.get("score") else "step": 1}
        return table | {"reward": reported, "learning_reward": rewards[aim]}

    @property
    def frame_in_play(self) -> Frame:
        game = max(self.found.recording.games() or [self.found.recording.frames], key=len)
        return game[len(game) * 3 // 4]

    @property
    def frame_at_an_end(self) -> Frame:
        """The last frame of a game's end, or else of the recording."""
        recording = self.found.recording
        return (recording.of("over") or recording.of("play") or recording.frames)[-1]

    def answer_to(self, name: str) -> str:
        """Return the present answer, as it would be typed."""
        options, key = self.options, next(q.key for q in QUESTIONS if q.name == name)
        if name != "player" and (box := Vision(options).places().get(key or "")):
            return " ".join(map(str, box))
        follow = options.follow
        lists: Any = [options.actions] if len(options.choices) == 1 else options.actions
        return {
            "actions": "; ".join(", ".join(moves[1:]) or f"always {moves[0]}" for moves in lists),
            "start": ", ".join(options.start) or "none",
            "game over": str(options.game_over),
            "restart": ", ".join(options.restart_moves) or "none",
            "score": "none",
            "player": "colour {} {} {}".format(*follow.color) if follow else "none",
            "view": "all",
            "aim": self.aim if options.score else "survive",
        }[name]

    def answer(self, name: str, text: str, frame: Frame | None = None) -> None:
        """Change an answer and write the recipe, or raise `InputError` and change nothing.

        A box for the game's end or for the player is cut from `frame`.
        """
        handlers: dict[str, Callable[[str], str]] = {
            "actions": self._take_the_actions,
            "start": lambda text: self._set(start=moves(text)),
            "game over": lambda text: self._take_the_end(text, frame or self.frame_at_an_end),
            "restart": lambda text: self._set(restart=moves(text)),
            "score": self._take_the_score,
            "player": lambda text: self._take_the_player(text, frame or self.frame_in_play),
            "view": lambda text: self._set(crop=None if text == "all" else self._box(text)),
            "aim": self._take_the_aim,
        }
        try:
            self.notes[name] = handlers[name](text.strip().lower())
        except ValidationError as error:
            problem = error.errors()[0]
            subject = json.dumps(problem["input"]) if isinstance(problem["input"], str) else "That"
            raise InputError(f"{subject} {problem['msg'].removeprefix('Value error, ')}.") from None
        except ValueError as error:  # an image over the limit
            raise InputError(f"That {error}.") from None
        self.write()

    def _set(self, **changes: Any) -> str:
        table = self.table | changes
        options = ScreenOptions.model_validate(self._complete(table))
        Game(options).check_places(self.found.recording.size)
        self.table = table
        return ""

    def _box(self, text: str) -> Box:
        words = re.findall(r"[^\s,\[\]()]+", text)
        if len(words) != 4 or not all(re.fullmatch(r"[0-9]{1,5}", word) for word in words):
            raise InputError("Give four whole numbers: x y width height.")
        (x, y, width, height), size = map(int, words), self.found.recording.size
        if not (0 < width <= size[0] - x and 0 < height <= size[1] - y):
            raise InputError("It must lie inside the picture, which is {} by {}.".format(*size))
        return x, y, width, height

    def _take_the_actions(self, text: str) -> str:
        parts = [part.strip() for part in text.split(";")]
        always = [[part.removeprefix("always ")] for part in parts if part.startswith("always ")]
        lists = [["nothing", *moves(part)] for part in parts if not part.startswith("always ")]
        if not (lists := [list(dict.fromkeys(one)) for one in lists if set(one) != {"nothing"}]):
            raise InputError("Name at least one key or click.")
        return self._set(actions=lists + always if (lists + always)[1:] else lists[0])

    def _take_the_player(self, text: str, frame: Frame) -> str:
        if text == "none":
            return self._follow(None)
        if not (follow := following.player_in(self.found.recording, frame, self._box(text))):
            raise InputError(
                "Nothing there has a colour that only it has, so it cannot be followed."
            )
        return self._follow(follow)

    def _follow(self, follow: Table | None) -> str:
        """Follow the player or stop doing so. The view goes with it."""
        if not (follow or self.table.get("follow")):
            return ""
        size, seeks_points = self.found.recording.size, self.aim != "survive"
        view = follow and following.view_around(follow["at"], size, seeks_points=seeks_points)
        self._set(follow=follow, crop=view)
        self.notes["view"] = "what is near the player" * bool(view)
        return "the agent sees the game from where the player is" * bool(follow)

    def _take_the_end(self, text: str, frame: Frame) -> str:
        if not re.match(r"[\[(]?\d+[\s,]+\d", text):
            return self._set(game_over=f"after {text}" if text[:1].isdigit() else text)
        box, recording = self._box(text), self.found.recording
        sign = endings.Sign.cut_from(frame.image, box)
        if len(set(sign.image.getextrema())) == 1:
            raise InputError("That place is all of one shade. Mark some text or a button.")
        if (share := endings.share_of_play(sign, recording)) > 0.1:
            raise InputError(
                f"That also shows in {share:.0%} of the frames of play. Mark something that "
                "appears only when the game is over."
            )
        if not endings.share_of_ends(sign, recording):
            raise InputError("Some games ended without it. Mark something that every end shows.")
        restart = self.options.restart_moves
        self._set(game_over=sign.as_table(), restart=restart)
        return "a picture that is not seen in play"

    def _take_the_score(self, text: str) -> str:
        if text == "none":
            self.notes["aim"] = ""
            return self._set(score=None)
        require_ocr("Reading the score")
        readings = scoring.read_through(self.found.recording, self._box(text))
        if readings.share_read < 0.3:
            raise InputError(
                f"A number was read there in only {readings.share_read:.0%} of the frames. Mark "
                "one line of text, with room for more digits and nothing else in it."
            )
        return self._use_the_score(readings)

    def _use_the_score(self, readings: scoring.Readings) -> str:
        self._set(score=readings.as_table())
        self.least_gain, length = readings.least_gain, endings.fixed_length(self.found.ends)
        if readings.follows_the_clock:
            self.aim, self.notes["aim"] = "survive", "the score counts the time"
        elif length or not self.found.ends:
            self.aim = "score"
            self.notes["aim"] = f"every game took {length:.0f} s" if length else "no game was lost"
        else:
            self.aim, self.notes["aim"] = "both", "points are won, and a game can be lost"
        never_rose = ". It never rose, so the agent may need demonstrations" * (not readings.rises)
        return readings.describe() + never_rose

    def _take_the_aim(self, text: str) -> str:
        if text not in AIMS:
            raise InputError("Answer survive, score or both.")
        if text != "survive" and not self.table.get("score"):
            raise InputError("That aim needs a score. Mark the score first.")
        self.aim = text
        return ""

    def propose(self, shown: Shown, *, can_read: bool) -> None:
        """Answer every question from the findings."""
        self._propose_the_actions(shown)
        self._set(start=self.found.start)
        if not self.found.moves_by_itself:
            self.notes["start"] = "nothing was found that sets the game in motion"
        self._propose_the_end()
        readings, others = scoring.find_the_score(self.found.recording) if can_read else (None, [])
        self.notes["score"] = self._use_the_score(readings) if readings else "none was found"
        if others:
            self.notes["score"] += f". Passed over: {', '.join(others)}"
        if not can_read:
            self.notes["score"] = "not looked for, because OCR is not installed"
        used = [move.removeprefix("hold ").split()[0] for move in self.found.controls.keys]
        used = used or list(USUAL_CONTROLS[:5])
        if not self.found.controls.pointer:  # whose places are those of the unshifted image
            follow = following.find_the_player(self.found.recording, used)
            self.notes["player"] = self._follow(follow) or "none was found"
            size = self.found.recording.size
            if follow and all(following.moving_axes(follow["at"], size)) and not shown.controls:
                self.found.controls.add_the_other_directions()
                self._propose_the_actions(shown)

    def _propose_the_actions(self, shown: Shown) -> None:
        controls = self.found.controls
        if controls.pointer and any("click" in move for move in self.found.go_on):
            controls.keys = [move for move in controls.keys if move != "click"]
        directions = {key for keys in effects.DIRECTIONS for key in keys}
        steering = [move for move in controls.keys if move.split()[-1] in directions]
        others = [move for move in controls.keys if move not in steering]
        # A tap takes one step, so taps can take turns. Holding one key must not block another.
        is_combined = controls.pointer or any(move.startswith("hold") for move in controls.keys)
        lists = [controls.pointer, steering, others] if is_combined else [controls.keys]
        answer = "; ".join(", ".join(moves) for moves in lists if moves)
        guess = ", ".join(f"hold {key}" for key in USUAL_CONTROLS[:5] if key in self.found.tried)
        known = {move.removeprefix("hold ") for move in controls.keys}
        # A click at a fixed place would undo the agent's own moves of the pointer.
        go_on = ["click" if "click" in m and controls.pointer else m for m in self.found.go_on]
        always = "".join(f"; always {move}" for move in go_on if move not in known)
        self._take_the_actions((answer or guess or "click grid 8 8") + always)
        remarks = {
            "no key or click was seen to have an effect, so these are a guess": not answer,
            "the game waits for the last of these between lives": always,
            f"no effect was seen of {', '.join(controls.unproven)}": controls.unproven,
            f"left out, as another control does the same: {', '.join(controls.duplicates)}": (
                controls.duplicates
            ),
            f"left out, as it pauses the game: {', '.join(self.found.pause_keys)}": (
                self.found.pause_keys
            ),
            f"left out, as you hardly used them: {', '.join(shown.left_out)}": shown.left_out,
        }
        self.notes["actions"] = "; ".join(text for text, applies in remarks.items() if applies)

    def _propose_the_end(self) -> None:
        found, can_launch = self.found, "launch" in self.table
        ending, self.notes["game over"] = self._ending()
        restart = found.restart if found.restart is not None else ["launch"] * can_launch
        if ending == "exit":
            restart = []
        elif not found.ends:
            self.notes["restart"] = "" if can_launch else "the game simply goes on"
        elif found.restart is None:
            self.notes["restart"] = "no key or click was found that restarts it"
        elif isinstance(ending, str) and ending.startswith("after"):
            restart = ["wait 1", *restart]  # for the game's own end
        self._set(game_over=ending, restart=restart)

    def _ending(self) -> tuple[Any, str]:
        ends, recording = self.found.ends, self.found.recording
        if not ends:
            return f"after {_ENDLESS_SECONDS} seconds", "no game was seen to end"
        count, exits = f"{len(ends)} game{'s' * (len(ends) > 1)}", [e for e in ends if e.has_exited]
        if 2 * len(exits) > len(ends):
            return "exit", f"the program ended after {len(exits)} of {count}"
        is_continuous = median(end.share_in_motion for end in ends) > 0.8
        images = [len({frame.pixels for frame in end[1:]}) for end in recording.games("over")]
        is_animated = median(images or [0]) > 2
        if sign := endings.find_sign(recording, may_be_wordless=is_animated or not is_continuous):
            return sign.as_table(), f"a picture that showed at the end of {count}"
        if not is_continuous and (length := endings.fixed_length(ends)):
            return f"after {length:.0f} seconds", f"{count} took that long"
        if is_animated:
            longest = math.ceil(max(end.seconds for end in ends))
            return f"after {longest} seconds", "its end was not recognised: mark what shows then"
        seconds = math.ceil(1.5 * recording.longest_pause())
        still = "still" if seconds <= 1 else f"still {seconds} seconds"
        return still, f"the image stopped at the end of {count}"

    def write(self) -> None:
        """Write the recipe, with its picture of the game's end as a file beside it."""
        options, (recipe, picture, _) = self.options, files_of(self.path)
        table = self._complete(self.table)
        env = {"kind": "screen"} | {key: table[key] for key in _ORDER if table.get(key)}
        if self.written_folder:
            env["launch"] = {"command": env["launch"], "folder": self.written_folder}
        try:
            if options.sign and options.sign.picture:
                unpack(options.sign.picture).save(picture)
                env["game_over"] = table["game_over"] | {"picture": picture.name}
            else:
                picture.unlink(missing_ok=True)
            lines = "".join(f"{key} = {_inline(value)}\n" for key, value in env.items())
            rest = learning.settings(options, self.found.recording.size, self.count)
            recipe.write_text(f"[env]\n{lines}{rest}", encoding="utf-8")
        except OSError as error:
            raise InputError(f"{error.filename} cannot be written: {error.strerror}.") from error


def files_of(path: Path) -> Iterator[Path]:
    """Yield the recipe, its picture of the game's end, and the picture for the user."""
    yield path  # first, because a path such as "." has no name to derive the others from
    yield path.with_name(f"{path.stem}-game-over.png")
    yield path.with_name(f"{path.stem}-calibration.png")


def moves(answer: str) -> list[str]:
    """Split an answer into moves at its commas, except a comma between two numbers of a move."""
    answer = re.sub(r"((?:click|grid|to|by)\s+[-+]?\d+)\s*,", r"\1 ", answer)
    parts = [" ".join(part.strip("\"' ").split()) for part in answer.strip("[] ").split(",")]
    return [] if answer.strip().lower() == "none" else list(filter(None, parts))


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
