import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw

from qtool_plugins.screen import scores
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.images import embed
from qtool_plugins.screen.moves import Click, MoveBy, Place, Press, Wait, read_choices, read_move
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.scores import ScoreReader, number_in
from qtool_plugins.screen.vision import Vision
from tests.screen.kit import digit_strip, eventually, written


def vision(**options):
    return Vision(ScreenOptions.model_validate({"actions": ["nothing", "up"], **options}))


@pytest.mark.parametrize(
    ("text", "move"),
    [
        ("nothing", Press()),
        (" Hold Shift + LEFT", Press(("shift", "left"), is_held=True)),
        ("tap escape", Press(("esc",))),
        ("ctrl+right click 4, 12", Press(("ctrl", Click("right", Place(4, 12))))),
        ("shift+1", Press(("shift", "1"))),
        ("move by +20, -5 + click", Press((MoveBy(20, -5), Click("left")))),
        ("move by -20 +5", Press((MoveBy(-20, 5),))),
        ("wait .5s", Wait(0.5)),
        ("wait game_over", Wait(None)),
    ],
)
def test_moves(text, move):
    assert read_move(text) == move


@pytest.mark.parametrize(("paper", "ink"), [(255, 83), (0, 172), (120, 135)])
def test_contrast_makes_night_and_dusk_look_like_day(paper, ink):
    frame = Image.new("RGB", (50, 30), (paper,) * 3)
    frame.paste((ink,) * 3, (20, 10, 32, 20))
    frame.paste(((paper * 3 + ink) // 4,) * 3, (10, 20, 20, 30))  # a faint cloud
    seen = vision(crop=(10, 10, 30, 20), size=(3, 2), filters=["contrast"]).observation(frame)
    assert seen.tolist() == [[0, 255, 51], [0, 0, 0]]


def test_colour_edges_and_invert():
    frame = Image.new("RGB", (5, 1), (10, 0, 0))
    frame.putpixel((2, 0), (50, 0, 200))
    seen = vision(size=(5, 1), color=True, filters=["edges", "invert"]).observation(frame)
    flat, edge = [255, 255, 255], [215, 255, 55]
    assert seen.tolist() == [[flat, edge, flat, edge, flat]]


def test_a_picture_is_recognised_in_any_colours_but_not_in_noise_or_a_blank():
    sign = written("OVER")
    detector = vision(game_over={"at": (0, 0), "picture": embed(sign)})
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 60, 3), dtype="u1"))
    assert all(
        map(detector.is_over, [sign, ImageChops.invert(sign), written("OVER", "red", "pink")])
    )
    assert not any(map(detector.is_over, [noise, written(""), written("12345")]))


def test_a_pixel_is_recognised_within_its_tolerance():
    detector = vision(game_over={"at": (1, 0), "color": (200, 0, 9), "tolerance": 3})
    shades = [(203, 3, 6), (204, 0, 9), (200, 0, 5)]
    assert [detector.is_over(Image.new("RGB", (2, 1), shade)) for shade in shades] == [1, 0, 0]


@pytest.mark.parametrize(
    "colours", [("white", "#101828"), ("black", "white"), ("gray47", "gray33")]
)
def test_random_numbers_are_read(colours):
    reader, rng = ScoreReader(digit_strip().convert("L")), np.random.default_rng(0)
    for number in [*range(100), *rng.integers(10 ** rng.integers(3, 6, 150))]:
        reader.reset()
        assert reader.read(written(str(number), *colours)) == number


def test_a_number_that_blinks_or_is_partly_covered_is_not_misread():
    reader = ScoreReader(digit_strip().convert("L"))
    shown = ["120", "", "12", "1    2", "123"]
    assert [reader.read(written(text)) for text in shown] == [120, None, None, None, 123]
    assert [reader.read(written("99")) for _ in range(5)][-1] == 99


def test_a_retina_displays_pixels_are_averaged_to_the_pointers_units():
    class Retina(ScreenCapture):
        def __init__(self):
            pass

        def monitor(self, number):
            return 0, 0, 9, 9

        def pixels(self, box):
            return Image.fromarray(np.uint8([[0, 100, 9, 9], [100, 200, 9, 9]]))

    assert np.asarray(Retina().grab((5, 5, 2, 1))).tolist() == [[100, 9]]


def test_the_dinosaurs_digits_read_themselves():
    from qtool_plugins.screen import dino

    strip = Image.open(Path(dino.__file__).with_name("dino_digits.png")).convert("L")
    assert ScoreReader(strip).read(strip) == 123456789


def test_a_grid_has_the_middle_of_each_cell_row_by_row():
    _, *clicks = read_choices(["nothing", "click grid 3 2"])
    pixels = [press.parts[0].place.pixel((10, 0, 90, 40)) for press in clicks]
    assert pixels == [(x, y) for y in (10, 30) for x in (25, 55, 85)]


def test_a_followed_player_stays_in_place_and_the_edge_shows():
    def frame(x):
        image = Image.new("RGB", (100, 20))
        image.paste((0, 200, 0), (x - 2, 8, x + 3, 13))
        image.paste((255, 255, 255), (x + 10, 0, x + 20, 20))
        image.putpixel((99, 0), (0, 200, 0))  # a stray pixel of its colour
        return image

    following = vision(follow={"color": (5, 195, 0), "at": (50, 10)}, size=(10, 1))
    assert following.observation(frame(20)).tolist() == [[128, 128, 128, 0, 6, 9, 255, 0, 0, 0]]
    assert following.observation(frame(60))[0, 3:].tolist() == [0, 6, 9, 255, 0, 1, 128]
    assert following.observation(Image.new("RGB", (100, 20)))[0, -1] == 128  # its last place


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[("Score: -1,234", -1234), ("1.234.567", 1234567), ("12 345", 12345), ("+7", 7)],
        *[("12.5 m", 12.5), ("0.250", 0.25), ("−3", -3), ("Score:O", 0), ("00120", 120)],
        *[("Score-5", 5), ("Lives 3 Score 40", 40), ("High score 90 / Score 12", 12)],
        *[
            ("12 / 345", 12),
            ("Top score: 90  Score: 4", 4),
            ("GAME OVER", None),
            ("Oil", None),
            ("1" * 16, None),
        ],
    ],
)
def test_the_number_in_a_text(text, number):
    assert number_in(text) == number


def test_ocr_reads_signs_and_separators_and_is_soon_no_longer_needed(monkeypatch):
    reader, rng = ScoreReader(), np.random.default_rng(0)

    def read(number):
        reader.reset()
        return reader.read(written(f"Score: {number:,}", width=170))

    for number in [0, 1, -7, 10, 2_356, -890_123, 4]:
        assert read(number) == number
    lines = []
    monkeypatch.setattr(
        scores, "read_line", lambda ink, f=scores.read_line: lines.append(1) or f(ink)
    )
    numbers = rng.integers(-(10**5), 10**5, 40).tolist()
    assert list(map(read, numbers)) == numbers
    assert len(lines) < 15


def test_a_step_does_not_wait_for_ocr(monkeypatch):
    reader, may_finish = ScoreReader(), threading.Event()
    monkeypatch.setattr(scores, "read_line", lambda _: may_finish.wait(10) and ("42", 1))
    assert reader.read(written("42"), may_wait=False) is None
    may_finish.set()
    assert eventually(lambda: reader.read(written("42"), may_wait=False)) == 42


def test_the_scores_colour_tells_it_from_what_passes_behind():
    image = Image.new("RGB", (60, 20), "#101828")
    image.paste("#ff3000", (5, 0, 50, 12))
    image.paste("white", mask=written("168", paper="black").convert("L"))
    assert ScoreReader(color=(255, 255, 255)).read(image) == 168


def test_a_frame_around_the_score_is_no_digit():
    framed = written("20").crop((-8, 0, 52, 22))
    framed.paste("#101828", (0, 0, 8, 22))
    ImageDraw.Draw(framed).line([(2, 0), (2, 21), (59, 21)], "white", 2)
    assert ScoreReader().read(framed) == 20
    tight = written("14", paper="black")
    assert ScoreReader().read(tight.crop(tight.point(lambda v: 255 * (v > 128)).getbbox())) == 14


def test_another_number_in_the_scores_place_is_no_score():
    def read(text, **how):
        return reader.read(written(text, width=170), **how)

    reader = ScoreReader()
    assert [read("Score: 3"), read("High Score: 50"), read("Score: 4")] == [3, None, 4]
    assert [read("Hi Score: 50", is_last=True), read("Score: 5", is_last=True)] == [None, 5]
