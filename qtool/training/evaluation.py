"""Scoring a policy."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import fmean

import numpy as np

from qtool.errors import QtoolWarning
from qtool.experience.choices import greedy_actions, random_actions
from qtool.experience.history import History
from qtool.experience.records import Array, Episode, Steps, View
from qtool.plugin.base import QFunction
from qtool.plugin.environment import Environment
from qtool.recipe.tables import EnvTable
from qtool.training.checks import check_steps, check_view
from qtool.training.episodes import EpisodeCounter

Policy = Callable[[View], Array]
Listener = Callable[[Steps], None]


@dataclass(frozen=True, kw_only=True)
class Score:
    """The outcome of some episodes."""

    returns: list[float]
    lengths: list[int]
    success_rate: float
    info: dict[str, float]
    """The mean of each number in the episodes' last `info`."""
    capped: int
    """How many of the episodes were cut off."""

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def std(self) -> float:
        """Of the returns, as `numpy.std` has it."""
        return float(np.std(self.returns))

    @property
    def standard_error(self) -> float:
        """Of the mean. 0 for a single episode, which cannot tell."""
        return self.std / math.sqrt(max(self.episodes - 1, 1))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval of the mean. None for a single episode."""
        from scipy.special import stdtrit

        if self.episodes < 2:
            return None
        reach = float(stdtrit(self.episodes - 1, 0.975)) * self.standard_error
        return self.mean - reach, self.mean + reach


def epsilon_greedy(
    q: QFunction, epsilon: float = 0.0, rng: np.random.Generator | None = None
) -> Policy:
    def act(view: View) -> Array:
        q_values, masks = q(view.observations), view.observations.masks
        greedy = greedy_actions(q_values, masks)
        if rng is None or not epsilon:
            return greedy
        random = random_actions(rng, len(q_values), q_values.shape[1], masks)
        return np.where(rng.random(len(greedy)) < epsilon, random, greedy)

    return act


class Evaluator:
    """Plays one episode per seed, each to its end, so that short episodes are not favoured."""

    def __init__(self, environment: Environment, settings: EnvTable, *, cap_steps: int) -> None:
        self._environment = environment
        self._settings = settings
        self._cap = environment.max_episode_steps or cap_steps
        self._plays_on = environment.is_real_time and bool(environment.max_episode_steps)
        self._has_warned = False

    def score(
        self, policy: Policy, seeds: Sequence[int], after_step: Listener = lambda _: None
    ) -> Score:
        episodes: list[Episode] = []
        # In real time seeds mean nothing, so a copy need not wait for the others to end theirs.
        capped, count = 0, len(seeds) if self._plays_on else self._settings.count
        for start in range(0, len(seeds), count):
            ended = self._play(policy, seeds[start : start + count], after_step)
            for episode, is_capped in sorted(ended, key=lambda pair: pair[0].copy):
                episodes.append(episode)
                capped += is_capped
        if capped and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{capped} of {len(episodes)} evaluation episodes had not ended after "
                f"{self._cap:,} steps and were cut off there. Set env.max_episode_steps, "
                "or raise eval.cap_steps.",
                QtoolWarning,
                stacklevel=1,
            )
        return Score(
            returns=[episode.total_reward for episode in episodes],
            lengths=[episode.length for episode in episodes],
            success_rate=fmean(episode.success for episode in episodes),
            info=_mean_info(episodes),
            capped=capped,
        )

    def _play(
        self, policy: Policy, seeds: Sequence[int], after_step: Listener
    ) -> Iterator[tuple[Episode, bool]]:
        """An episode for each seed, with whether it was cut off."""
        environment, count = self._environment, self._settings.count
        history = History(environment.spaces.leaves, count=count, length=self._settings.history)
        counter = EpisodeCounter(count, self._settings.success_return)
        environment.reset([*seeds, *[0] * count][:count])
        playing, rounds = np.arange(min(len(seeds), count)), 0
        not_begun = len(seeds) - len(playing)
        while playing.size:
            view = environment.observe(playing)
            check_view(view)
            actions = policy(history.push(view)) if len(view.copies) else view.copies
            steps = environment.step(actions)
            check_steps(steps)
            ended = [(episode, False) for episode in counter.add(steps)]
            if (rounds := rounds + 1) >= self._cap:
                rows = zip(steps.copies.tolist(), steps.episode_over, steps.infos, strict=True)
                ended += [
                    (counter.so_far(copy, info), True)
                    for copy, is_over, info in rows
                    if not is_over and counter.length(copy) >= self._cap
                ]
            for episode, _ in ended:
                if not_begun:
                    not_begun -= 1
                else:
                    playing = playing[playing != episode.copy]
            yield from ended
            after_step(steps)


def _mean_info(episodes: Sequence[Episode]) -> dict[str, float]:
    numbers: dict[str, list[float]] = {}
    for episode in episodes:
        for key, value in episode.info.items():
            if isinstance(value, Real | np.bool_) and math.isfinite(value):
                numbers.setdefault(str(key), []).append(float(value))
    return {key: fmean(values) for key, values in numbers.items()}
