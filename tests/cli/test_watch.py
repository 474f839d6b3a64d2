"""`eval`'s interval, window and video."""

import json
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence
from scipy import stats

import qtool
from tests.helpers import QUICK, env

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")  # imageio reads a video that way


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out, overrides = tmp_path_factory.mktemp("run"), {"env.id": env("Painted"), "env.count": 4}
    return qtool.train(QUICK, out=out, overrides=overrides, quiet=True).run_dir


def mp4_frames(path):
    about, *frames = imageio_ffmpeg.read_frames(str(path))
    return [np.frombuffer(frame, np.uint8).reshape(*about["size"][::-1], 3) for frame in frames]


def gif_frames(path):
    with Image.open(path) as image:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]


@pytest.mark.parametrize(("name", "read"), [("a: é.mp4", mp4_frames), ("-a.GIF", gif_frames)])
def test_a_video_has_every_frame_of_every_episode(cli, run, name, read):
    assert cli("eval", run, "--trust", "--episodes", 2, f"--video={name}").exit_code == 0
    greys = [int(frame[5, 5, 0]) for frame in read(Path(name).resolve())]
    assert greys == pytest.approx([0, 40, 80, 120, 160, 200] * 2, abs=4)
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.slow
def test_filming_a_gymnasium_environment_changes_no_score(cli):
    cli("train", QUICK, "--out", "run", "--set", "env.count=2")
    plain = cli("eval", "run", "--episodes", 3, "--json")
    filmed = cli("eval", "run", "--video", "pole.mp4", "--json")
    assert filmed.stdout == plain.stdout
    assert len(mp4_frames("pole.mp4")) == sum(json.loads(plain.stdout)["lengths"]) + 3


def test_render_shows_one_copy(cli, run):
    result = cli("eval", run, "--trust", "--render", "--episodes", 2)
    shown = [line for line in result.stdout.splitlines() if line.startswith("showing")]
    assert shown == [f"showing {t}" for t in range(6)] * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--render", "--set", f"env.id={env('Truncated')}"], "no `render` method"),
        (["--video", "a.avi"], ".mp4 or .gif"),
        (["--video", "nowhere/a.mp4"], "a folder that exists"),
        (["--video", "a.mp4", "--render"], "Pick one"),
        (["--video", "a.mp4", "--set", f"env.id={env('Truncated')}"], "`render` gave nothing"),
    ],
)
def test_what_cannot_be_shown_gets_one_message_and_no_file(cli, run, monkeypatch, flags, words):
    monkeypatch.setenv("DISPLAY", "")
    result = cli("eval", run, "--trust", *flags)
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert words in result.stderr
    assert not list(Path().iterdir())


def test_an_environment_that_draws_only_when_asked_is_asked_and_its_failure_is_its_own(cli, run):
    flags = ["--set", f"env.id={env('DrawsWhenAsked')}", "--episodes", 1]
    assert cli("eval", run, "--render", *flags).stdout.count("showing") == 5
    assert "sprite.png" in cli("eval", run, "--video", "a.gif", *flags).stderr


def test_the_interval_is_students(cli, run):
    def score(episodes):
        flags = ["--set", f"env.id={env('ShortOrLong')}", "--episodes", episodes, "--json"]
        return json.loads(cli("eval", run, *flags).stdout)

    several = score(9)
    assert several["std"] > 0
    expected = stats.ttest_1samp(several["returns"], 0).confidence_interval()
    assert several["interval"] == pytest.approx(list(expected))
    assert score(1)["interval"] is None
