"""Each is refused before a game is started or a key is pressed."""

import os
from pathlib import Path

import pytest
from PIL import Image

from tests.screen.kit import LOG, dodge, needs_xvfb

OVER = {"at": [0, 0], "picture": "over.png"}


def refusal(cli, *words):
    result = cli(*words)
    assert result.exit_code == 2, result.output
    assert not LOG.exists()
    assert not Path("runs").exists()
    return " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": ["nothing", "hold rihgt"]}, "Did you mean `right`"),
        ({"actions": ["nothing", "click 40"]}, '"click 40 12"'),
        ({"actions": ["nothing", "move 5 5"]}, '"move by -20 0"'),
        ({"actions": ["nothing", "click grid 99 99"]}, "1 to 1,024 cells"),
        ({"actions": ["nothing", "click grid 30 30+move to grid 30 30"]}, "coarser grid"),
        ({"actions": ["nothing", ["up", "down"]]}, "either moves, or"),
        ({"actions": [["up"], ["down"]]}, "no choice"),
        ({"actions": [["up", 3], []]}, "a move in quotes"),
        ({"restart": "click grid 2 2"}, "only env.actions"),
        ({"start": "launch"}, "follows every launch"),
        ({"game_over": "frozen"}, '"exit", "still"'),
        ({"game_over": -3}, '"after 30 seconds"'),
        ({"game_over": {"at": [0, 0], "colour": [0, 0, 0]}}, "Did you mean `color`"),
        ({"game_over": "still", "start": "wait game_over"}, "needs a `picture`"),
        ({"game_over": "exit", "launch": None}, "needs env.launch"),
        ({"window": True, "launch": None}, "needs env.launch"),
        ({"window": "* *", "launch": None}, "needs env.launch"),
        (
            {"actions": ["click grid 2 2"], "follow": {"color": [0] * 3, "at": [0, 0]}},
            "would shift",
        ),
        ({"window": 3}, "title in quotes"),
        ({"restart": ["wait soon"]}, '"wait 0.5"'),
        ({"game_over": OVER | {"picture": "none.png"}}, "there is no file"),
        ({"game_over": OVER | {"picture": "recipe.toml"}}, "cannot be read as an image"),
        ({"game_over": OVER | {"picture": "data:image/png;base64,AAAA"}}, "cannot be read"),
        ({"game_over": OVER}, "all of one shade"),
        ({"game_over": {"at": [0, 0]}}, "either a `picture` or"),
        ({"game_over": None, "reward": {"end": -1}}, "needs env.game_over"),
        ({"score": None}, "needs env.score"),
        ({"score": {"region": [0, 0, 9, 9], "digits": "digits.png"}}, "20 pixels high"),
        ({"launch": "python 'game.py"}, "never closed"),
        ({"launch": "no-such-game"}, "no program `no-such-game`"),
        ({"launch": "~no-such-user/game"}, "no program `~no-such-user/game`"),
        ({"game_over": OVER | {"picture": "~no-such-user.png"}}, "there is no file"),
        ({"launch": None, "visible": False}, "env.launch"),
        ({"workers": 2}, "env.workers = 0"),
        *(
            pytest.param(*case, marks=needs_xvfb)
            for case in [
                ({"launch": None}, "DISPLAY is not set"),
                ({"region": [1, 0, 180, 240]}, "outside env.display_size"),
                ({"crop": [0, 200, 10, 41]}, "env.crop reaches"),
                ({"restart": "click 180 5"}, "A click reaches"),
                ({"action_cost": [0, 1]}, "there are 3 actions"),
            ]
        ),
    ],
)
def test_a_wrong_recipe(cli, write_recipe, changes, message):
    Image.new("L", (5, 5)).save("over.png")
    assert message in refusal(cli, "train", write_recipe(dodge(**changes)))


@needs_xvfb
def test_wayland(cli, write_recipe):
    os.environ["WAYLAND_DISPLAY"] = "wayland-0"
    assert "X11 session" in refusal(cli, "train", write_recipe(dodge(visible=True)))


@needs_xvfb
@pytest.mark.parametrize(
    ("changes", "message"),
    [({"region": [800, 0, 180, 240]}, "which is 900 by 600"), ({"monitor": 2}, "last monitor")],
)
def test_a_place_that_the_desktop_lacks(cli, write_recipe, desktop, changes, message):
    assert message in refusal(cli, "train", write_recipe(dodge(visible=True, **changes)))


@needs_xvfb
def test_a_score_without_digits_needs_ocr(cli, write_recipe, monkeypatch):
    monkeypatch.setattr("qtool.extras.find_spec", lambda name: name != "rapidocr")
    recipe = write_recipe(dodge(score={"region": [6, 5, 60, 20]}))
    assert "install rapidocr" in refusal(cli, "train", recipe)


def test_a_missing_browser(cli):
    assert "env.browser" in refusal(cli, "train", "dino", "--set", "env.browser=/no/chrome")


def test_only_a_screen_game_can_be_previewed(cli):
    assert "no game on the screen" in refusal(cli, "screen", "preview", "cartpole")
