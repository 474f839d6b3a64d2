"""Finds the score among the numbers that a recording shows, and reads it through the recording."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from qtool_plugins.screen.calibration.recording import Recording, Text, spread
from qtool_plugins.screen.images import cut
from qtool_plugins.screen.moves import Box
from qtool_plugins.screen.scores import (
    SCORE_LABEL,
    Color,
    ScoreReader,
    glyph_columns,
    number_in,
    text_ink,
)

_OTHER_LABEL = re.compile(r"(?i)best|high|\bhi\b|top|record|time|li[fv]e|level|fps|ammo|\bver")
_MOST_CANDIDATES = 6
_ROOM_TO_GROW = 3
"""In heights of the text, on either side."""


@dataclass(frozen=True)
class Readings:
    """A region's number through the recording."""

    region: Box
    color: Color | None
    games: list[list[tuple[float, float]]]
    """For each game, the seconds since its start and the number, wherever one was read."""
    share_read: float

    def _changes(self) -> list[float]:
        return [after - before for game in self.games for (_, before), (_, after) in pairwise(game)]

    @property
    def rises(self) -> int:
        return sum(change > 0 for change in self._changes())

    @property
    def least_gain(self) -> float:
        return min((change for change in self._changes() if change > 0), default=1)

    @property
    def falls(self) -> int:
        return sum(change < 0 for change in self._changes())

    @property
    def follows_the_clock(self) -> bool:
        """Whether it counts the time survived, in any unit."""
        seconds, numbers = np.reshape([pair for game in self.games for pair in game], (-1, 2)).T
        rises_often = self.rises > 4 and self.rises > sum(g[-1][0] for g in self.games) / 2
        return rises_often and bool(np.corrcoef(seconds, numbers)[0, 1] > 0.94)

    def describe(self) -> str:
        spans = [f"{game[0][1]} to {game[-1][1]}" for game in self.games[:6]]
        return f"read in {self.share_read:.0%} of the frames: {', '.join(spans)}"

    def as_table(self) -> dict[str, Any]:
        table: dict[str, Any] = {"region": list(self.region)}
        table |= {"color": list(self.color)} if self.color else {}
        return table | ({"start": 0} if all(game[0][1] == 0 for game in self.games) else {})


def read_through(recording: Recording, region: Box, text_box: Box | None = None) -> Readings:
    """Read a region, by its text's colour or by contrast, whichever gives the steadier number."""
    games = [spread(game, 12) for game in sorted(recording.games(), key=len)[::-1][:6]]
    images = [[cut(frame.image, region) for frame in game] for game in games]
    samples = [cut(frame.image, text_box or region) for frame in spread(recording.of("play"), 12)]
    trials = []
    for color in dict.fromkeys([_color_of(samples), None]):
        reader, read = ScoreReader(color=color), []
        for frames, crops in zip(games, images, strict=True):
            numbers = []
            for frame, crop in zip(frames, crops, strict=True):
                reader.reset()
                numbers.append((frame.seconds - frames[0].seconds, reader.read(crop)))
            read.append([(seconds, number) for seconds, number in numbers if number is not None])
        share = sum(map(len, read)) / max(sum(map(len, games)), 1)
        trials.append(Readings(region, color, list(filter(None, read)), share))
    return max(
        trials, key=lambda found: round(10 * found.share_read) - min(found.rises, found.falls)
    )


def _color_of(samples: list[Image.Image]) -> Color | None:
    counts: Counter[Any] = Counter()
    for image in samples:
        counts.update(map(tuple, np.asarray(image)[text_ink(image, None) > 0.85].tolist()))
    return counts.most_common(1)[0][0] if counts else None


def find_the_score(recording: Recording) -> tuple[Readings | None, list[str]]:
    """Return the score's readings, and the other texts with a number that were passed over."""
    playing = recording.of("play")
    last_frames = [game[-1] for game in sorted(recording.games(), key=len)[-2:]]
    for frame in last_frames + spread(playing, 3) * (sum(f.texts is not None for f in playing) < 6):
        frame.read_the_text()
    texts = [text for frame in playing for text in frame.texts or ()]
    places: list[list[Text]] = []
    for text in (text for text in texts if re.search(r"\d", text.words) or _is_zero(text)):
        if place := next((p for p in places if _overlap(p[0].box, text.box)), None):
            place.append(text)
        else:
            places.append([text])
    labels = [text.box for text in texts if SCORE_LABEL.search(text.words)]
    places.sort(key=lambda place: (not _is_labelled(place, labels), -len(place)))
    best: tuple[Any, Readings | None, str] = ((), None, "")
    names = [max((text.words for text in place), key=len) for place in places[:_MOST_CANDIDATES]]
    for place, name in zip(places, names, strict=False):
        is_labelled = _is_labelled(place, labels)
        if _OTHER_LABEL.search(name) and not SCORE_LABEL.search(name):
            continue
        box = _union([text.box for text in place])
        found = read_through(recording, _with_room(recording, box), box)
        if found.share_read > 0.6 and (is_labelled or found.rises > 2 * found.falls):
            rank = (
                is_labelled,
                found.rises > 0,
                max(game[-1][1] - game[0][1] for game in found.games),
            )
            best = max(best, (rank, found, name), key=lambda entry: entry[0])
    for box in () if best[1] else _changing_spots(recording):
        found = read_through(recording, _with_room(recording, box), box)
        if found.share_read > 0.6 and found.rises > 2 * found.falls + 1:
            best = (), found, ""
            break
    seen_again = [name for name, place in zip(names, places, strict=False) if place[1:]]
    return best[1], [name for name in dict.fromkeys(seen_again) if name != best[2]]


def _changing_spots(recording: Recording) -> list[Box]:
    """Return the small places that change, because OCR overlooks a small lone digit."""
    frames = spread(recording.of("play"), 40)
    greys = np.array([frame.image.convert("L") for frame in frames])
    changes = ndimage.binary_dilation(np.ptp(greys, axis=0) > 60, np.ones((5, 9)))
    spots = ndimage.find_objects(ndimage.label(changes)[0])
    boxes = [(x.start, y.start, x.stop - x.start, y.stop - y.start) for y, x in spots]
    width, height = recording.size
    return [box for box in boxes if 8 < box[3] < height / 6 and box[2] < width / 3][
        :_MOST_CANDIDATES
    ]


def _is_zero(text: Text) -> bool:
    """Whether it is a labelled 0 that was read as a letter. A lone O is more often a ball."""
    return bool(SCORE_LABEL.search(text.words)) and number_in(text.words) is not None


def _is_labelled(place: list[Text], labels: list[Box]) -> bool:
    """Whether a word such as "score" is in the text, just before it or just above it."""
    x, y, width, height = place[0].box
    is_of_another = _OTHER_LABEL.search(place[0].words) and not SCORE_LABEL.search(place[0].words)
    around = x - 2 * height, y - height, width + 2 * height, 2 * height
    return not is_of_another and any(_overlap(around, label) for label in labels)


def _overlap(first: Box, second: Box) -> bool:
    """Whether the middle of either box is in the other."""
    return any(
        all(outer[i] <= inner[i] + inner[i + 2] / 2 <= outer[i] + outer[i + 2] for i in (0, 1))
        for inner, outer in ((first, second), (second, first))
    )


def _union(boxes: list[Box]) -> Box:
    left, right = min(box[0] for box in boxes), max(box[0] + box[2] for box in boxes)
    top, height = (int(np.median([box[i] for box in boxes])) for i in (1, 3))
    return left, top, right - left, height


def _to_its_ink(recording: Recording, box: Box) -> Box:
    """Cut off the rows of a box that belong to the lines above and below."""
    images = [cut(frame.image, box) for frame in spread(recording.of("play"), 9)]
    is_inked = (
        np.mean([(text_ink(image, None) > 0.5).any(axis=1) for image in images], axis=0) > 0.4
    )
    runs = glyph_columns(is_inked[None])
    top, bottom = max(runs, key=lambda run: run[1] - run[0]) if len(runs) else (0, box[3])
    others = [row for row in np.flatnonzero(is_inked).tolist() if not top <= row < bottom]
    top = max([0, *(row + 1 for row in others if row < top)])
    bottom = min([box[3], recording.size[1] - box[1], *(row for row in others if row >= bottom)])
    return box[0], box[1] + int(top), box[2], int(bottom - top)


def _with_room(recording: Recording, box: Box) -> Box:
    """Widen a box for the digits that a higher score will have, up to whatever is beside it."""
    (x, y, width, height), screen_width = _to_its_ink(recording, box), recording.size[0]
    middle = 0, y + height // 4, screen_width, max(height // 2, 1)
    band = np.asarray(cut(recording.background(), middle), np.int16)
    own = abs(band - np.median(band[:, x : x + width], axis=(0, 1))).max(axis=-1)
    taken = np.flatnonzero((own > max(own[:, x : x + width].max() / 2, 40)).any(axis=0))
    left = max([x - _ROOM_TO_GROW * height, 0, *(taken[taken < x] + 3)])
    right = min(
        [x + width + _ROOM_TO_GROW * height, screen_width, *(taken[taken >= x + width] - 2)]
    )
    left, right = int(min(left, x)), int(max(right, x + width))
    return left, y, right - left, height
