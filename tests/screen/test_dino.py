"""The real chrome://dino."""

import json
import time

import numpy as np
import pytest

import qtool
from qtool_plugins.screen.desktop import focus_the_window
from tests.helpers import REPOSITORY, python
from tests.screen.kit import eventually, family, named, needs_a_browser, opened, playing

pytestmark = needs_a_browser


@pytest.mark.timeout(2100)
@pytest.mark.parametrize(
    ("games", "misses"), [(2, 0), pytest.param(100, 1, marks=pytest.mark.slow)]
)
def test_the_end_and_the_score_agree_with_the_page(games, misses, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    result = python("-m", "tests.screen.page_state", games, timeout=60 + 20 * games)
    assert result.returncode == 0, result.stderr
    played = list(map(json.loads, result.stdout.splitlines()))
    assert {game["night"] for game in played} == {True, False}
    assert sum(game["seen"] == game["page"] for game in played) >= games - misses, played


def test_doing_nothing_ends_at_the_first_cactus_and_a_crashed_page_comes_back(write_recipe):
    with opened(write_recipe({"env": {"kind": "dino"}})) as environment:
        play = playing(environment, seconds=200)
        next(play)
        for renderer in named("--type=renderer", family()):
            renderer.kill()
        with pytest.warns(qtool.QtoolWarning, match="launched again"):
            steps, row = next((steps, row) for steps, row in play if steps.first[row])
        total = steps.rewards[row]
        while not steps.terminal[row]:
            steps, row = next(play)
            total += steps.rewards[row]
    assert 38 <= total == steps.infos[row]["score"] <= 46


def test_on_the_desktop_it_lets_go_and_pauses_without_the_focus(write_recipe, desktop):
    from Xlib import X

    def steps_in(seconds):
        deadline, count = time.monotonic() + seconds, 0
        while time.monotonic() < deadline:
            view = environment.observe(np.arange(1))
            count += len(environment.step(np.full(len(view.copies), 2)).copies)
        return count

    def is_started():
        focus_the_window()  # as a window manager would
        return steps_in(0.01)

    other = desktop.screen().root.create_window(800, 500, 20, 20, 0, X.CopyFromParent)
    with opened(write_recipe({"env": {"kind": "dino", "visible": True}})) as environment:
        eventually(is_started, 200)
        assert any(desktop.query_keymap())
        other.map()
        other.set_input_focus(X.RevertToParent, X.CurrentTime)
        desktop.sync()
        eventually(lambda: steps_in(1) == 0 and not any(desktop.query_keymap()))
        assert steps_in(4) == 0
        other.destroy()
        desktop.sync()
        eventually(is_started)
