"""What calibration concludes from recordings whose truth is known."""

import random
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageDraw

import qtool
from qtool.recipe.reader import read_recipe
from qtool_plugins.screen.calibration.effects import Analysis, Controls
from qtool_plugins.screen.calibration.endings import PROMPT, End
from qtool_plugins.screen.calibration.exploring import USUAL_CONTROLS, Findings
from qtool_plugins.screen.calibration.following import find_the_player
from qtool_plugins.screen.calibration.learning import games_that_fit
from qtool_plugins.screen.calibration.proposal import Proposal
from qtool_plugins.screen.calibration.recording import Inputs, Recording
from qtool_plugins.screen.calibration.showing import Event, Shown, sort_out
from tests.screen.kit import written

GREEN = 0, 220, 0


class Rain:
    """Drops fall at random, and `steer` says where an input takes the green player."""

    def __init__(self, steer, seed):
        self.steer, self.random, self.x = steer, random.Random(seed), 60
        self.recording, self.drops = Recording(), []

    def step(self, names, *, is_tapped=False):
        rng, image = self.random, Image.new("RGB", (120, 90))
        self.drops = [(x, y + 9) for x, y in self.drops if y < 90] + [(rng.randrange(120), 0)]
        for x, y in self.drops:
            image.paste("orange", (x, y, x + 5, y + 5))
        image.paste(GREEN, (self.x - 4, 78, self.x + 4, 86))
        frame = self.recording.add(image, len(self.recording.frames) / 8, 1)
        place = rng.randrange(120), rng.randrange(90)
        frame.inputs = Inputs(names=names, is_tapped=is_tapped, place=place, is_aimed=False)
        self.x = min(max(self.steer(self.x, frame.inputs), 4), 116)

    def controls(self, rounds=16):
        for _ in range(280):
            self.step(tuple(name for name in USUAL_CONTROLS if self.random.random() < 0.15))
        analysis = Analysis(self.recording, USUAL_CONTROLS, are_shown=False)
        for key in analysis.likely_keys() * rounds:
            self.step((key,))
            self.step((key,), is_tapped=True)
            self.step(())
        return analysis.controls()


def by_keys(x, inputs, *, polls=False, left=("left",), right=("right",)):
    shift = any(key in inputs.names for key in right) - any(key in inputs.names for key in left)
    return x + 7 * shift * (not (polls and inputs.is_tapped))


@pytest.mark.parametrize(
    ("steer", "moves"),
    [
        (by_keys, ["left", "right"]),
        (lambda x, i: by_keys(x, i, polls=True), ["hold left", "hold right"]),
        (lambda x, i: by_keys(x, i, left=("left", "a"), right=("right", "d")), ["left", "right"]),
        (lambda x, i: by_keys(x, i, left="j", right="l"), ["j", "l"]),
        (lambda x, i: i.place[0] if {"point", "click"} & {*i.names} else x, ["move to grid 12 1"]),
        (lambda x, i: (x + (24 if "click" in i.names else -4)) % 112, ["click 60 45"]),
        (lambda x, i: x, []),
    ],
    ids=["events", "polling", "wasd too", "letters", "paddle", "any click", "none"],
)
def test_the_controls_are_found_among_what_moves_by_itself(steer, moves):
    found = Rain(steer, seed=1).controls()
    assert (found.keys + found.pointer, found.is_in_doubt) == (moves, False)


def test_a_key_is_held_in_doubt_until_taps_have_been_tried():
    assert Rain(by_keys, seed=1).controls(rounds=0).is_in_doubt


@pytest.mark.parametrize(
    ("found", "completed"),
    [
        (["left", "right"], ["left", "right", "up", "down"]),
        (["hold w", "hold s"], ["hold a", "hold d", "hold w", "hold s"]),
        (["left", "right", "space"], ["left", "right", "space"]),
        (["up"], ["up"]),
    ],
)
def test_directions_that_are_the_only_keys_are_completed(found, completed):
    (controls := Controls(keys=found)).add_the_other_directions()
    assert controls.keys == completed
    assert controls.unproven == [move.split()[-1] for move in completed if move not in found]


@pytest.mark.parametrize(
    ("cores", "gigabytes", "count"), [(0.3, 0.1, 6), (0.01, 1, 4), (0, 0, 12), (9, 1, 1)]
)
def test_parallel_games_take_half_of_the_machine(monkeypatch, cores, gigabytes, count):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8e9))
    assert games_that_fit(cores, gigabytes * 1e9) == count


def test_the_player_is_what_the_keys_move():
    (rain := Rain(by_keys, seed=2)).controls()
    assert find_the_player(rain.recording, ["left"]) == {"color": list(GREEN), "at": [60, 82]}
    assert find_the_player(rain.recording, ["z"]) is None


def test_a_persons_rare_keys_start_and_restart_the_game():
    names = "enter left right left space right left space space right r left right p esc"
    events = [Event(2 + second, name) for second, name in enumerate(names.split())]
    recording = Recording()
    for tick in range(17 * 8):
        recording.add(Image.new("RGB", (1, 1)), tick / 8, -1)
    shown = sort_out(recording, events, [0.5], uses_the_pointer=False)
    assert shown.controls == ["left", "right", "space"]
    assert (shown.start, shown.restart) == (["wait 1.5", "enter"], ["r"])
    assert shown.left_out == ["p", "esc"]
    assert [frame.seconds for frame in recording.of("over")] == [11.75, 11.875, 12]


@pytest.mark.parametrize(
    ("words", "waits"),
    [
        *[("Press space to run", True), ("Hit R", True), ("Play", True), ("TIME'S UP", True)],
        *[("Press space to jump", False), ("Player 1", False), ("Hits: 3", False)],
    ],
)
def test_the_words_of_a_screen_that_waits(words, waits):
    assert bool(PROMPT.search(words)) == waits


def findings(points=lambda game, tick: tick // 7, lengths=(30, 44)):
    """Games with a score at the top left, a clock at the top right and a banner at their ends."""
    recording, ends = Recording(), []
    for game, length in enumerate(lengths, 1):
        for tick in range(length + 4):
            image, shown = Image.new("RGB", (320, 200), "#101828"), min(tick, length - 1)
            image.paste(written(str(points(game, shown))), (4, 4))
            image.paste(written(f"Time {9 - shown // 8}", width=90), (220, 4))
            ImageDraw.Draw(image).circle((10 + 4 * shown, 170), 8, GREEN)
            if tick >= length:
                image.paste(written("GAME OVER", paper="#a01030", width=120), (100, 80))
            frame = recording.add(image, 100 * game + tick / 8, game)
            frame.phase = "play" if tick < length else "over"
        ends.append(End(game, has_exited=False, seconds=length / 8, share_in_motion=1))
    found = Findings(recording, ends=ends, restart=["enter"])
    found.controls.keys = ["left", "right"]
    return found


def proposed(found, *, can_read=False):
    table = {"launch": "python game.py", "actions": ["nothing", "nothing"], "game_over": "still"}
    proposal = Proposal(table, found, Path("game.toml"))
    proposal.propose(Shown(), can_read=can_read)
    proposal.write()
    return proposal


def env():
    read_recipe("game.toml")
    return tomllib.loads(Path("game.toml").read_text("utf-8"))["env"]


@pytest.mark.parametrize(
    ("points", "lengths", "aim"),
    [
        (lambda game, tick: int(tick > 20 and game == 2), (44, 44), "score"),
        pytest.param(lambda game, tick: 3 * tick, (30, 44), "survive", marks=pytest.mark.slow),
        pytest.param(lambda game, tick: 10 * (tick > 9), (30, 44), "both", marks=pytest.mark.slow),
    ],
)
def test_the_score_is_found_and_the_aim_suits_it(points, lengths, aim):
    found = findings(points, lengths)
    found.recording.frames[-1].read_the_text()
    proposal = proposed(found, can_read=True)
    x, y, width, height = env()["score"]["region"]
    assert (x <= 6, x + width > 45, y < 8, y + height > 19) == (True,) * 4
    assert (proposal.aim, env()["score"]["start"]) == (aim, 0)
    assert env()["game_over"]["picture"] == "game-game-over.png"
    assert "Passed over: Time" in proposal.notes["score"]


def test_without_ocr_the_proposal_says_so():
    assert "not installed" in proposed(findings()).notes["score"]
    assert (env()["game_over"], env()["restart"]) == ("still", ["enter"])


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("actions", "left, rihgt", "Did you mean `right`"),
        ("actions", "none", "at least one"),
        ("start", "click 320 5", "A click reaches"),
        ("game over", "200 0 100 30", "also shows in"),
        ("game over", "0 100 20 20", "one shade"),
        ("game over", "100 80 999 20", "320 by 200"),
        ("game over", "frozen", '"exit", "still"'),
        ("score", "0 60 60 20", "only 0%"),
        ("score", "4 4 60", "four whole numbers"),
        ("player", "100 120 20 20", "cannot be followed"),
        ("aim", "score", "needs a score"),
    ],
)
def test_a_wrong_answer_is_refused_and_changes_nothing(name, answer, message):
    proposal = proposed(findings())
    before = env()
    with pytest.raises(qtool.InputError, match=message):
        proposal.answer(name, answer)
    proposal.write()
    assert env() == before


def test_each_answer_is_written_at_once_and_reads_back():
    proposal = proposed(findings())
    answers = {
        "actions": "hold left, hold right; click grid 4 3; always space",
        "start": "wait 1, click 40 12",
        "game over": "100 80 120 20",
        "restart": "launch",
        "view": "0 30 320 170",
    }
    for name, answer in answers.items():
        before = env()
        proposal.answer(name, answer.replace("40 12", "40, 12"))
        assert (proposal.answer_to(name), env() != before) == (answer, True)
    assert env()["actions"][1:] == [["nothing", "click grid 4 3"], ["space"]]
    proposal.answer("game over", "10")
    assert (env()["game_over"], Path("game-game-over.png").exists()) == ("after 10", False)
