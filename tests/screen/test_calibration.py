"""`qtool screen calibrate`, on real games. A person's keys and pointer are real X events."""

import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from qtool_plugins.screen.calibration import dialogs
from tests.helpers import REPOSITORY
from tests.screen.kit import (
    DODGE,
    eventually,
    needs_a_window_manager,
    needs_xvfb,
    point,
    send,
    window_called,
)
from tests.screen.test_proposals import env, findings, proposed

pytestmark = needs_xvfb


@contextmanager
def calibrating(*flags, typed=""):
    words = [sys.executable, "-m", "qtool", "screen", "calibrate", *map(str, flags)]
    with Path("said").open("w") as log:
        how = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True}
        with subprocess.Popen(words, **how) as process:
            try:
                process.stdin.write(typed)
                process.stdin.flush()
                yield process
            finally:
                process.kill()


def said():
    return " ".join(Path("said").read_text("utf-8").split())


def launch(*words):
    return "--launch", shlex.join([sys.executable, *map(str, words)])


def calibrated(*flags, typed=""):
    with calibrating(*flags, typed=typed) as process:
        process.stdin.close()
        assert process.wait(280) == 0, said()
    return env()


def test_typed_answers_survive_an_interruption():
    game = launch(DODGE, "--lasts", "2", "--then", "exit")
    typed = "9\n1\nleft, rihgt\nleft, right\n"
    with calibrating(*game, "--seconds", 1, typed=typed) as process:
        eventually(lambda: said().count("Press Enter to try") == 3 or process.poll(), 200)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130, said()
    assert (env()["actions"], env()["game_over"]) == (["nothing", "left", "right"], "exit")
    assert "region" not in env()
    for words in ("Type a number from 1", "Did you mean `right`", "has your answers so far"):
        assert words in said()
    assert Path("game-calibration.png").exists()


@pytest.mark.slow
def test_a_recipe_that_fails_its_trial_is_kept_and_reported():
    with calibrating(*launch(DODGE), "--seconds", 2, typed="restart\nspace\n") as process:
        process.stdin.close()
        assert process.wait(280) == 1
    assert "is written, but does not work yet. The game does not restart" in said()
    assert env()["restart"] == ["space"]


@pytest.mark.slow
def test_a_timed_mouse_game_with_a_play_button():
    found = calibrated(*launch(DODGE.with_name("targets.py"), 6), "--yes")
    assert re.fullmatch(r"click grid \d+ \d+", found["actions"][1])
    for move in (*found["start"], *found["restart"]):
        assert re.fullmatch(r"click (19|20)\d (19|20)\d", move)
    assert (found["learning_reward"], "picture" in found["game_over"]) == ({"score": 1}, True)
    assert found["score"]["region"][0] < 10
    assert re.search(r"Game 3 ended after \d+ steps, with a score of \d", said())
    assert f"training plays {found['count']} at a time" in said()


@pytest.mark.slow
def test_aliens():
    found = calibrated(*launch("-m", "pygame.examples.aliens"))
    assert {"hold left", "hold right"} <= set(found["actions"][0])
    assert (found["game_over"], "hold space" in found["actions"][1]) == ("exit", True)
    assert ("follow" in found, found["score"]["region"][1] > 440) == (True, True)


@pytest.mark.slow
def test_flappy_gives_the_recipe_of_the_tutorial():
    found = calibrated(*launch("-m", "freegames.flappy"))
    page = (REPOSITORY / "docs" / "screen.md").read_text("utf-8")
    shown = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])["env"]
    for key in set(shown) - {"launch", "follow", "crop", "size"}:
        assert found[key] == shown[key]
    assert found["follow"]["color"] == shown["follow"]["color"]


def middle_of(widget, x=0.5, y=0.5):
    return (
        widget.winfo_rootx() + x * widget.winfo_width(),
        widget.winfo_rooty() + y * widget.winfo_height(),
    )


@needs_a_window_manager
def test_boxes_are_dragged_in_the_window(managed_desktop):
    proposal = proposed(findings())
    root = dialogs.ReviewWindow(proposal).root

    def settle():
        for _ in range(5):
            root.update()
            time.sleep(0.02)

    def click(name, x=0.5):
        point(managed_desktop, *middle_of(root.nametowidget(name), x), down=True, up=True)
        settle()

    def drag(name, left, top, right, bottom):
        click(f".page.left.marks.{name}")
        picture = root.nametowidget(".page.left.picture")
        point(managed_desktop, *middle_of(picture, right / 320, bottom / 200), down=True)
        point(managed_desktop, *middle_of(picture, left / 320, top / 200), up=True)
        settle()
        return root.nametowidget(f".page.right.note on {name}")["text"]

    try:
        root.wait_visibility()
        settle()
        assert "also shows in" in drag("game over", 200, 0, 310, 30)
        assert env()["game_over"] == "still"
        drag("game over", 100, 80, 220, 100)
        assert env()["game_over"]["at"] == [100, 80]
        assert "0 to 6, 0 to 4" in drag("score", -9, 2, 80, 26)
        assert env()["score"]["region"] == [0, 2, 80, 24]
        drag("player", 120, 150, 170, 190)
        assert env()["follow"] == {"color": [0, 220, 0], "at": [160, 170]}
        click(".page.right.actions", x=0.99)
        for key in ("comma", "u", "p"):
            send(managed_desktop, key)
        settle()
        click(".page.right.confirm")
        assert env()["actions"] == ["nothing", "left", "right", "up"]
    finally:
        for pending in root.tk.call("after", "info"):
            root.after_cancel(pending)
        root.destroy()


@needs_a_window_manager
@pytest.mark.slow
def test_a_person_picks_the_window_plays_and_confirms(managed_desktop):
    def click_in(title, x, y):
        left, top, width, height = window_called(title).box
        time.sleep(0.5)
        point(managed_desktop, left + x % width, top + y % height, down=True, up=True)

    def hold(key):
        send(managed_desktop, key, up=False)
        time.sleep(0.09)
        send(managed_desktop, key, down=False)
        time.sleep(0.15)

    words = [sys.executable, DODGE, "--lasts", "3", "--title", "My game"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as game:
        stop = threading.Timer(290, game.kill)
        stop.start()
        try:
            window_called("My game")
            with calibrating("--seconds", 6) as process:
                click_in(dialogs.TITLE, 100, 55)
                eventually(lambda: "Play a round or two" in said())
                time.sleep(3)
                for _ in range(2):
                    hold("Return")
                    for key in ("Left", "Right") * 5:
                        hold(key)
                    time.sleep(1.5)
                eventually(lambda: "window that has opened" in said() or process.poll(), 200)
                click_in(dialogs.TITLE, -50, -25)
                assert process.wait(90) == 0, said()
        finally:
            stop.cancel()
            game.kill()
    assert "You played with: left, right." in said()
    assert (env()["window"], env()["restart"], env()["count"]) == ("My game", ["enter"], 1)
    assert re.search(r"Game 3 ended after \d+ steps, with a score of 3\d", said())
