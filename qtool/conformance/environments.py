"""The conformance checks of an environment."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import SkipTest

import numpy as np
import psutil

from qtool.acting.actor import Actor
from qtool.acting.environments import make_environment
from qtool.acting.rollout import Rollout
from qtool.conformance.check import are_equal, expect, expect_array
from qtool.conformance.harness import Harness, PluginUnderTest, expect_metrics
from qtool.plugin import Array, Observations, Progress, Spaces, State, Steps, View
from qtool.runs.state_store import StateStore

_ROUNDS, _MOST_ROUNDS = 100, 5000
_STEPS_IN_REAL_TIME, _MOST_SECONDS = 30, 90
_LONGEST_STEP_SECONDS = 1.5  # the contract's second, and some more for a busy machine
_FIELDS = {
    "copies": "int",
    "first": "bool",
    "actions": "int",
    "rewards": "float",
    "learning_rewards": "float",
    "terminal": "bool",
    "episode_over": "bool",
}


class _Playing(Harness):
    source_of_randomness = "a generator for each environment, made in `reset` from its seed"

    def __init__(self, subject: PluginUnderTest) -> None:
        env, self.is_real_time = subject.recipe().env, subject.plugin.is_real_time
        risks = subject.plugin.risks(env.options) if self.is_real_time else []
        if risks and not subject.is_trusted:
            raise SkipTest(f"It would {', '.join(risks)}. Allow that with --trust.")
        self.environment = make_environment(env)
        self.copies = np.arange(self.environment.setup.count)
        self.begin()

    def begin(self) -> None:
        self.environment.reset((self.copies + 11).tolist())
        self._rng, self._steps = np.random.default_rng(0), 0

    def _actor(self) -> Actor:
        return Actor.random(self.environment.spaces, self._rng, count=len(self.copies))

    def step(self, view: View) -> Steps:
        """Step without the rollout's checks, so that the kit's own can name the fix."""
        steps = self.environment.step(self._actor().act(view) if len(view.copies) else view.copies)
        self._steps += len(steps.copies)
        return steps

    def rounds(self, count: int) -> Iterator[bool]:
        """Yield for each round whether enough was played. In real time, many have no step."""
        self._steps, deadline = 0, time.monotonic() + _MOST_SECONDS
        if not self.is_real_time:
            yield from (played >= _ROUNDS for played in range(count))
        while self.is_real_time and time.monotonic() < deadline:
            if (is_enough := self._steps >= _STEPS_IN_REAL_TIME) and count == _ROUNDS:
                return
            yield is_enough
        expect(
            self._steps,
            f"No step was finished in {_MOST_SECONDS} seconds",
            "Start the game in `observe`, and return its steps from `step`",
        )

    def play(self, steps: int) -> list[Any]:
        rollout = Rollout(self.environment, self._actor())
        return [_snapshot(rollout.step()[0]) for _ in range(steps // len(self.copies))]

    def get_state(self) -> State:
        return {"own": self.environment.get_state(), "rng": self._rng.bit_generator.state}

    def set_state(self, state: State) -> None:
        self.environment.observe(self.copies)  # as a run does when it is built
        self.environment.set_state(state["own"])
        self._rng.bit_generator.state = state["rng"]

    def close(self) -> None:
        self.environment.close()


def shapes(subject: PluginUnderTest) -> None:
    with closing(_Playing(subject)) as play:
        environment = play.environment
        spaces: Any = getattr(environment, "spaces", None)
        expect(isinstance(spaces, Spaces), "It has no `spaces`", "Set them in the constructor")
        for copies in chain((play.copies for _ in play.rounds(_ROUNDS)), [play.copies[-1:]] * 3):
            view = environment.observe(copies)
            rows = len(view.copies)
            expect_array(view.copies, "`copies` of a view", (rows,), "int")
            expect(
                (rows or play.is_real_time) and set(view.copies.tolist()) <= set(copies.tolist()),
                f"Asked for the environments {copies}, `observe` gave {view.copies}",
                "Give only those asked for: an evaluation leaves some out",
            )
            expect_array(view.first, "`first` of a view", (rows,), "bool")
            _expect_frames(view.observations, "the view", rows, spaces)
            steps = play.step(view)
            rows = len(steps.copies)
            for name, kind in _FIELDS.items():
                expect_array(getattr(steps, name), f"`{name}` of the steps", (rows,), kind)
            _expect_frames(steps.observations, "`observations`", rows, spaces)
            _expect_frames(steps.next_observations, "`next_observations`", rows, spaces)
            expect(
                len(steps.infos) == rows,
                "`infos` has another length",
                "Give a dict per environment",
            )
        expect_metrics(environment, Progress())


def _expect_frames(observations: Observations, place: str, rows: int, spaces: Spaces) -> None:
    for leaf in spaces.leaves:
        frames: Any = observations.frames.get(leaf.name)
        expect_array(frames, f"`{leaf.name}` of {place}", (rows, *leaf.shape), leaf.dtype)


def episodes(subject: PluginUnderTest) -> None:
    """Check that each step continues the previous one, or begins an episode."""
    with closing(_Playing(subject)) as play:
        following: dict[int, Any] = {}
        beginnings = 0
        for is_enough in play.rounds(_MOST_ROUNDS):
            if is_enough and beginnings > len(play.copies):
                return
            seen = asdict(play.environment.observe(play.copies))
            view = play.environment.observe(play.copies)
            if play.is_real_time and len(view.copies) > len(seen["copies"]):
                seen = asdict(view)  # another game has become ready meanwhile
            expect(
                are_equal(seen, asdict(view)),
                "Observing twice gives two different views",
                "Let `observe` change only an environment whose episode is over",
            )
            steps = play.step(view)
            expect(
                are_equal(seen, asdict(view)),
                "A step changes the arrays of the view before it",
                "Give copies of arrays that you go on writing to",
            )
            beginnings += int(steps.first.sum())
            for row, copy in enumerate(steps.copies.tolist()):
                expect(
                    steps.first[row] == (copy not in following),
                    "`first` is not true for just the step after a reset or an episode's end",
                    "Begin the next episode in `observe`, and mark its first step",
                )
                expect(
                    steps.first[row] or are_equal(_row(steps.observations, row), following[copy]),
                    "A step's observation is not the `next_observations` of the step before",
                    "Give what the action was chosen on, and what came of it",
                )
                following[copy] = _row(steps.next_observations, row)
                if steps.episode_over[row]:
                    del following[copy]
    limit = f"{_MOST_SECONDS} seconds" if play.is_real_time else f"{_MOST_ROUNDS:,} steps"
    raise SkipTest(f"No episode ended in {limit}. Give `examples` with shorter ones.")


def _row(observations: Observations, row: int) -> dict[str, Array]:
    return {name: frames[row].copy() for name, frames in observations.frames.items()}


def masks(subject: PluginUnderTest) -> None:
    with closing(_Playing(subject)) as play:
        is_masked = play.environment.observe(play.copies).observations.masks is not None
        for _ in range(_ROUNDS):
            view = play.environment.observe(play.copies)
            _expect_masks(view.observations, np.zeros(len(view.copies), bool), play, is_masked)
            steps = play.step(view)
            _expect_masks(steps.observations, np.zeros_like(steps.terminal), play, is_masked)
            _expect_masks(steps.next_observations, steps.terminal, play, is_masked)


def _expect_masks(given: Observations, terminal: Array, play: _Playing, is_masked: bool) -> None:
    expect(
        (given.masks is not None) == is_masked,
        "Some observations have masks, and others none",
        "Give them with all observations, or with none",
    )
    if given.masks is not None:
        shape = len(terminal), play.environment.spaces.actions.count
        expect_array(given.masks, "`masks`", shape, "bool")
        expect(
            (given.masks.any(axis=1) | terminal).all(),
            "A mask allows no action, in a state that is not terminal",
            "Allow an action that waits, or end the episode",
        )


def seeding(subject: PluginUnderTest) -> None:
    _Playing.seeding(subject)
    with closing(_Playing(subject)) as play:
        first = play.play(_ROUNDS)
        play.begin()
        expect(
            are_equal(first, play.play(_ROUNDS)),
            "A second `reset` with the same seeds gives other episodes",
            f"Drop the open episodes there, and draw from {_Playing.source_of_randomness}",
        )


def real_time(subject: PluginUnderTest) -> None:
    """Check what the contract asks only of an environment that keeps running between steps."""
    others = set(psutil.Process().children(recursive=True))

    def started() -> list[psutil.Process]:
        return [child for child in psutil.Process().children(recursive=True) if child not in others]

    with closing(_Playing(subject)) as play:
        environment = play.environment
        expect(
            not started(),
            "It starts a process before `observe`",
            "Start the game there, because `qtool check` makes the environment without playing",
        )
        for _ in play.rounds(_ROUNDS):
            view, began = environment.observe(play.copies), time.monotonic()
            steps = play.step(view)
            expect(
                (seconds := time.monotonic() - began) < _LONGEST_STEP_SECONDS,
                f"`step` took {seconds:.1f} seconds, in which no other game could be played",
                "Return within a second, without the environments that are still busy",
            )
            expect(
                view.observations.masks is None and steps.next_observations.masks is None,
                "It has action masks, which qtool does not look for in real time",
                "Let an illegal action do nothing",
            )
    expect(not started(), "A process is still running after `close`", "End it, and wait for it")
    # A run closes its games before the last evaluation, and is saved after that.
    expect_metrics(environment, Progress())
    with TemporaryDirectory() as folder, closing(_Playing(subject)) as resumed:
        (store := StateStore(Path(folder))).save({"own": environment.get_state()})
        state = store.fill(store.outline(), {"own": resumed.environment.get_state()})
        resumed.environment.set_state(state["own"])
    environment.close()


def _snapshot(steps: Steps) -> dict[str, Any]:
    return asdict(replace(steps, infos=[]))  # an `info` may tell the time


CHECKS = (shapes, episodes, masks, seeding, _Playing.resume)
REAL_TIME_CHECKS = (shapes, episodes, real_time)
