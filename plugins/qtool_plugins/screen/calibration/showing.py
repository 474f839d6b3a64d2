"""Records a person who plays the game, and sorts what they press into controls and menu moves."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter

from qtool_plugins.screen.calibration.recording import CLICK, POINT, TICK_SECONDS, Recording
from qtool_plugins.screen.game import Game, GameExited
from qtool_plugins.screen.listening import EventSource
from qtool_plugins.screen.moves import KEYS, Box
from qtool_plugins.screen.player import RunConnection
from qtool_plugins.screen.session import GameSession

NOBODY_SECONDS, _IDLE_SECONDS, _AWAY_SECONDS, _LONGEST_SECONDS = 20, 10, 1.5, 180
_USES_OF_A_CONTROL = 3
_MENU_KEYS = "enter", "esc", "r", "p", "n", "y", "f2"
"""These add up over several rounds, so they are controls only if they are used a lot."""
_LONGEST_WAIT_SECONDS = 3
# Alt and the system's key switch windows, and the keys of one side have a name without it too.
_HEARD = [
    key
    for key in KEYS
    if not key.startswith(("alt", "win", "command", "option", "tab"))
    and key.removesuffix("left").removesuffix("right") not in {"shift", "ctrl"} - {key}
]


@dataclass(frozen=True)
class Event:
    seconds: float
    name: str
    place: tuple[int, int] = (0, 0)

    @property
    def move(self) -> str:
        return "click {} {}".format(*self.place) if self.name == CLICK else self.name


@dataclass
class Shown:
    """What a person's play says about the game."""

    recording: Recording = field(default_factory=Recording)
    controls: list[str] = field(default_factory=list)
    """The inputs that they played with."""
    start: list[str] = field(default_factory=list)
    restart: list[str] = field(default_factory=list)
    clicks: list[tuple[int, int]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Keys that were pressed, and are in none of the above."""


class _Events(EventSource):
    keys = _HEARD

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._down: set[str] = set()
        self._heard: list[Event] = []

    def hear_a_key(self, name: str | None, is_down: bool) -> None:
        if name and name not in _HEARD:
            name = name.removesuffix("left").removesuffix("right")
        with self._lock:
            if is_down and name and name in _HEARD and name not in self._down:
                self._heard.append(Event(perf_counter(), name))
            (self._down.add if is_down else self._down.discard)(name or "")

    def hear_a_click(self, button: str | None, x: int, y: int, is_down: bool) -> None:
        with self._lock:
            self._heard += [Event(perf_counter(), CLICK, (x, y))] * (is_down and button == "left")

    def take(self, region: Box) -> list[Event]:
        """Return the events since the last call, without clicks outside the game."""
        with self._lock:
            heard, self._heard = self._heard, []
        moved = [
            Event(e.seconds, CLICK, (e.place[0] - region[0], e.place[1] - region[1]))
            if e.name == CLICK
            else e
            for e in heard
        ]
        return [e for e in moved if 0 <= e.place[0] < region[2] and 0 <= e.place[1] < region[3]]


@dataclass(frozen=True)
class ShowingJob:
    """Records until the person leaves the game's window, or stops playing."""

    game: Game

    def play(self, session: GameSession, run: RunConnection) -> None:
        (source := _Events()).start(session.device)
        session.count_down()
        recording, events, launches = Recording(), [], [perf_counter()]
        began = active_at = focused_at = perf_counter()
        pointer, had_focus, pointer_moves = session.device.pointer(), False, 0
        while (now := perf_counter()) < began + _LONGEST_SECONDS:
            try:
                has_focus, heard = session.has_focus(), source.take(self.game.region)
                if has_focus:
                    recording.add(session.grab(), now, -len(launches))
                if has_focus and had_focus:  # else they may be meant for another window
                    events += heard
                    has_moved = pointer != (pointer := session.device.pointer())
                    pointer_moves += has_moved
                    active_at = now if heard or has_moved else active_at
                had_focus, focused_at = has_focus, now if has_focus else focused_at
            except GameExited:
                if not (self.game.can_launch and recording.frames):
                    raise
                if len(launches) == 2 and events:
                    break
                session.perform(["launch"])
                launches.append(focused_at := perf_counter())
            has_played = bool(events) or pointer_moves * TICK_SECONDS > _IDLE_SECONDS / 2
            if now - active_at > (_IDLE_SECONDS if has_played else NOBODY_SECONDS):
                break
            if has_played and now - focused_at > _AWAY_SECONDS:
                break
            run.sleep(now + TICK_SECONDS - perf_counter())
        uses_the_pointer = pointer_moves > len(recording.frames) / 4
        run.send(sort_out(recording, events, launches, uses_the_pointer=uses_the_pointer))


def sort_out(
    recording: Recording, events: list[Event], launches: list[float], *, uses_the_pointer: bool
) -> Shown:
    """Tell controls, which are used often, from the moves that start a game, which are not."""
    counts = Counter(event.name for event in events)
    controls = [
        name
        for name, count in counts.items()
        if count >= _USES_OF_A_CONTROL and (name not in _MENU_KEYS or count > len(events) / 4)
    ]
    controls += [name for name in ("left", "right", "up", "down") if 0 < counts[name] < 3]
    shown = Shown(recording, controls + [POINT] * uses_the_pointer)
    shown.clicks = [event.place for event in events if event.name == CLICK]
    sequences = _menu_sequences(events, controls)
    second_launch = launches[1] if launches[1:] else float("inf")
    if sequences and events.index(sequences[0][0]) < _USES_OF_A_CONTROL:
        opening = [event for event in events if event.seconds <= sequences[0][-1].seconds]
        shown.start = _moves(opening, launches[0])
        for frame in recording.frames:
            frame.phase = "menu" if frame.seconds < opening[-1].seconds + 0.3 else frame.phase
        del sequences[0]
    # A restart has play after it, unlike a key that quits.
    for sequence in (s for s in sequences if s[-1] != events[-1] and s[-1].seconds < second_launch):
        shown.restart = shown.restart or _moves(sequence, sequence[0].seconds)
        for frame in recording.frames:
            if frame.seconds > sequence[0].seconds:
                frame.game -= len(launches)
                frame.phase = "menu" if frame.seconds < sequence[-1].seconds + 0.3 else frame.phase
            elif frame.seconds > sequence[0].seconds - 0.3:
                frame.phase = "over"
    used = {*controls, *(move.split()[0] for move in shown.start + shown.restart)}
    shown.left_out = [name for name in counts if name not in used]
    return shown


def _menu_sequences(events: list[Event], controls: list[str]) -> list[list[Event]]:
    sequences: list[list[Event]] = [[]]
    for event in events:
        if event.name not in controls:
            sequences[-1].append(event)
        elif sequences[-1]:
            sequences.append([])
    return list(filter(None, sequences))


def _moves(events: list[Event], since: float) -> list[str]:
    moves = []
    for event in events:
        wait, since = min(event.seconds - since, _LONGEST_WAIT_SECONDS), event.seconds
        moves += [f"wait {wait:.1f}"] * (wait > 0.1) + [event.move]
    return moves[-32:]
