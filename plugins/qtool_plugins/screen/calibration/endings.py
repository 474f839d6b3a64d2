"""Proposes how a game's end is recognised, from the ends in a recording."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image
from scipy import ndimage

from qtool.plugin import Array
from qtool_plugins.screen.calibration.recording import Frame, Recording, spread
from qtool_plugins.screen.images import cut, embed, standardised
from qtool_plugins.screen.moves import Box

_OVER = r"game\W*over|you\W*(los[et]|die|are\W*dead|w[io]n)|time\W*(s|is)?\W*(up|out)"
_AGAIN = r"(try|play)\W*again|re(start|try|play)|new\W*game"
_START = r"to\W*(start|play|begin|continue)|^\W*(start(\W*game)?|play|(one|1|single)\W*player)\W*$"
_PRESS = (
    r"(press|hit|tap|click)(\W*(the\W*)?(any|enter|return|space|fire|start|here)|\W+[a-z]\b)"
    r"(?!.*(jump|shoot|to\W*fire|flap|fly|move|duck|pause|quit|exit))"
)
OVER = re.compile(f"(?i){_OVER}")
PROMPT = re.compile(rf"(?i){_OVER}|{_AGAIN}|{_START}|{_PRESS}")
"""The words of a screen that waits for the player."""
MATCH = 0.8
_LEAST_SHARE_OF_A_SIGN = 0.004
"""Of the window. Something smaller without words may be the player, who can die anywhere."""


@dataclass(frozen=True)
class End:
    game: int
    has_exited: bool
    seconds: float
    """How long the game lasted."""
    share_in_motion: float


@dataclass(frozen=True)
class Sign:
    """A part of the screen, to be recognised as `env.game_over.picture` is."""

    image: Image.Image
    box: Box

    @classmethod
    def cut_from(cls, frame: Image.Image, box: Box) -> Self:
        return cls(cut(frame, box).convert("L"), box)

    def is_in(self, frame: Image.Image) -> bool:
        shown, own = (
            np.asarray(i).ravel() for i in (cut(frame, self.box).convert("L"), self.image)
        )
        return abs(float(standardised(shown) @ standardised(own))) >= MATCH

    def mark(self, frames: Sequence[Frame]) -> None:
        """Label the frames of play that show it as over."""
        for frame in frames:
            if frame.phase == "play" and self.is_in(frame.image):
                frame.phase = "over"

    def as_table(self) -> dict[str, Any]:
        return {"at": list(self.box[:2]), "picture": embed(self.image)}


def share_of_play(sign: Sign, recording: Recording) -> float:
    """Return the share of the frames in play that show a sign, without each game's last run."""
    shown = []
    for game in spread(recording.games(), 8):
        matches = [sign.is_in(frame.image) for frame in spread(game, 16)]
        while len(matches) > 2 and matches[-1] and not matches[0]:  # its end may be noticed late
            matches.pop()
        shown += matches
    return float(np.mean(shown)) if shown else 0.0


def share_of_ends(sign: Sign, recording: Recording) -> float:
    """Return the share of the frames that show a sign, in the game's end that shows it least."""
    ends = spread(recording.games("over"), 8)
    shares = [np.mean([sign.is_in(frame.image) for frame in spread(end[-8:], 4)]) for end in ends]
    return float(min(shares, default=1))


def find_sign(recording: Recording, *, may_be_wordless: bool) -> Sign | None:
    """Find what shows at every end of a game, and never in play. One that blinks comes last."""
    blinking = None
    for sign in _candidates(recording, may_be_wordless):
        if (share := share_of_ends(sign, recording)) and share_of_play(sign, recording) < 0.1:
            if share > 0.7:
                return sign
            blinking = blinking or sign
    return blinking


def _candidates(recording: Recording, may_be_wordless: bool) -> Iterator[Sign]:
    ends = recording.of("over")
    texts = [(text, frame) for frame in ends for text in frame.texts or ()]
    texts = [(text, frame) for text, frame in texts if not re.search(r"\d", text.words)]
    for pattern in (OVER, PROMPT, r"\w{4}"):
        for text, frame in [found for found in texts if re.search(pattern, found[0].words)][:4]:
            yield Sign.cut_from(frame.image, text.box)
    if may_be_wordless and ends:
        yield from (Sign.cut_from(ends[-1].image, box) for box in _new_parts(recording))


def _new_parts(recording: Recording) -> list[Box]:
    """Return the parts that are the same at every end, and unlike the game's background."""
    frames = [frame for end in recording.games("over") for frame in spread(end, 2)]
    ends: Array = np.array([frame.image.convert("L") for frame in spread(frames, 8)], np.int16)
    usual = np.asarray(recording.background().convert("L"))
    is_steady = np.ptp(ends, axis=0) < 16
    # Edges, because a picture of one shade cannot be matched, and a whole screen may be dimmed.
    edges, old_edges = (ndimage.morphological_gradient(i, 3) > 40 for i in (ends[-1], usual))
    labels, _ = ndimage.label(ndimage.binary_dilation(edges & ~old_edges & is_steady, iterations=5))
    boxes = [
        (x.start, y.start, min(x.stop - x.start, 400), min(y.stop - y.start, 200))
        for y, x in ndimage.find_objects(labels)
    ]
    large = [box for box in boxes if box[2] * box[3] > _LEAST_SHARE_OF_A_SIGN * usual.size]
    return sorted(large, key=lambda box: -box[2] * box[3])[:6]


def fixed_length(ends: Sequence[End]) -> float | None:
    """Return the seconds that a game takes, if nearly all took the same."""
    lengths = np.array([end.seconds for end in ends])
    if len(lengths) < 2 or (usual := float(np.median(lengths))) < 4:
        return None
    return usual if (abs(lengths - usual) < 0.3 + 0.01 * usual).mean() >= 0.75 else None
