"""The `screen` environment: a player's process for each copy, heard as each has news."""

import queue
import sys
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from qtool.plugin import (
    Actions,
    Array,
    Environment,
    EnvironmentSetup,
    InputError,
    Leaf,
    Metric,
    Observations,
    Progress,
    QtoolWarning,
    RunError,
    Spaces,
    State,
    Steps,
    View,
)
from qtool_plugins.screen.game import Game, Lost
from qtool_plugins.screen.messages import NEXT_GAME, Job, Sight
from qtool_plugins.screen.options import Reward, ScreenOptions
from qtool_plugins.screen.seat import Seat

_QUIET_SECONDS = 0.25
_MOST_CRASHES_IN_A_ROW = 3
_MOST_COPIES = 64
_MOST_LATE_SHARE = 0.01

Step = tuple[Seat, Sight, Sight]


class Screen(Environment):
    """Any desktop game, through its pixels and real key presses."""

    Options: ClassVar[Any] = ScreenOptions
    is_real_time = True
    glossary = {
        "game_rate": Metric(
            help="Each game's steps per second, over the latest 500 steps.", is_headline=True
        ),
        "late_share": Metric(
            help="The share of all steps that were late.",
            label="steps/s in each game, {} late",
            format=".2%",
            beside="game_rate",
            is_headline=True,
        ),
        "game_crashes": Metric(help="Games that had to be launched again."),
    }
    examples: ClassVar[Any] = ({"actions": ["nothing", "up"]},)

    @classmethod
    def game(cls, options: Any) -> Game:
        return Game(options)

    @classmethod
    def risks(cls, options: Any) -> list[str]:
        return cls.game(options).risks()

    @classmethod
    def preprocessing(cls, options: Any) -> list[str]:
        rules = cls.game(options).options
        crop = [f"a crop to {list(rules.crop)}"] if rules.crop else []
        colours = [] if rules.color else ["turning grey"]
        filters = [f"the filter {name}" for name in rules.filters]
        return [*crop, *colours, *filters, "shrinking to {} by {}".format(*rules.size)]

    @classmethod
    def most_copies(cls, options: Any) -> int:
        return 1 if cls.game(options).options.is_visible else _MOST_COPIES

    def __init__(self, options: Any, setup: EnvironmentSetup) -> None:
        if setup.render_mode == "human":
            _check_that_it_can_be_shown(self.game(options))
            options = options.model_copy(update={"visible": True})
        super().__init__(options, setup)
        self._game = self.game(options)
        self._game.check()
        self._rules = rules = self._game.options
        shape = (*rules.size[::-1], *[3] * rules.color)
        self._leaf = Leaf(path=(), shape=shape, dtype="uint8", low=0, high=255)
        actions = Actions(sizes=(len(rules.actions),), starts=(0,))
        self.spaces = Spaces(leaves=(self._leaf,), actions=actions)
        self.max_episode_steps = rules.max_episode_steps
        self.frames_per_second = rules.steps_per_second
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._seats: dict[int, Seat] = {}
        self._leaving: list[Seat] = []
        self._viewed: list[Seat] = []
        self._picture: Array | None = None
        self._has_played = self._has_ended_an_episode = self._is_proven = False
        self._crashes_in_a_row = [0] * setup.count
        self._counts = {"steps": 0, "late_steps": 0, "crashes": 0}
        self._late_steps_let_pass = 10  # a few at first, then those already warned of
        self._step_seconds: deque[float] = deque(maxlen=500)

    def reset(self, seeds: Sequence[int]) -> None:
        self.close()

    def observe(self, copies: Array) -> View:
        self._viewed = [seat for seat in map(self._seat, copies.tolist()) if seat.is_waiting]
        sights = [seat.sight for seat in self._viewed if seat.sight]
        return View(
            copies=np.array([seat.copy for seat in self._viewed], int),
            observations=self._observations(sights),
            first=np.array([sight.is_first for sight in sights], bool),
        )

    def _seat(self, copy: int) -> Seat:
        """With a game on, or on its way."""
        if (seat := self._seats.get(copy)) is None:
            job = Job(
                game=self._game,
                sends_pictures=copy == 0 and self.setup.render_mode == "rgb_array",
                follows_a_crash=self._crashes_in_a_row[copy] > 0,
                is_proven=self._is_proven,
            )
            seat = self._seats[copy] = Seat(copy, job, self._news)
        elif seat.is_waiting and seat.sight and (seat.sight.is_over or seat.sight.is_cut_off):
            seat.answer(NEXT_GAME)
        return seat

    def step(self, actions: Array) -> Steps:
        for seat, action in zip(self._viewed, actions.tolist(), strict=True):
            seat.answer(action)
        self._viewed = []
        steps: list[Step] = []
        with suppress(queue.Empty):
            news = self._news.get(timeout=_QUIET_SECONDS)
            while True:
                steps += self._hear(*news)
                news = self._news.get_nowait()
        return self._as_steps(steps)

    def _hear(self, seat: Seat, message: Sight | str | Exception) -> list[Step]:
        if self._seats.get(seat.copy) is not seat:
            return []
        if isinstance(message, str):
            print(message, file=sys.stderr)
            return []
        if isinstance(message, Exception):
            self._recover(seat, message)
            return []
        before, seat.sight, seat.is_waiting = seat.sight, message, True
        self._picture = self._picture if message.picture is None else message.picture
        self._is_proven |= message.is_cut_off or (message.is_first and before is not None)
        if message.is_first or before is None:
            return []
        self._count(seat, message)
        return [(seat, before, message)]

    def _count(self, seat: Seat, sight: Sight) -> None:
        self._has_played = True
        self._counts["steps"] += 1
        self._counts["late_steps"] += sight.was_late
        self._step_seconds.append(sight.seconds)
        if sight.is_cut_off and self._rules.game_over and not self._has_ended_an_episode:
            warnings.warn(
                f"The game has not been seen to end in {self.max_episode_steps:,} steps, and is "
                "cut off. If it did end, check env.game_over with `qtool screen preview`.",
                QtoolWarning,
                stacklevel=1,
            )
        if sight.is_over or sight.is_cut_off:
            self._has_ended_an_episode = True
            self._crashes_in_a_row[seat.copy] = 0
        if sight.is_cut_off and self._game.can_launch:
            self._dismiss(seat)

    def _recover(self, seat: Seat, error: Exception) -> None:
        """The open episode is dropped, and the game is launched again when it is next observed."""
        self._dismiss(seat)
        if not (isinstance(error, Lost) and self._game.can_launch and self._has_played):
            raise error
        self._counts["crashes"] += 1
        self._crashes_in_a_row[seat.copy] += 1
        if (crashes := self._crashes_in_a_row[seat.copy]) > _MOST_CRASHES_IN_A_ROW:
            raise RunError(f"{error} That makes {crashes} times without a finished game.")
        notice = f"{error} It is launched again (crash {self._counts['crashes']})."
        warnings.warn(notice, QtoolWarning, stacklevel=1)

    def _dismiss(self, seat: Seat) -> None:
        self._seats.pop(seat.copy).dismiss()
        self._leaving = [seat, *(other for other in self._leaving if not other.has_left)]

    def _as_steps(self, steps: list[Step]) -> Steps:
        seats, earlier, sights = zip(*steps, strict=True) if steps else ((), (), ())
        is_over = np.array([sight.is_over for sight in sights], bool)
        points = np.array([sight.points for sight in sights], float)

        def rewards(reward: Reward) -> Array:
            return np.where(is_over, reward.end, reward.step) + reward.score * points

        return Steps(
            copies=np.array([seat.copy for seat in seats], int),
            first=np.array([sight.is_first for sight in earlier], bool),
            observations=self._observations(earlier),
            actions=np.array([seat.action for seat in seats], int),
            rewards=rewards(self._rules.reward),
            learning_rewards=rewards(self._rules.learning_reward or self._rules.reward),
            next_observations=self._observations(sights),
            terminal=is_over,
            episode_over=is_over | np.array([sight.is_cut_off for sight in sights], bool),
            infos=[{} if sight.score is None else {"score": sight.score} for sight in sights],
        )

    def _observations(self, sights: Sequence[Sight]) -> Observations:
        frames = np.array([sight.observation for sight in sights], np.uint8)
        return Observations(frames={self._leaf.name: frames.reshape(-1, *self._leaf.shape)})

    def render(self) -> Array | None:
        return self._picture

    def close(self) -> None:
        for seat in list(self._seats.values()):
            self._dismiss(seat)
        while self._leaving:
            self._leaving.pop().wait()
        steps, late = self._counts["steps"], self._counts["late_steps"]
        if late > max(_MOST_LATE_SHARE * steps, self._late_steps_let_pass):
            self._late_steps_let_pass = late
            warnings.warn(
                f"{late / steps:.1%} of the steps were late, which costs points. Close other "
                "programs, or lower env.count.",
                QtoolWarning,
                stacklevel=1,
            )

    def metrics(self, progress: Progress) -> dict[str, float]:
        counts, seconds = self._counts, self._step_seconds
        return {
            "game_rate": len(seconds) / sum(seconds) if seconds else 0.0,
            "late_share": counts["late_steps"] / max(counts["steps"], 1),
            "game_crashes": counts["crashes"],
        }

    def get_state(self) -> State:
        return dict(self._counts)

    def set_state(self, state: State) -> None:
        self._counts = dict(state)
        warnings.warn(
            "A game on the screen cannot be put back as it was, so new games begin.",
            QtoolWarning,
            stacklevel=1,
        )


def _check_that_it_can_be_shown(game: Game) -> None:
    if not (game.options.is_visible or game.finds_its_window):
        raise InputError(
            "This game's places are those of a private display, so --render cannot find it on the "
            "desktop. Use --video FILE, or set env.visible = true and the game's env.region there."
        )
