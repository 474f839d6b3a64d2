"""`qtool record` without a policy. The person is this process, which sends real X events."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from qtool_plugins.screen.desktop import focus_the_window
from qtool_plugins.screen.listening import Listener
from qtool_plugins.screen.moves import read_choices
from tests.datasets.kit import message, read
from tests.helpers import QUICK, sets
from tests.screen.kit import dodge, eventually, logged, needs_xvfb, send


@contextmanager
def recording(*words):
    command = [sys.executable, "-m", "qtool", "record", *map(str, words), "-o", "data"]
    with Path("said").open("w") as said, subprocess.Popen(command, stdout=said, stderr=said) as run:
        try:
            yield run
        finally:
            run.kill()


def has_said(text):
    return text in Path("said").read_text()


def test_the_action_is_the_one_that_fits_the_keys_best():
    names = ["nothing", "left", "right", "hold down", "shift+left", "click 10 10", "click 90 10"]
    listener = Listener([read_choices(names)])
    listener.region = 100, 100, 100, 50

    def after(*events):
        for event in events:
            listener.hear_a_key(event[1:], is_down=event[0] == "+")
        return names[listener.take((0, 0))[0]]

    assert [after("+left", "-left"), after(), after("+x")] == ["left", "nothing", "nothing"]
    assert [after("+right"), after("+right"), after("-right")] == ["right", "nothing", "nothing"]
    assert [after("+down"), after(), after("-down")] == ["hold down", "hold down", "nothing"]
    assert after("+left", "-left", "+right", "-right") == "right"
    assert [after("+shiftright"), after("+left", "-left")] == ["nothing", "shift+left"]
    for x, expected in ((170, "click 90 10"), (120, "click 10 10"), (201, "nothing")):
        for is_down in (True, False):
            listener.hear_a_click("left", x, 120, is_down)
        assert after() == expected


def test_each_dimension_of_an_action_is_heard_by_itself():
    moves = ["nothing", "hold a"], ["nothing", "click grid 2 1"], ["nothing", "move by 20 0"]
    listener = Listener(list(map(read_choices, moves)))
    listener.region = listener.grid_area = 0, 0, 100, 50
    assert listener.take((5, 5)) == [0, 0, 0]
    listener.hear_a_key("a", is_down=True)
    listener.hear_a_click("left", 60, 5, is_down=True)
    assert [listener.take((30, 5)), listener.take((33, 5))] == [[1, 2, 1], [1, 0, 0]]


@needs_xvfb
def test_a_desktop_game_is_recorded_only_while_it_has_the_focus(desktop, write_recipe):
    from Xlib import X

    actions = ["nothing", "left", "right", "hold down"]
    recipe = write_recipe(dodge("--lasts", "5", actions=actions, learning_reward={"end": -1}))
    terminal = desktop.screen().root.create_window(0, 0, 50, 50, 0, desktop.screen().root_depth)
    terminal.map()
    desktop.sync()
    with recording(recipe) as run:
        eventually(lambda: focus_the_window() and "down return" in logged("down"))
        time.sleep(0.5)
        for name in ("Left", "x"):
            send(desktop, name)  # down and up at once, between two frames
            time.sleep(0.2)
        send(desktop, "Right", up=False)
        time.sleep(1)  # long enough to repeat
        send(desktop, "Right", down=False)
        terminal.set_input_focus(X.RevertToParent, X.CurrentTime)
        for _ in range(3):
            send(desktop, "Left")
            time.sleep(0.15)
        focus_the_window()
        time.sleep(0.5)
        send(desktop, "Down", up=False)
        time.sleep(0.5)
        send(desktop, "Down", down=False)
        eventually(lambda: has_said("Episode 2"))
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
    before, after = read()
    assert [action for action in before.actions if action] == [1, 2]
    assert (set(after.actions), 3 < (after.actions == 3).sum() < 12) == ({0, 3}, True)
    assert (before.truncations[-1], after.terminations[-1]) == (True, True)
    assert after.infos["learning_reward"].tolist() == [0] * len(after) + [-1]
    assert after.infos["score"][-1] == int(logged("over")[0].split()[1])


@needs_xvfb
@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--keys", "a, s, d, w"], marks=pytest.mark.slow)]
)
def test_a_person_plays_in_the_environments_window(desktop, flags):
    lake = sets("env.id=FrozenLake-v1", "env.kwargs.is_slippery=false")
    keys = dict(zip("LDR", "asd" if flags else ("Left", "Down", "Right"), strict=True))
    with recording(QUICK, *lake, *flags) as run:
        eventually(lambda: has_said("Keys and actions") and focus_the_window())
        time.sleep(0.5)
        focus_the_window()
        for name in [*map(keys.get, "DDRRDR"), "x", keys["L"], "Escape"]:
            time.sleep(0.3)
            send(desktop, name)
        assert run.wait(30) == 0
    (only,) = read()
    assert (only.actions.tolist(), only.observations[-1]) == ([1, 1, 2, 2, 1, 2], 15)
    assert has_said("an unfinished episode of 1 step")


def test_without_a_display_a_person_cannot_play(cli, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    result = cli("record", QUICK, "-o", "data")
    assert (result.exit_code, "no display to play on" in message(result)) == (2, True)
