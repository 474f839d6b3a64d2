"""Real displays and games, and what the tests know of Dodge."""

import shutil
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from qtool.acting.environments import make_environment
from qtool.plugin import InputError
from qtool.recipe.reader import read_recipe
from qtool_plugins.screen.browser import find_browser
from qtool_plugins.screen.windows import GameWindow

DODGE = Path(__file__).with_name("dodge.py")
LOG = Path("game.log")


def has_a_browser():
    with suppress(InputError):
        return bool(find_browser(None))
    return False


needs_xvfb = pytest.mark.skipif(
    not shutil.which("Xvfb"), reason="needs a private display: sudo apt install xvfb"
)
needs_a_window_manager = pytest.mark.skipif(
    not (shutil.which("Xvfb") and shutil.which("openbox")),
    reason="needs a window manager on a private display: sudo apt install xvfb openbox",
)
needs_a_browser = pytest.mark.skipif(
    not (shutil.which("Xvfb") and has_a_browser()),
    reason="needs a browser on a private display: sudo apt install xvfb chromium",
)


def written(text, ink="white", paper="#101828", width=60):
    """As Dodge writes its score."""
    import pygame

    pygame.font.init()
    surface = pygame.Surface((width, 20))
    surface.fill(paper)
    surface.blit(pygame.font.Font(size=26).render(text, True, ink), (2, 1))
    return Image.frombytes("RGB", (width, 20), pygame.image.tobytes(surface, "RGB"))


def digit_strip():
    return Image.fromarray(np.hstack([written(str(digit), width=16) for digit in range(10)]))


def dodge(*flags, **changes):
    """A recipe's tables, for the current folder."""
    digit_strip().save("digits.png")
    env = {
        "kind": "screen",
        "launch": [sys.executable, str(DODGE), "--log", str(LOG), *flags],
        "display_size": [180, 240],
        "size": [6, 8],
        "actions": ["nothing", "left", "right"],
        "restart": ["enter"],
        "game_over": {"at": [22, 102], "color": [160, 16, 48]},
        "score": {"region": [6, 5, 60, 20], "digits": "digits.png", "start": 0},
        "reward": {"score": 1},
        "countdown_seconds": 0,
    }
    return {
        "env": {key: value for key, value in (env | changes).items() if value is not None},
        "network": {"hidden": [8], "convolve": False},
        "train": {"warmup_steps": 10, "every_steps": 4, "updates": 1, "batch_size": 8},
        "eval": {"episodes": 1},
    }


def opened(recipe):
    return closing(make_environment(read_recipe(recipe).env))


def playing(environment, choose=lambda: 0, seconds=90):
    """Each finished step, as (Steps, row)."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        view = environment.observe(np.arange(environment.setup.count))
        steps = environment.step(np.array([choose() for _ in view.copies], int))
        yield from ((steps, row) for row in range(len(steps.copies)))
    raise AssertionError("it took too long")


def send(display, name, *, down=True, up=True):
    from Xlib import XK, X
    from Xlib.ext.xtest import fake_input

    for kind in [X.KeyPress] * down + [X.KeyRelease] * up:
        fake_input(display, kind, display.keysym_to_keycode(XK.string_to_keysym(name)))
    display.sync()


def point(display, x, y, *, down=False, up=False):
    from Xlib import X
    from Xlib.ext.xtest import fake_input

    fake_input(display, X.MotionNotify, x=round(x), y=round(y))
    for kind in [X.ButtonPress] * down + [X.ButtonRelease] * up:
        fake_input(display, kind, 1)
    display.sync()
    time.sleep(0.05)


def window_called(pattern):
    return eventually(lambda: [w for w in GameWindow().candidates() if w.has_title(pattern)])[0]


def logged(*kinds):
    lines = LOG.read_text().splitlines() if LOG.exists() else []
    return [line for line in lines if line.split()[0] in kinds]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def family(pid=None):
    return psutil.Process(pid).children(recursive=True)


def named(word, processes):
    """Those whose command has the word."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


def all_end(processes):
    def runs(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return eventually(lambda: not any(map(runs, processes)), 20)
