"""Finds which keys and clicks affect a game, from a recording in which they were pressed at random.

Each step is described by a few hundred numbers, such as how far the pixels of one colour moved. An
input has an effect if some number differs between the steps with and without it, by more than it
does when the steps are shuffled. That holds however much the game moves by itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.stats import rankdata

from qtool.plugin import Array
from qtool_plugins.screen.calibration.recording import CLICK, POINT, Frame, Inputs, Recording

_SIDE, _BANDS, _COLORS = 240, 6, 48
_CHANGE = 20
_SHUFFLES = 1000
_LIKELY, _CERTAIN = 0.15, 0.002
"""Probabilities of an effect that strong arising by chance."""
_SUGGESTED, _CONFIRMED = 2.0, 2.8
"""In standard deviations, for the one number that is tested again on new steps."""
_RELIABLE = 0.8
"""A click that works this reliably wherever it lands needs no grid."""
_LEAST_CELLS, _USUAL_CELLS, _MOST_CELLS = 9, 64, 200
DIRECTIONS = (("left", "right", "up", "down"), tuple("adws"), tuple("jlik"))
_ARROWS = {key: DIRECTIONS[0][i] for keys in DIRECTIONS[1:] for i, key in enumerate(keys)}
_OPPOSITES = {key: keys[i ^ 1] for keys in DIRECTIONS for i, key in enumerate(keys)}


@dataclass
class Controls:
    keys: list[str] = field(default_factory=list)
    """As moves, such as "up" or "hold left"."""
    pointer: list[str] = field(default_factory=list)
    """Moves such as "click grid 8 6"."""
    unproven: list[str] = field(default_factory=list)
    """Inputs that are kept, although they were not seen to do anything."""
    duplicates: list[str] = field(default_factory=list)
    is_in_doubt: bool = False
    """A key is held only because too few steps show whether a tap works."""

    def add_the_other_directions(self) -> None:
        """Complete the directions if they are the only keys. In a maze, a turn rarely works."""
        names = {move.removeprefix("hold ") for move in self.keys}
        for keys in (keys for keys in DIRECTIONS if len(names) > 1 and names < set(keys)):
            style = "hold " * self.keys[0].startswith("hold ")
            self.keys = [style + key for key in keys]
            self.unproven += [key for key in keys if key not in names]


class _Steps:
    """The steps of random play, as numbers."""

    def __init__(self, recording: Recording, frames: Sequence[Frame], colors: Array | None) -> None:
        self._scale = min(_SIDE / max(recording.size), 1)
        self._size = [max(round(side * self._scale), _BANDS) for side in recording.size]
        self._background = self._shrunk(recording.background())
        everything = recording.of("play")
        at = {frame: number for number, frame in enumerate(everything)}
        windows = [
            [everything[min(max(at[frame] + lag, 0), len(at) - 1)] for lag in (-1, 0, 1, 2)]
            for frame in frames
        ]
        windows = [
            [other if other.game == window[1].game else window[1] for other in window]
            for window in windows
            if window[2].game == window[1].game and window[2] is not window[1]
        ]
        images = {frame: self._shrunk(frame.image) for frame in {f for w in windows for f in w}}
        codes = {frame: self._color_codes(image) for frame, image in images.items()}
        counts = sum(np.bincount(c.ravel(), minlength=513)[:512] ** 0.5 for c in codes.values())
        self.colors = (
            np.argsort(-np.asarray(counts).ravel())[:_COLORS] if colors is None else colors
        )
        states = {frame: self._state(code) for frame, code in codes.items()}
        self.inputs: list[Inputs] = [window[1].inputs for window in windows if window[1].inputs]
        whole, local, self.target_sizes = [], [], []
        for window, inputs in zip(windows, self.inputs, strict=True):
            before, now, after, later = (states[frame] for frame in window)
            changed = abs(images[window[2]] - images[window[1]]).max(axis=-1) > _CHANGE
            amounts = [part.mean() for band in _bands(changed, 0) for part in _bands(band, 1)]
            shifts = after - now, later - after, after - 2 * now + before
            whole.append([*np.ravel(shifts), *amounts, changed.mean()])
            changed_later = abs(images[window[3]] - images[window[2]]).max(axis=-1) > _CHANGE
            maps = changed, changed_later, codes[window[2]] < 512, codes[window[3]] < 512
            local.append(self._near_the_place(inputs, maps, now, after))
            if CLICK in inputs.names:
                self.target_sizes += self._size_of_the_change(inputs, changed)
        self.whole = np.nan_to_num(np.reshape(whole, (len(windows), -1 if windows else 0)))
        """[steps, numbers] about the whole screen."""
        self.local = np.nan_to_num(np.reshape(local, (len(windows), 3, -1 if windows else 0)))
        """[steps, 3, numbers]: changes at the step's place, and movements towards its x and y."""

    def _shrunk(self, image: Image.Image) -> Array:
        return np.asarray(image.resize(self._size, Image.Resampling.NEAREST), np.int16)

    def _color_codes(self, image: Array) -> Array:
        """Number each pixel's colour from 0 to 511, and the background 512."""
        codes = (image >> 5) @ np.array([64, 8, 1], np.int16)
        return np.where(abs(image - self._background).max(axis=-1) > _CHANGE, codes, 512)

    def _state(self, codes: Array) -> Array:
        """[3, groups]: the area, x and y of each colour, and of the objects in each band."""
        rows, columns = np.nonzero(codes < 512)
        groups = [
            (codes[rows, columns], 512, self.colors),
            (rows * _BANDS // codes.shape[0], _BANDS, slice(None)),
            (columns * _BANDS // codes.shape[1], _BANDS, slice(None)),
        ]
        area, x, y = (
            np.concatenate([np.bincount(of, weights, count)[kept] for of, count, kept in groups])
            for weights in (None, columns, rows)
        )
        with np.errstate(invalid="ignore"):
            return np.array([area, x / area, y / area])

    def _near_the_place(
        self, inputs: Inputs, maps: Sequence[Array], now: Array, after: Array
    ) -> Array:
        x, y = (round(at * self._scale) for at in inputs.place)
        # Less the same at the opposite place, or a click that changes much would seem to be local.
        opposite = _around(maps, self._size[0] - 1 - x, self._size[1] - 1 - y)
        near = _around(maps, x, y) - opposite * (not inputs.is_aimed)
        towards = [abs(now[axis] - at) - abs(after[axis] - at) for axis, at in ((1, x), (2, y))]
        return np.array([np.pad(near, (0, now.shape[1] - len(near))), *towards])

    def _size_of_the_change(self, inputs: Inputs, changed: Array) -> list[float]:
        x, y = (
            min(int(a * self._scale), n - 1) for a, n in zip(inputs.place, self._size, strict=True)
        )
        labels, _ = ndimage.label(ndimage.binary_closing(changed))
        if not labels[y, x]:
            return []
        return [math.sqrt((ndimage.binary_fill_holes(labels == labels[y, x])).sum()) / self._scale]

    def with_input(self, name: str) -> Array:
        return np.array([name in inputs.names for inputs in self.inputs], bool)

    def without_input(self) -> Array:
        return np.array([not inputs.names for inputs in self.inputs], bool)

    def effect(self, key: str, scores: Array, is_tapped: bool) -> float:
        """Test on these steps the sum of the numbers that the key seemed to affect most."""
        is_that_way = np.array([inputs.is_tapped == is_tapped for inputs in self.inputs], bool)
        is_treated = self.with_input(key) & is_that_way
        used = is_treated | self.without_input()
        if used.sum() < 6:
            return 0
        best = np.argsort(-abs(scores))[:8]
        total = _ranks(self.whole[used][:, best]) @ scores[best]
        return float(rank_test(total[:, None], is_treated[used]).scores[0])


def _around(maps: Sequence[Array], x: int, y: int) -> Array:
    """Count each map's marked pixels in squares of three sizes around a place."""
    squares = [np.s_[max(y - r, 0) : y + r + 1, max(x - r, 0) : x + r + 1] for r in (1, 5, 15)]
    return np.array([marked[square].sum() for marked in maps for square in squares])


def _bands(image: Array, axis: int) -> list[Array]:
    return np.array_split(image, _BANDS, axis)


@dataclass(frozen=True)
class _Test:
    scores: Array
    """For each number, by how many standard deviations its rank is higher with the input."""
    chance: float
    """The share of shuffles in which some number differs as much."""
    reliability: float
    """How often the best number orders a step with the input and one without as it should."""


def _ranks(numbers: Array) -> Array:
    """Rank each column, and scale it to mean 0 and variance 1. One that hardly varies is 0."""
    ranks = rankdata(numbers, axis=0) - (len(numbers) + 1) / 2
    varies = (numbers != np.median(numbers, axis=0)).sum(axis=0) >= 5
    return ranks / np.maximum(ranks.std(axis=0), 1e-9) * varies


def rank_test(numbers: Array, is_treated: Array) -> _Test:
    """Compare the steps with an input and those without, by a permutation test of ranks."""
    count, treated = len(is_treated), int(is_treated.sum())
    if min(treated, count - treated) < 3:
        return _Test(np.zeros(max(numbers.shape[1], 1)), 1, 0)
    weights = (is_treated - treated / count) / math.sqrt(treated * (1 - treated / count))
    ranks = _ranks(numbers)
    scores = weights @ ranks
    shuffles = np.random.default_rng(0).permuted(np.tile(weights, (_SHUFFLES, 1)), axis=1)
    chance = (abs(shuffles @ ranks).max(axis=1) >= abs(scores).max()).mean()
    best = ranks[:, abs(scores).argmax()] * np.sign(scores[abs(scores).argmax()])
    return _Test(scores, float(chance), float((best[is_treated, None] > best[~is_treated]).mean()))


class Analysis:
    """Screens the inputs of the random play so far. Later play then settles tap or hold."""

    def __init__(self, recording: Recording, tried: Sequence[str], are_shown: bool) -> None:
        self._recording, self._tried, self._are_shown = recording, tried, are_shown
        self._screened = [frame for frame in recording.of("play") if frame.inputs]
        self._steps = steps = _Steps(recording, self._screened, None)
        keys = [name for name in tried if name not in (CLICK, POINT)]
        self._tests = {key: rank_test(steps.whole, steps.with_input(key)) for key in keys}

    @property
    def has_found_a_control(self) -> bool:
        self._add_the_pointer(found := Controls(), _CERTAIN)
        is_certain = any(test.chance < _CERTAIN for test in self._tests.values())
        return is_certain or self._are_shown or bool(found.keys or found.pointer)

    def likely_keys(self) -> list[str]:
        """Return the keys to test further. A direction comes with its opposite."""
        likely = {key for key, test in self._tests.items() if test.chance < _LIKELY}
        likely |= set(filter(self._turns_the_same_object, self._tests))
        if all(test.chance >= _CERTAIN for test in self._tests.values()):
            likely.add("space")  # if every key does the same, none stands out among the others
        return [
            key for key in self._tests if self._are_shown or likely & {key, _OPPOSITES.get(key)}
        ]

    def controls(self) -> Controls:
        found, screened = Controls(), set(self._screened)
        frames = [f for f in self._recording.of("play") if f.inputs and f not in screened]
        later = _Steps(self._recording, frames, self._steps.colors)
        keys = self.likely_keys()
        tapped, held = (
            {key: later.effect(key, self._tests[key].scores, tap) for key in keys}
            for tap in (True, False)
        )
        proven = {
            key
            for key in keys
            if self._tests[key].chance < _CERTAIN
            or (self._tests[key].chance < _LIKELY and max(tapped[key], held[key]) > _CONFIRMED)
        }
        proven |= set(filter(self._turns_the_same_object, keys))
        idle = later.without_input()
        if not proven and "space" in keys and (used := idle | later.with_input("space")).any():
            test = rank_test(later.whole[used], ~idle[used])
            if test.chance < _LIKELY / 10:
                proven.add("space")
                tapped["space"] = later.effect("space", test.scores, is_tapped=True)
                held["space"] = later.effect("space", test.scores, is_tapped=False)
        for key in keys:
            group = next(([k for k in ks if k in keys] for ks in DIRECTIONS if key in ks), [key])
            # A direction may work only now and then, as in a maze, and a needless one costs little.
            steers = (key != "down" and _OPPOSITES.get(key) in proven) or (
                bool(proven.intersection(group)) and max(tapped[key], held[key]) > _SUGGESTED
            )
            if not (key in proven or self._are_shown or steers):
                continue
            if (arrow := _ARROWS.get(key, "")) in proven and self._agree(key, arrow):
                found.duplicates.append(key)
                continue
            tap, hold = (np.mean([effects[k] for k in group]) for effects in (tapped, held))
            can_be_tapped = tap > max(2.3 / math.sqrt(len(group)), 0.4 * hold)
            found.keys.append(key if can_be_tapped else f"hold {key}")
            found.unproven += [key] * (key not in proven)
            found.is_in_doubt |= bool(key in proven and not can_be_tapped and hold < _CONFIRMED)
        self._add_the_pointer(found, _CERTAIN if found.keys else _LIKELY / 3)  # it has some control
        return found

    def _turns_the_same_object(self, key: str) -> bool:
        """Whether a direction moves on its axis the object that another surely moves on its own."""
        keys = next((keys for keys in DIRECTIONS if key in keys), ())
        is_vertical, groups = key in keys[2:], _COLORS + 2 * _BANDS
        for other in keys[:2] if is_vertical else keys[2:]:
            if other in self._tests and self._tests[other].chance < _CERTAIN:
                best = int(abs(self._tests[other].scores).argmax())
                is_a_movement = best < 9 * groups and best // groups % 3 == 2 - is_vertical
                turned = best + (groups if is_vertical else -groups)
                if is_a_movement and abs(self._tests[key].scores[turned]) > _CONFIRMED:
                    return True
        return False

    def _agree(self, key: str, other: str) -> bool:
        first, second = self._tests[key].scores, self._tests[other].scores
        best = np.argsort(-abs(first))[:8]
        return bool(first[best] @ second[best] > 0.5 * first[best] @ first[best])

    def _add_the_pointer(self, found: Controls, threshold: float) -> None:
        steps, (width, height) = self._steps, self._recording.size
        if not steps.inputs:
            return
        clicks, points = steps.with_input(CLICK), steps.with_input(POINT)
        anywhere = np.array([not inputs.is_aimed for inputs in steps.inputs])
        follows = [
            rank_test(steps.local[~clicks, axis], points[~clicks]).chance < _CERTAIN
            for axis in (1, 2)
        ]
        compared = (clicks | points) if any(follows) else np.ones_like(clicks)
        everywhere = rank_test(steps.whole[compared], clicks[compared])
        on_objects, off_objects = (
            rank_test(steps.local[rows & compared, 0], clicks[rows & compared]).chance < most
            for rows, most in ((~anywhere, threshold), (anywhere, _CERTAIN))
        )
        has_an_effect = everywhere.chance < threshold or on_objects or off_objects
        is_shown = self._are_shown and CLICK in self._tried
        if follows in ([True, False], [False, True]):
            found.pointer = ["move to grid 12 1" if follows[0] else "move to grid 1 12"]
            found.duplicates += [
                key.split()[-1] for key in found.keys if key.split()[-1] in _OPPOSITES
            ]
            found.keys = [key for key in found.keys if key.split()[-1] not in _OPPOSITES]
            found.keys += ["click"] * (has_an_effect or is_shown)
        elif (
            has_an_effect
            and everywhere.reliability > _RELIABLE
            and not (off_objects or any(follows))
        ):
            found.keys.append(f"click {width // 2} {height // 2}")
        elif has_an_effect or any(follows) or is_shown:
            found.pointer = ["click grid {} {}".format(*self._grid(on_objects))]
        found.unproven += [CLICK] * (is_shown and not has_an_effect)

    def _grid(self, hits_objects: bool) -> tuple[int, int]:
        """Choose cells that are small enough for every object to cover the middle of one."""
        (width, height), sizes = self._recording.size, self._steps.target_sizes
        cells = width * height / (0.8 * np.median(sizes)) ** 2 if hits_objects and sizes else 0
        side = math.sqrt(width * height / np.clip(cells or _USUAL_CELLS, _LEAST_CELLS, _MOST_CELLS))
        return max(round(width / side), 1), max(round(height / side), 1)
