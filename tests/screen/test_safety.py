"""However a run ends, no key stays down and no process is left."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import keras
import psutil
import pytest

import qtool
from qtool_plugins.screen.desktop import end_process, start_process
from tests.screen.kit import (
    all_end,
    dodge,
    eventually,
    family,
    logged,
    named,
    needs_a_browser,
    needs_xvfb,
    opened,
    playing,
)

pytestmark = needs_xvfb
HOLDING = ["hold a", "hold a+b"]


def is_a_key_down(desktop):
    return any(desktop.query_keymap())


@contextmanager
def training(*arguments):
    words = [sys.executable, "-m", "qtool", "train", *arguments]
    words += ["--backend", keras.backend.backend()]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "status"),
    [
        ("SIGINT", 130),
        pytest.param("SIGTERM", 143, marks=pytest.mark.slow),
        ("SIGKILL", -9),
    ],
)
def test_a_signal(write_recipe, desktop, game_on_the_desktop, number, status):
    with training(write_recipe(dodge(actions=HOLDING, **game_on_the_desktop))) as process:
        eventually(
            lambda: logged("up") and "down a" in logged("down") and is_a_key_down(desktop), 200
        )
        children = family(process.pid)
        process.send_signal(getattr(signal, number))
        assert b"Traceback" not in process.communicate(timeout=100)[1]
    assert process.returncode == status
    all_end(children)
    assert not is_a_key_down(desktop)


def test_a_stalled_run_and_the_fail_safe_release_keys(write_recipe, desktop, game_on_the_desktop):
    with opened(write_recipe(dodge(actions=HOLDING, **game_on_the_desktop))) as environment:
        next(play := playing(environment))
        assert is_a_key_down(desktop)
        eventually(lambda: not is_a_key_down(desktop), 10)  # no action comes meanwhile
        next(play)
        assert is_a_key_down(desktop)
        desktop.screen().root.warp_pointer(0, 0)
        desktop.sync()
        with pytest.raises(qtool.RunError, match="fail-safe"):
            list(play)
        assert not is_a_key_down(desktop)


def test_what_a_launcher_leaves_behind_is_ended():
    launcher = start_process(["sh", "-c", "sleep 60 & echo $!"], stdout=subprocess.PIPE)
    with launcher:
        game = psutil.Process(int(launcher.stdout.readline()))
    end_process(launcher)
    all_end([game])


def test_an_error_in_the_run_and_a_single_copy(write_recipe, desktop, game_on_the_desktop):
    tables = dodge(actions=HOLDING, count=3, **game_on_the_desktop)
    tables["optimizer"] = {"kind": "sgd", "learning_rate": 1e30, "clip_norm": False}
    tables["agent"] = {"loss": "mse"}
    before = family()
    with (
        pytest.warns(qtool.QtoolWarning, match="env.count is lowered to 1"),
        pytest.raises(qtool.RunError, match="diverged"),
    ):
        qtool.train(write_recipe(tables), quiet=True)
    assert "down a" in logged("down")
    assert not is_a_key_down(desktop)
    assert family() == before


def test_a_player_that_is_killed_takes_its_display_and_game_with_it(write_recipe):
    with opened(write_recipe(dodge("--endless"))) as environment:
        next(playing(environment))
        (player,) = named("screen.player", family())
        children = family(player.pid)
        assert len(children) == 2
        player.kill()
        all_end(children)


@needs_a_browser
def test_a_killed_run_leaves_no_browser():
    with training("dino", "--set", "env.count=2") as process:
        eventually(lambda: len(named("--type=renderer", family(process.pid))) >= 2, 200)
        children = family(process.pid)
    all_end(children)
