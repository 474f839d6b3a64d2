"""A game on the user's own desktop, in ways that every system has."""

import os
import sys
from itertools import islice

import pytest

from qtool_plugins.screen.moves import KEYS
from tests.helpers import python
from tests.screen.kit import (
    all_end,
    dodge,
    eventually,
    family,
    logged,
    named,
    needs_a_window_manager,
    opened,
    playing,
)

ON_THE_DESKTOP = {"visible": True, "window": "Dodge", "display_size": None}
if sys.platform == "linux":
    pytestmark = [needs_a_window_manager, pytest.mark.usefixtures("managed_desktop")]
elif not os.environ.get("QTOOL_TESTS_MAY_USE_THE_DESKTOP"):
    pytestmark = pytest.mark.skip("it presses real keys: set QTOOL_TESTS_MAY_USE_THE_DESKTOP=1")


def test_a_launched_game_is_captured_played_by_keys_and_ended(write_recipe):
    with opened(write_recipe(dodge("--lasts", "2", **ON_THE_DESKTOP))) as environment:
        environment.reset([0])
        choices, points = iter([1, 2, 2] + [0] * 10**4), 0
        for steps, row in playing(environment, lambda: next(choices)):
            points += steps.rewards[row]
            if steps.episode_over[row]:
                break
        assert named("dodge.py", started := named("python", family()))
    assert points == int(logged("over")[0].split()[1]) >= 20
    assert logged("down")[:4] == ["down return", "down left", "down right", "down right"]
    assert all_end(started)


def test_a_click_lands_on_its_place_in_the_window(write_recipe):
    recipe = dodge("--endless", actions=["nothing", "click 40 200"], **ON_THE_DESKTOP)
    with opened(write_recipe(recipe)) as environment:
        environment.reset([0])
        assert len(list(islice(playing(environment, lambda: 1), 3))) == 3
        assert set(eventually(lambda: logged("click"))) == {"click 1 40 200"}


SCAN_CODES = """
import queue, sys, time
from pynput import keyboard
from qtool_plugins.screen.controls import InputDevice
from qtool_plugins.screen.moves import read_press

heard, device = queue.Queue(), InputDevice(has_fail_safe=False)
def hear(message, key):
    heard.put(key.scanCode + 0xE000 * (key.flags & 1))
    listener.suppress_event()
with keyboard.Listener(win32_event_filter=hear) as listener:
    time.sleep(1)  # it reports that it is ready before it listens
    for key in sys.argv[1:]:
        device.press([read_press(key)], (0, 0, 1, 1), (0, 0, 1, 1))
        print(key, f"{heard.get(timeout=10):X}", f"{heard.get(timeout=10):X}")
"""


@pytest.mark.skipif(os.name != "nt", reason="DirectInput is Windows'")
def test_every_key_goes_down_and_up_with_its_scan_code():
    keys = sorted({*KEYS} - {"command", "option", "pause"})  # the last is a sequence of codes
    result = python("-c", SCAN_CODES, *keys)
    assert result.returncode == 0, result.stderr
    codes = {key: pair for key, *pair in map(str.split, result.stdout.splitlines())}
    assert list(codes) == keys
    assert all(down == up != "0" for down, up in codes.values())
    known = {"space": "39", "enter": "1C", "left": "E04B", "num4": "4B", "shiftright": "36"}
    assert {key: codes[key][0] for key in known} == known
