"""`env.window`, on a real X server with a window manager."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool_plugins.screen.windows import Window
from tests.screen.kit import (
    DODGE,
    LOG,
    dodge,
    eventually,
    logged,
    needs_a_window_manager,
    opened,
    playing,
    point,
    window_called,
)


@pytest.mark.parametrize(
    ("pattern", "fits"),
    [
        ("snake: 12 [x]", True),
        ("Snake*", True),
        ("*:*[x]", True),
        ("Snake", False),
        ("*1*1*", False),
    ],
)
def test_a_title_is_matched_whole(pattern, fits):
    assert Window(1, "Snake: 12 [x]", (0, 0, 1, 1)).has_title(pattern) == fits


@contextmanager
def window_of(title, *flags):
    words = [sys.executable, DODGE, "--endless", "--title", title, *flags]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as game:
        try:
            yield window_called(title)
        finally:
            game.kill()


def drag_the_title_bar(desktop, title, x, y):
    left, top, width, _ = window_called(title).box
    point(desktop, left + width / 2, top - 10, down=True)
    for share in (0.2, 1):
        point(desktop, left + width / 2 + share * x, top - 10 + share * y)
    point(desktop, left + width / 2 + x, top - 10 + y, up=True)
    eventually(lambda: window_called(title).box[:2] == (left + x, top + y))


def steps_in(environment, seconds, action=0):
    deadline, taken = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        view = environment.observe(np.arange(1))
        taken += environment.step(np.full(len(view.copies), action)).infos
    return taken


@needs_a_window_manager
def test_a_window_is_followed_and_play_pauses_without_its_focus(managed_desktop, write_recipe):
    changes = {"launch": None, "actions": ["hold a", "click 40 12"], "start": "enter"}
    with (
        window_of("Död ge 7", "--log", LOG),
        opened(write_recipe(dodge(window="DÖD GE *", **changes))) as game,
    ):
        next(playing(game))
        drag_the_title_bar(managed_desktop, "Död*", -300, 90)
        earlier = steps_in(game, 0.5, action=1)[-1]["score"]
        assert steps_in(game, 0.5)[-1]["score"] > earlier > 0
        assert set(logged("click")) == {"click 1 40 12"}
        with window_of("vim Död ge 7.py"):
            eventually(lambda: not (steps_in(game, 0.5) or any(managed_desktop.query_keymap())))
        eventually(lambda: steps_in(game, 0.2))
        with opened(write_recipe(dodge(window="Dod ge 7", **changes))) as other:  # noqa: SIM117
            with pytest.raises(qtool.InputError, match=r"No open window.*Did you mean `Död ge 7`"):
                next(playing(other))


@needs_a_window_manager
@pytest.mark.slow
def test_a_game_on_the_desktop_is_launched_again_at_each_exit(managed_desktop, write_recipe):
    changes = {"visible": True, "game_over": "exit", "restart": None}
    with opened(write_recipe(dodge("--lasts", "1", "--then", "exit", **changes))) as game:
        ends = (steps.infos[row]["score"] for steps, row in playing(game) if steps.terminal[row])
        assert [f"over {next(ends)}" for _ in range(3)] == logged("over")


@needs_a_window_manager
def test_a_window_that_opens_while_the_game_loads_is_not_played(managed_desktop, write_recipe):
    slowly = ["sh", "-c", f"touch loading; sleep 2; {sys.executable} {DODGE} --endless --log {LOG}"]
    changes = {"launch": slowly, "window": True, "visible": True, "start": "enter"}
    with opened(write_recipe(dodge(actions=["a", "click 9 9"], **changes))) as game:
        eventually(lambda: steps_in(game, 0.05) or Path("loading").exists())
        with window_of("Editor", "--log", "editor.log"):
            next(playing(game))
            cover = managed_desktop.screen().root.create_window(
                *window_called("Dodge").box[:2], 20, 20, 0, 0, override_redirect=True
            )
            cover.map()
            managed_desktop.sync()
            assert steps_in(game, 0.4, action=1)
            cover.destroy()
            managed_desktop.sync()
            assert not logged("click")
            eventually(lambda: steps_in(game, 0.1, action=1) and logged("click"))
    assert ("down a" in logged("down"), Path("editor.log").read_text()) == (True, "")
