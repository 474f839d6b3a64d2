from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops

from qtool_plugins.screen.controls import Click, Press, Wait, read_move
from qtool_plugins.screen.desktop import ScreenCapture
from qtool_plugins.screen.options import ScreenOptions
from qtool_plugins.screen.vision import NumberReader, Vision, embed
from tests.screen.kit import digit_strip, written


def vision(**options):
    return Vision(ScreenOptions.model_validate({"actions": ["nothing", "up"], **options}))


def grey(image):
    return np.asarray(image.convert("L"))


@pytest.mark.parametrize(
    ("text", "move"),
    [
        ("nothing", Press()),
        (" Hold Shift + LEFT", Press(("shift", "left"), is_held=True)),
        ("tap escape", Press(("esc",))),
        ("ctrl+right click 4, 12", Press(("ctrl", Click("right", 4, 12)))),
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
    reader, rng = NumberReader(digit_strip().convert("L")), np.random.default_rng(0)
    for number in [*range(100), *rng.integers(10 ** rng.integers(3, 6, 150))]:
        reader.reset()
        assert reader.read(grey(written(str(number), *colours))) == number


def test_a_number_that_blinks_or_is_partly_covered_is_not_misread():
    reader = NumberReader(digit_strip().convert("L"))
    shown = ["120", "", "12", "1    2", "123"]
    assert [reader.read(grey(written(text))) for text in shown] == [120, None, None, None, 123]
    assert [reader.read(grey(written("99"))) for _ in range(5)][-1] == 99


def test_a_retina_displays_pixels_are_averaged_to_the_pointers_units():
    class Retina(ScreenCapture):
        def __init__(self):
            pass

        def pixels(self, box):
            return Image.fromarray(np.uint8([[0, 100, 9, 9], [100, 200, 9, 9]]))

    assert np.asarray(Retina().grab((5, 5, 2, 1))).tolist() == [[100, 9]]


def test_the_dinosaurs_digits_read_themselves():
    from qtool_plugins.screen import dino

    strip = Image.open(Path(dino.__file__).with_name("dino_digits.png")).convert("L")
    assert NumberReader(strip).read(grey(strip)) == 123456789
