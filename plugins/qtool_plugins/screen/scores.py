"""Reads a score from its region of the screen: by OCR, or by matching images of the digits."""

import re
import string
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageOps

from qtool.plugin import Array, require_packages
from qtool_plugins.screen.images import background, ink, standardised

Color = tuple[int, int, int]
_MIN_MATCH = 0.75
_MAX_DIGITS = 15
_MAX_OVERLAP = 0.25  # kerning tucks a 4 under a 7
_READINGS_TO_ACCEPT_FEWER_DIGITS = 5
_MIN_CONFIDENCE, _CONFIDENCE_TO_REMEMBER = 0.7, 0.9
_SAME_LABEL = 0.79  # one wrong letter in five
_MIN_CONTRAST = 24
_COLOR_RANGE = 120
_SECONDS_BETWEEN_READINGS = 0.2
_MOST_REMEMBERED = 10_000
_OF_A_RECORD = "".join(f"(?<!{word})(?<!{word}[ -])" for word in ("high", "hi", "best", "top"))
SCORE_LABEL = re.compile(f"(?i){_OF_A_RECORD}(score|points)")
_LOOKALIKES = str.maketrans("OoIl|−–—’", "00111---'")
_NUMBER_OR_LOOKALIKE = re.compile(r"(?<![^\s:])[-−–—+\dOoIl|,.'’]+(?!\S)")
_NUMBER = re.compile(r"((?<!\w)-)?\$?([1-9]\d{0,2}(?:[,.' ]\d{3})+(?!\d)|\d+)(?:[.,](\d+))?")


def require_ocr(needed_by: str) -> None:
    require_packages(needed_by, {"rapidocr": "rapidocr", "onnxruntime": "onnxruntime"})


@cache
def ocr() -> Any:
    """Load RapidOCR, whose models come with the package. It gets one core, to spare the games."""
    from rapidocr import RapidOCR

    settings = {"Global.log_level": "critical", "Global.use_cls": False, "Det.limit_type": "max"}
    return RapidOCR(params=settings | {"EngineConfig.onnxruntime.intra_op_num_threads": 1})


def number_in(text: str) -> float | None:
    """Return the number after a word such as "score", or else the text's first number."""
    text = _NUMBER_OR_LOOKALIKE.sub(lambda word: word[0].translate(_LOOKALIKES), text)
    label = SCORE_LABEL.search(text)
    if not (found := _NUMBER.search(text, label.end() if label else 0) or _NUMBER.search(text)):
        return None
    sign, digits, fraction = found[1] or "", re.sub(r"\D", "", found[2]), found[3]
    if len(digits) > _MAX_DIGITS:
        return None
    return float(f"{sign}{digits}.{fraction}") if fraction else int(sign + digits)


def text_ink(image: Image.Image, color: Color | None) -> Array:
    """Rate each pixel from 0 to 1 by how much it belongs to the text and not to the background."""
    pixels = np.asarray(image.convert("RGB"), np.int16)
    if color:
        return _without_lines((1 - np.abs(pixels - color).max(axis=-1) / _COLOR_RANGE).clip(0, 1))
    difference = np.abs(pixels - np.median(pixels, axis=(0, 1))).max(axis=-1)
    return _without_lines(difference / max(difference.max(), 2 * _MIN_CONTRAST))


def _without_lines(strength: Array) -> Array:
    """Remove lines that cross the whole region, as of a frame, whose side would be read as 1."""
    is_ink = strength > 0.5
    rest = strength * ~is_ink.all(axis=0) * (is_ink.mean(axis=1, keepdims=True) < 0.9)
    rows = (rest > 0.5).any(axis=1)
    # In a region as low as the text, the stem of a true 1 crosses it too.
    return rest if rows.any() and not (rows[0] and rows[-1]) else strength


def glyph_columns(is_ink: Array) -> Array:
    """Return the [left, right) of each run of columns that has ink."""
    edges = np.diff(is_ink.any(axis=0), prepend=False, append=False)
    return np.flatnonzero(edges).reshape(-1, 2)


def read_line(strength: Array) -> tuple[str, float]:
    """Read the `text_ink` of one line by OCR. Return the text, and the confidence in it."""
    box = Image.fromarray(strength > 0.5).getbbox()
    image = Image.fromarray(np.uint8(255 * strength)).crop(box)
    # The model expects dark text with a margin.
    image = ImageOps.expand(image, (image.height // 2, image.height // 4 + 1))
    result = ocr()(ImageOps.invert(image).convert("RGB"), use_det=False)
    return (result.txts[0], result.scores[0]) if result.txts else ("", 0.0)


Glyph = tuple[int, bytes]
_WIDE_GAP: Glyph = (0, b"")


class OcrReader:
    """Reads a number by OCR, and remembers each glyph, so that it soon needs no more OCR.

    OCR takes longer than a step allows, so it runs on a thread, and there is no reading meanwhile.
    """

    _glyphs: dict[Glyph, str]

    def __init__(self, color: Color | None) -> None:
        self._color = color
        self._forget()
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._next_at = 0.0
        read_line(np.eye(8))  # loads the model before the game begins

    def read(self, image: Image.Image, *, may_wait: bool) -> str | None:
        strength = text_ink(image, self._color)
        line = _glyphs_of(strength > 0.5)
        if (text := self._recall(line)) is not None:
            return text
        is_free = (not self._pending or self._pending.done()) and perf_counter() > self._next_at
        if may_wait or is_free:
            if self._pending:
                self._pending.result()  # raises what went wrong on the thread
            self._pending = self._thread.submit(self._learn, line, strength)
            self._next_at = perf_counter() + _SECONDS_BETWEEN_READINGS
            if may_wait:
                self._pending.result()
        return self._recall(line)

    def _recall(self, line: tuple[Glyph, ...]) -> str | None:
        """Join the known glyphs at the line's end to the known text before them."""
        known = ""
        for length in range(len(line), -1, -1):
            if (start := self._labels.get(line[:length])) is not None:
                return start + known
            if line[length - 1] not in self._glyphs:
                break
            known = self._glyphs[line[length - 1]] + known
        return self._lines.get(line)

    def _learn(self, line: tuple[Glyph, ...], strength: Array) -> None:
        text, confidence = read_line(strength)
        if len(self._lines) > _MOST_REMEMBERED:  # as over a background that never repeats
            self._forget()
        if confidence > _CONFIDENCE_TO_REMEMBER and not self._name(line, "".join(text.split())):
            # The letters of a label often touch. The digits after it may still stand apart.
            label, columns = text.rstrip(string.digits), glyph_columns(strength > 0.5)
            if label and 0 < (count := len(digits := text[len(label) :])) < len(columns):
                is_split = read_line(strength[:, columns[-count, 0] :])[0] == digits
                if is_split and self._name(line[-count:], digits):
                    self._labels[line[:-count]] = label
        self._lines[line] = text if confidence > _MIN_CONFIDENCE else ""

    def _name(self, line: tuple[Glyph, ...], characters: str) -> bool:
        """Remember a character for each glyph, if they agree in number and with what is known."""
        glyphs = [glyph for glyph in line if glyph != _WIDE_GAP]
        named = list(zip(glyphs, characters, strict=False))
        names = dict(named) | self._glyphs
        if fits := len(glyphs) == len(characters) and all(names[g] == name for g, name in named):
            self._glyphs = names
        return fits

    def _forget(self) -> None:
        self._glyphs = {_WIDE_GAP: " / "}
        self._labels: dict[tuple[Glyph, ...], str] = {(): ""}
        self._lines: dict[tuple[Glyph, ...], str] = {}


def _glyphs_of(is_ink: Array) -> tuple[Glyph, ...]:
    height, glyphs, end = is_ink.any(axis=1).sum(), [], None
    for left, right in glyph_columns(is_ink):
        glyphs += [_WIDE_GAP] * bool(end and left - end > height)
        glyphs.append((right - left, np.packbits(is_ink[:, left:right]).tobytes()))
        end = right
    return tuple(glyphs)


def split_strip(strip: Image.Image) -> list[Array]:
    """Cut an image of 0 to 9 into digits, each with a column of background on either side."""
    grey, glyphs = np.asarray(strip), []
    shade = background(grey)
    for cell in np.array_split(grey, 10, axis=1):
        if strip.width % 10 or not (columns := np.flatnonzero(ink(cell, shade).any(axis=0))).size:
            raise ValueError("needs `digits` that show 0 to 9 in ten cells of equal width")
        inked = cell[:, columns[0] : columns[-1] + 1]
        glyphs.append(np.pad(inked, ((0, 0), (1, 1)), constant_values=shade))
    return glyphs


class StripReader:
    """Reads a whole number of any colour and spacing by sliding the ten digits along it."""

    def __init__(self, strip: Image.Image) -> None:
        glyphs = split_strip(strip)
        self._widths = [glyph.shape[1] for glyph in glyphs]
        self._patterns = [standardised(glyph.ravel()) for glyph in glyphs]
        self._last_seen: tuple[bytes, str] = (b"", "")

    def read(self, image: Image.Image, *, may_wait: bool) -> str:
        if (pixels := image.tobytes()) != self._last_seen[0]:
            self._last_seen = pixels, self._digits(np.asarray(image.convert("L")))
        return self._last_seen[1]

    def _digits(self, grey: Array) -> str:
        padded = np.pad(grey, ((0, 0), (1, 1)), constant_values=background(grey))
        height, width = padded.shape
        matches = np.zeros((10, width))
        for glyph_width in {w for w in self._widths if w <= width}:
            windows = sliding_window_view(padded, (height, glyph_width))[0]
            windows = standardised(windows.reshape(len(windows), -1))
            for digit in np.flatnonzero(np.equal(self._widths, glyph_width)):
                matches[digit, : len(windows)] = np.abs(windows @ self._patterns[digit])
        found: dict[int, int] = {}
        is_taken = np.zeros(width, bool)
        for digit, x in sorted(np.argwhere(matches > _MIN_MATCH), key=lambda at: -matches[*at]):
            inked = slice(x + 1, x + self._widths[digit] - 1)
            if is_taken[inked].mean() <= _MAX_OVERLAP:
                is_taken[inked], found[x] = True, digit
        has_a_gap = (np.diff(np.flatnonzero(is_taken)) > max(self._widths)).any()
        if has_a_gap or len(found) > _MAX_DIGITS:
            return ""
        return "".join(str(found[x]) for x in sorted(found))


class ScoreReader:
    """Reads the score of one frame after another."""

    def __init__(self, strip: Image.Image | None = None, color: Color | None = None) -> None:
        self._reader = StripReader(strip) if strip else OcrReader(color)
        self._labels: Counter[str] = Counter()
        self.reset()

    def reset(self) -> None:
        """Prepare for a new game, whose score may have fewer digits."""
        self._length = self._shorter_readings = 0

    def read(
        self, image: Image.Image, *, may_wait: bool = True, is_last: bool = False
    ) -> float | None:
        """Return the number, or None if there is none or one of its digits seems to be covered.

        A game's last frame often has another number in the score's place, such as the record.
        """
        text = self._reader.read(image, may_wait=may_wait)
        if not text or (number := number_in(text)) is None:
            return None
        label = re.sub(r"[\W\d]", "", _NUMBER_OR_LOOKALIKE.sub("", text)).lower()
        self._labels[label] += not is_last
        usual = self._labels.most_common(1)[0][0]
        if SequenceMatcher(None, label, usual).ratio() < (1 if is_last else _SAME_LABEL):
            return None
        length = sum(map(str.isdigit, text))
        self._shorter_readings = self._shorter_readings + 1 if length < self._length else 0
        if 0 < self._shorter_readings < (2 if is_last else _READINGS_TO_ACCEPT_FEWER_DIGITS):
            return None
        self._length = length
        return number
