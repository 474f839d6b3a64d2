"""The `screen` environment kind, which runs one player process per parallel environment."""

import math
import queue
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PureWindowsPath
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
    RunError,
    Spaces,
    State,
    Steps,
    View,
    warn,
)
from qtool_plugins.screen.game import Game, GameLost
from qtool_plugins.screen.moves import read_seconds
from qtool_plugins.screen.options import Reward, ScreenOptions
from qtool_plugins.screen.player import NEXT_GAME, Job, PlayerHandle, Snapshot

_POLL_SECONDS = 0.25
_MAX_CRASHES_IN_A_ROW = 3
_MAX_GAMES = 64
_MAX_LATE_SHARE = 0.01
_FEW_COMBINATIONS, _MOST_COMBINATIONS = 64, 4096

Step = tuple[PlayerHandle, Snapshot, Snapshot]


def _actions_of(settings: ScreenOptions) -> Actions:
    sizes = tuple(map(len, settings.choices))
    if len(sizes) == 1:
        return Actions(sizes=sizes, starts=(0,))
    combinations, is_factored = math.prod(sizes), settings.factored
    if is_factored is False and combinations > _MOST_COMBINATIONS:
        raise InputError(
            f"env.actions has {combinations:,} combinations, and the limit for a single head is "
            f"{_MOST_COMBINATIONS:,}. Set env.factored = true."
        )
    return Actions(
        sizes=sizes,
        starts=(0,) * len(sizes),
        shape=(len(sizes),),
        is_factored=combinations > _FEW_COMBINATIONS if is_factored is None else is_factored,
    )


class Screen(Environment):
    """Any desktop game, played through screen capture and real key presses."""

    Options: ClassVar[Any] = ScreenOptions
    is_real_time = True
    supported_features = ("factored_actions", "watching")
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
        "game_crashes": Metric(help="How many times a game had to be launched again."),
    }
    examples: ClassVar[Any] = (
        {
            "launch": [sys.executable, "-m", "tkinter"],  # a window that comes with Python
            "actions": [["nothing", "a"], ["nothing", "move to grid 2 2"]],
            "game_over": "after 1 second",
            "env.count": 2,
        },
    )

    @classmethod
    def task_name(cls, table: Mapping[str, Any]) -> str:
        """Name the game, and what its returns count and for how long, where the table says so."""
        if launch := table.get("launch"):
            folder = "/".join(PureWindowsPath(launch["folder"]).parts[-2:])
            game = f"{' '.join(launch['command'])} in {folder}"
        elif place := table.get("window") or table.get("region"):
            game = f"the game at {place}"
        else:
            game = super().task_name(table)
        rewards = [f"{name} {value:g}" for name, value in table.get("reward", {}).items() if value]
        word, *time = str(table.get("game_over")).split()
        length = f", for {read_seconds(time):g} seconds" if word == "after" else ""
        return game + length + f" (reward: {', '.join(rewards)})" * bool(rewards)

    @classmethod
    def game(cls, options: Any) -> Game:
        return Game(options)

    @classmethod
    def risks(cls, options: Any) -> list[str]:
        return cls.game(options).risks()

    @classmethod
    def preprocessing(cls, options: Any) -> list[str]:
        settings = cls.game(options).options
        crop = [f"a crop to {list(settings.crop)}"] if settings.crop else []
        colours = [] if settings.color else ["turning grey"]
        filters = [f"the filter {name}" for name in settings.filters]
        following = ["following the player"] if settings.follow else []
        return [
            *following,
            *crop,
            *colours,
            *filters,
            "shrinking to {} by {}".format(*settings.size),
        ]

    @classmethod
    def most_copies(cls, options: Any) -> int:
        return 1 if cls.game(options).options.is_visible else _MAX_GAMES

    def __init__(self, options: Any, setup: EnvironmentSetup) -> None:
        super().__init__(options, setup)
        self._game = self.game(options)
        self._game.is_watched = setup.purpose == "watching"
        if setup.render_mode == "human" or self._game.is_watched:
            self._game.move_to_the_desktop()
        self._game.check()
        self._settings = settings = self._game.options
        shape = (*settings.size[::-1], *[3] * settings.color)
        self._leaf = Leaf(path=(), shape=shape, dtype="uint8", low=0, high=255)
        self.spaces = Spaces(leaves=(self._leaf,), actions=_actions_of(settings))
        self.max_episode_steps = settings.max_episode_steps
        self.frames_per_second = settings.steps_per_second
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._players: dict[int, PlayerHandle] = {}
        self._stopping: list[PlayerHandle] = []
        self._viewed: list[PlayerHandle] = []
        self._image: Array | None = None
        self._has_played = self._has_ended_an_episode = self._has_restarted = False
        self._crashes_in_a_row = [0] * setup.count
        self._counts = {"steps": 0, "late_steps": 0, "crashes": 0}
        self._late_steps_tolerated = 10  # a few at first, then those already warned of
        self._step_seconds: deque[float] = deque(maxlen=500)

    def reset(self, seeds: Sequence[int]) -> None:
        self.close()

    def observe(self, copies: Array) -> View:
        self._viewed = [p for p in map(self._player, copies.tolist()) if p.is_waiting]
        snapshots = [player.snapshot for player in self._viewed if player.snapshot]
        return View(
            copies=np.array([player.copy for player in self._viewed], int),
            observations=self._observations(snapshots),
            first=np.array([snapshot.is_first for snapshot in snapshots], bool),
        )

    def _player(self, copy: int) -> PlayerHandle:
        """Return an environment's player, starting it or its next episode if needed."""
        if (player := self._players.get(copy)) is None:
            job = Job(
                game=self._game,
                sends_images=copy == 0 and self.setup.render_mode == "rgb_array",
                follows_a_crash=self._crashes_in_a_row[copy] > 0,
                has_restarted=self._has_restarted,
            )
            player = self._players[copy] = PlayerHandle(copy, job, self._messages)
        elif player.is_waiting and player.snapshot and player.snapshot.ends_episode:
            player.answer(NEXT_GAME)
        return player

    def step(self, actions: Array) -> Steps:
        space = self.spaces.actions
        for player, action in zip(self._viewed, actions, strict=True):
            choices = action if space.is_factored else np.unravel_index(action, space.sizes)
            player.answer(list(map(int, choices)))
        self._viewed = []
        steps: list[Step] = []
        with suppress(queue.Empty):
            received = self._messages.get(timeout=_POLL_SECONDS)
            while True:
                steps += self._handle(*received)
                received = self._messages.get_nowait()
        return self._as_steps(steps)

    def _handle(self, player: PlayerHandle, message: Snapshot | str | Exception) -> Iterator[Step]:
        if self._players.get(player.copy) is not player:
            return
        if isinstance(message, str):
            print(message, file=sys.stderr)
        elif isinstance(message, Exception):
            self._recover(player, message)
        else:
            before, player.snapshot, player.is_waiting = player.snapshot, message, True
            self._image = self._image if message.image is None else message.image
            self._has_restarted |= message.is_truncated or (message.is_first and before is not None)
            if before is not None and not message.is_first:
                self._count(player, message)
                yield player, before, message

    def _count(self, player: PlayerHandle, snapshot: Snapshot) -> None:
        self._has_played = True
        self._counts["steps"] += 1
        self._counts["late_steps"] += snapshot.was_late
        self._step_seconds.append(snapshot.seconds)
        if snapshot.is_truncated and self._settings.game_over and not self._has_ended_an_episode:
            warn(
                f"The game has not been seen to end in {self.max_episode_steps:,} steps, and is "
                "truncated. If it did end, check env.game_over with `qtool screen preview`."
            )
        reward = self._settings.learning_reward or self._settings.reward
        if snapshot.is_out_of_time and not (reward.score or self._has_ended_an_episode):
            warn(
                "The game ran for its fixed length, and no points are rewarded. Unless it can be "
                "lost sooner, the agent has nothing to learn from. Set env.score and env.reward."
            )
        if snapshot.ends_episode:
            self._has_ended_an_episode = True
            self._crashes_in_a_row[player.copy] = 0
        if snapshot.is_truncated and self._game.can_launch:
            self._stop(player)

    def _recover(self, player: PlayerHandle, error: Exception) -> None:
        """Drop the open episode, so that the next `observe` launches the game again, or raise."""
        self._stop(player)
        if not (isinstance(error, GameLost) and self._game.can_launch and self._has_played):
            raise error
        self._counts["crashes"] += 1
        self._crashes_in_a_row[player.copy] += 1
        if (crashes := self._crashes_in_a_row[player.copy]) > _MAX_CRASHES_IN_A_ROW:
            raise RunError(f"{error} That makes {crashes} times without a finished game.")
        warn(f"{error} It is launched again (crash {self._counts['crashes']}).")

    def _stop(self, player: PlayerHandle) -> None:
        self._players.pop(player.copy).stop()
        self._stopping = [player, *(other for other in self._stopping if not other.has_exited)]

    def _as_steps(self, steps: list[Step]) -> Steps:
        players, earlier, snapshots = zip(*steps, strict=True) if steps else ((), (), ())
        is_over = np.array([snapshot.is_over for snapshot in snapshots], bool)
        points = np.array([snapshot.points for snapshot in snapshots], float)

        space = self.spaces.actions
        choices = np.array([s.action for s in snapshots], int).reshape(-1, len(space.sizes))
        actions = choices if space.is_factored else np.ravel_multi_index(choices.T, space.sizes)

        def rewards(reward: Reward) -> Array:
            return np.where(is_over, reward.end, reward.step) + reward.score * points

        return Steps(
            copies=np.array([player.copy for player in players], int),
            first=np.array([snapshot.is_first for snapshot in earlier], bool),
            observations=self._observations(earlier),
            actions=np.asarray(actions),
            rewards=rewards(self._settings.reward),
            learning_rewards=rewards(self._settings.learning_reward or self._settings.reward),
            next_observations=self._observations(snapshots),
            terminal=is_over,
            episode_over=np.array([snapshot.ends_episode for snapshot in snapshots], bool),
            infos=[{} if s.score is None else {"score": s.score} for s in snapshots],
        )

    def _observations(self, snapshots: Sequence[Snapshot]) -> Observations:
        frames = np.array([snapshot.observation for snapshot in snapshots], np.uint8)
        return Observations(frames={self._leaf.name: frames.reshape(-1, *self._leaf.shape)})

    def render(self) -> Array | None:
        return self._image

    def close(self) -> None:
        for player in list(self._players.values()):
            self._stop(player)
        while self._stopping:
            self._stopping.pop().wait()
        steps, late = self._counts["steps"], self._counts["late_steps"]
        if late > max(_MAX_LATE_SHARE * steps, self._late_steps_tolerated):
            self._late_steps_tolerated = late
            warn(
                f"{late / steps:.1%} of the steps were late, which costs points. Close other "
                "programs, or lower env.count."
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
        warn("A game on the screen cannot be restored to its saved state, so new games begin.")
