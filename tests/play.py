"""Random play, both as plain records for the oracles and as steps for a ring."""

from dataclasses import dataclass
from itertools import count, islice

import numpy as np
from gymnasium import spaces

from qtool.plugin import Observations, Progress, Setup, Spaces, Steps

SPACES = Spaces.from_gymnasium(spaces.Box(0, np.inf, ()), spaces.Discrete(3))
GAMMA = 0.9


@dataclass
class Step:
    frames: list  # of its episode, up to its own. Each frame is a number that no other has.
    next_frame: int
    action: int
    reward: float
    terminal: bool
    over: bool
    following: "Step | None" = None


def observations(frames):
    frames = np.float32(frames)
    return Observations(frames={"observation": frames}, masks=mask_of(frames))


def mask_of(frames):
    return np.asarray(frames)[..., None] % 3 != np.arange(3)


def random_play(rng, copies):
    """Steps with terminations, time limits, lost lives, dropped episodes and copies that skip."""
    frames, last = count(1), [None] * copies
    while True:
        playing = np.flatnonzero(rng.random(copies) < np.linspace(0.9, 0.4, copies))
        steps = []
        for copy in playing:
            before = last[copy]
            goes_on = before and not before.over and rng.random() > 0.03
            seen = [*before.frames, before.next_frame] if goes_on else [next(frames)]
            terminal, over = rng.random(2) < (0.15, 0.1)
            over |= terminal and rng.random() < 0.6
            legal = (seen[-1] + rng.integers(1, 3)) % 3
            last[copy] = Step(seen, next(frames), legal, rng.normal(), terminal, over)
            if goes_on:
                before.following = last[copy]
            steps.append(last[copy])
        if steps:
            yield steps, to_steps(playing, steps)


def to_steps(copies, steps):
    return Steps(
        copies=copies,
        first=np.array([len(step.frames) == 1 for step in steps]),
        observations=observations([step.frames[-1] for step in steps]),
        actions=np.array([step.action for step in steps]),
        rewards=np.full(len(steps), np.nan),
        learning_rewards=np.array([step.reward for step in steps]),
        next_observations=observations([step.next_frame for step in steps]),
        terminal=np.array([step.terminal for step in steps]),
        episode_over=np.array([step.over for step in steps]),
        infos=[{}] * len(steps),
    )


def seen_through(frames, history):
    return ([frames[0]] * history + frames)[-history:]


def q_of(frames, version=0):
    """Arbitrary values that depend on all of a history, with ties among them."""
    key = np.sum(frames, axis=-1, dtype=np.float64)[..., None] + version
    return np.float32(np.round(2 * np.sin(key * [1.3, 2.9, 4.1])))


class Played:
    """A replay that random play fills, and a record of every step."""

    def __init__(self, seed, plugin, options, **plan):
        self.rng = rng = np.random.default_rng(seed)
        copies, history = rng.integers(1, 4, 2).tolist()
        sizes = {"count": copies, "history": history, "capacity": copies * int(rng.integers(1, 30))}
        self.setup = Setup(spaces=SPACES, rng=rng, masked=True, **{"gamma": GAMMA} | sizes | plan)
        self.replay = plugin(plugin.Options(**options) if plugin.Options else None, self.setup)
        self.steps, self.progress, self.version = {}, Progress(), 0
        self._play = random_play(rng, self.setup.count)

    def play(self, rounds):
        """The new steps."""
        new = []
        for records, steps in islice(self._play, rounds):
            self.replay.add(steps)
            new += records
        self.steps |= {step.frames[-1]: step for step in new}
        self.progress.steps += len(new)
        return new

    def batches(self, sizes):
        return list(self.replay.batches(sizes, self.q, self.progress))

    def at(self, slot):
        assert self.replay.ring.is_step[slot]
        return self.steps[self.replay.ring.frames["observation"][slot]]

    def q(self, seen):
        frames = seen.frames["observation"]
        return q_of(frames.reshape(len(frames), -1), self.version)

    def legal_q(self, frames):
        """Of an episode's frames so far."""
        values = q_of(seen_through(frames, self.setup.history), self.version)
        return np.where(mask_of(frames[-1]), values, -np.inf).astype(float)
