"""What a run and its players tell each other."""

from dataclasses import dataclass

from qtool.plugin import Array
from qtool_plugins.screen.game import Game

NEXT_GAME = -1
"""Sent in an action's place, after an episode."""


@dataclass(frozen=True, kw_only=True)
class Job:
    game: Game
    sends_pictures: bool
    follows_a_crash: bool
    is_proven: bool
    """The run has already come from one episode to the next."""


@dataclass(frozen=True, kw_only=True)
class Sight:
    """What a player sees when an episode begins, and after each step. It may also send a line for
    the user, or the error that ends it."""

    observation: Array
    picture: Array | None
    is_first: bool = False
    is_over: bool = False
    is_cut_off: bool = False
    score: int | None = None
    points: int = 0
    """What the score has gained in the step."""
    seconds: float = 0.0
    """Since the sight before."""
    was_late: bool = False
    """The step's keys went down over half a step after their time."""
