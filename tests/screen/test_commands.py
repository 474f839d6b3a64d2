"""`qtool screen`. Those that play do so in a process of their own, for PyAutoGUI's sake."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import python, rows
from tests.screen.kit import DODGE, dodge, logged, needs_a_browser, needs_xvfb, written

SHORT_GAMES = "--lasts", "1.25"  # long enough to show every digit


def screen(*words):
    return python("-m", "qtool", "screen", *words)


@needs_a_browser
def test_the_doctor_sends_a_key_round_a_private_display():
    result = screen("doctor")
    assert result.returncode == 0, result.stderr
    assert re.search(r"ok +key +from the press to the screen in \d+ ms", result.stdout)
    assert re.search(r"no +desktop +There is no display", result.stdout)


def test_the_doctor_says_what_is_missing(cli):
    result = cli("screen", "doctor", "--browser", "/no/chrome")
    assert result.exit_code == 2
    assert "There is no browser /no/chrome" in result.stdout


@needs_xvfb
def test_a_browser_that_does_not_start_is_quoted():
    Path("broken").write_text("#!/bin/sh\necho No usable sandbox >&2\n")
    Path("broken").chmod(0o755)
    assert "It said: No usable sandbox" in screen("doctor", "--browser", "./broken").stdout


@needs_xvfb
def test_recorded_frames_can_be_previewed_with_other_settings(cli, write_recipe):
    recipe = write_recipe(dodge(*SHORT_GAMES))
    assert screen("record", recipe, "--seconds", 3).returncode == 0
    frames = rows("frames/frames.csv")
    assert [row["file"] for row in frames] == sorted(p.name for p in Path("frames").glob("*.png"))
    scores = {f"over {row['score']}" for row in frames if row["game_over"] == "1"}
    assert logged("over")[0] in scores
    assert "never overwritten" in cli("screen", "record", recipe).stderr

    preview = ["screen", "preview", recipe, "--frames", "frames"]
    assert re.search(r"games ended +[1-9]", cli(*preview, "-o", "view.png").stdout)
    assert Image.open("view.png").width > 2 * 180
    blue = cli(*preview, "--set", "env.game_over.color=[0, 0, 255]")
    assert re.search(r"games ended +0", blue.stdout)


def name_the_digits(sheet):
    """As a person would, from the picture that calibration shows."""
    row = np.asarray(Image.open(sheet))[9:-8:3]
    is_glyph = (row[0] == (0xD0, 0x10, 0x6A)).sum(axis=1) < 3
    names = ""
    for left, right in np.flatnonzero(np.diff(is_glyph)).reshape(-1, 2):
        glyph = row[:, left + 4 : right - 3 : 3, 0].tobytes()
        for digit in "0123456789?":
            shown = np.asarray(written(digit).convert("L"))
            width = len(glyph) // len(shown)
            if digit == "?" or any(shown[:, x : x + width].tobytes() == glyph for x in range(9)):
                names += digit
                break
    return names


@needs_xvfb
def test_calibration_writes_the_recipe_of_the_tutorial():
    answers = {
        "region": [""],
        "actions": ["left, rihgt", "left, right"],
        "first game": ["enter"],
        "game is over": ["20 100 999 30", "1 1", "20 100 140 30"],
        "next game": ["enter"],
        "score's number": ["6 5 60 20"],
        "only to survive": [""],
    }
    launch = shlex.join([sys.executable, str(DODGE), *SHORT_GAMES])
    words = ["screen", "calibrate", "dodge.toml", "--launch", launch, "--seconds", "3"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    said = ""
    with subprocess.Popen([sys.executable, "-m", "qtool", *words], **pipes) as process:
        try:
            while character := process.stdout.read(1):
                said += character
                question = said.rpartition("\n")[2]
                if not re.match(r"(The|A place|Which|Play on|Is the).*: $", question) or (
                    question.count("(") > question.count(")")
                ):
                    continue
                if question.startswith("Which"):
                    answer = name_the_digits(re.findall(r"Open (.*)", said)[-1])
                else:
                    answer = next((answers[key] for key in answers if key in question), [""]).pop(0)
                print(answer, file=process.stdin, flush=True)
                said += f"{answer}\n"
        except BaseException:
            process.kill()
            raise
    assert process.returncode == 0, said
    assert "Did you mean `right`" in said
    assert "It must lie inside" in said
    assert "looked the same" in said

    page = (Path(__file__).parents[2] / "docs" / "screen.md").read_text("utf-8")
    shown = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    shown["env"]["launch"] = launch
    assert tomllib.loads(Path("dodge.toml").read_text("utf-8")) == shown

    preview = screen(
        "preview", "dodge.toml", "--seconds", 3, "--set", f"env.launch={launch} --log game.log"
    )
    final_scores = re.search(r"final scores +(.*)", preview.stdout)[1].split()
    assert final_scores[0] == logged("over")[0].split()[1]
