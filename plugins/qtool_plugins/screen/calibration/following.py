"""Finds a colour by which the player can be followed, for `env.follow`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from qtool.plugin import Array
from qtool_plugins.screen.calibration.effects import rank_test
from qtool_plugins.screen.calibration.recording import Frame, Recording, spread
from qtool_plugins.screen.images import cut
from qtool_plugins.screen.moves import Box
from qtool_plugins.screen.scores import Color
from qtool_plugins.screen.vision import pixels_of_color, place_of

_CANDIDATES = 24
_LEAST_SHARE_ALONE = 0.85
_LEAST_EFFECT = 3.3
"""In standard deviations."""


def find_the_player(recording: Recording, controls: Sequence[str]) -> dict[str, Any] | None:
    """Return the `env.follow` of the one object that the controls move, if there is one."""
    frames = spread(recording.of("play"), 40)
    colors = _rated(_usual_colors(recording, frames, (0, 0, *recording.size)), frames)
    games = [[frame for frame in game if frame.inputs] for game in recording.games()]
    # Over two frames, because a key may act only in the second.
    steps = [pair for game in games for pair in zip(game, game[2:], strict=False)][-1000:]
    places = {frame: _places(frame.image, colors) for frame in {f for pair in steps for f in pair}}
    shifts = np.nan_to_num([places[after] - places[before] for before, after in steps])
    best, chosen = float(_LEAST_EFFECT), None
    for number, color in enumerate(colors if steps else ()):
        treated = (
            [f.inputs is not None and n in f.inputs.names for f, _ in steps] for n in controls
        )
        tests = (rank_test(shifts[:, number], np.array(is_treated)) for is_treated in treated)
        # The first colours are the steadiest, so a later one has to be clearly better.
        if (effect := max((abs(test.scores).max() for test in tests), default=0)) > best:
            best, chosen = 1.2 * effect, color
    return _as_table(recording, chosen) if chosen else None


def player_in(recording: Recording, frame: Frame, box: Box) -> dict[str, Any] | None:
    """Return the `env.follow` of the object in a box, if it has a colour of its own."""
    colors = _rated(_usual_colors(recording, [frame], box), spread(recording.of("play"), 40))
    return _as_table(recording, colors[0]) if colors else None


def _usual_colors(recording: Recording, frames: Sequence[Frame], box: Box) -> list[Color]:
    """Return the colours that most frames have, first those that differ from the background."""
    background = np.asarray(cut(recording.background(), box), int)[::2, ::2]
    counts: Counter[Any] = Counter()
    for frame in frames:
        pixels = np.asarray(cut(frame.image, box), int)[::2, ::2]
        stands_out = abs(pixels - background).max(axis=-1) > 20
        shown = pixels[stands_out] if stands_out.any() else pixels.reshape(-1, 3)
        codes, areas = np.unique(shown @ [65536, 256, 1], return_counts=True)
        counts.update(dict(zip(codes.tolist(), np.minimum(areas, 12).tolist(), strict=True)))
    colors: list[Any] = []
    for code, _ in counts.most_common(20 * _CANDIDATES):
        color = code >> 16, code >> 8 & 255, code & 255
        if all(abs(np.subtract(color, other)).max() > 12 for other in colors):
            colors.append(color)
    return colors[: 4 * _CANDIDATES]


def _rated(colors: Iterable[Color], frames: Sequence[Frame]) -> list[Color]:
    """Keep the colours that nearly always show on one small object, the steadiest first."""
    images, shares = [frame.image for frame in frames], {}
    for color in colors:
        is_alone = []
        for image in images:
            pixels = pixels_of_color(image, color)
            is_near = abs(pixels - (place_of(pixels, image.size) or 0)) < 0.12 * max(image.size)
            is_alone.append(len(pixels) > 1 and is_near.all(axis=1).mean() > 0.7)
            if is_alone.count(False) > (1 - _LEAST_SHARE_ALONE) * len(images):
                break
        else:
            shares[color] = np.mean(is_alone)
    return sorted(shares, key=lambda color: -shares[color])[:_CANDIDATES]


def _places(image: Image.Image, colors: Sequence[Color]) -> Array:
    found = (place_of(pixels_of_color(image, color), image.size) for color in colors)
    return np.array([place or (np.nan, np.nan) for place in found]).reshape(-1, 2)


def _as_table(recording: Recording, color: Color) -> dict[str, Any]:
    """Keep the player in the middle, or where it is along an axis on which it hardly moves."""
    places = np.array([_places(f.image, [color])[0] for f in spread(recording.of("play"), 60)])
    low, usual, high = np.nanpercentile(places, [10, 50, 90], axis=0)
    at = np.where(high - low > 0.04 * np.array(recording.size), np.divide(recording.size, 2), usual)
    return {"color": list(color), "at": at.astype(int).tolist()}


def moving_axes(at: Sequence[int], size: tuple[int, int]) -> list[bool]:
    """Return whether the player moves along x and y: on such an axis it is kept in the middle."""
    return [place == side // 2 for place, side in zip(at, size, strict=True)]


def view_around(
    at: Sequence[int], size: tuple[int, int], *, seeks_points: bool
) -> list[int] | None:
    """Halve the view along each axis on which the player is kept in the middle.

    A player who moves along one axis to catch things has to see them from afar.
    """
    halved = moving_axes(at, size)
    if seeks_points and not all(halved):
        return None
    corner = [side // 4 * is_halved for side, is_halved in zip(size, halved, strict=True)]
    return corner + [side - 2 * start for side, start in zip(size, corner, strict=True)]
