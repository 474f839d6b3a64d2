"""`qtool screen`. Those that play do so in a process of their own, for PyAutoGUI's sake."""

import re
from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import python, rows
from tests.screen.kit import dodge, logged, needs_a_browser, needs_xvfb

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


@needs_xvfb
@pytest.mark.parametrize("then", ["exit", pytest.param("freeze", marks=pytest.mark.slow)])
def test_a_preview_counts_an_end_that_no_picture_shows(write_recipe, then):
    ending = {"game_over": "exit" if then == "exit" else "still", "restart": None}
    recipe = write_recipe(dodge("--lasts", "0.6", "--then", then, **ending))
    final_scores = re.search(
        r"final scores +(.*)", screen("preview", recipe, "--seconds", 3).stdout
    )
    assert final_scores[1].split()[0] == logged("over")[0].split()[1]
