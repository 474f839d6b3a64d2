"""Playing whole episodes to score a policy."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from time import perf_counter

import numpy as np

from qtool.acting.actor import Actor, Policy
from qtool.acting.rollout import Rollout
from qtool.errors import warn
from qtool.experience.episodes import Episodes, SuccessCriterion, info_numbers
from qtool.experience.records import Score
from qtool.plugin import Environment, Episode, QFunction, Steps
from qtool.recipe.tables import EnvTable

StepListener = Callable[[Steps], None]


class Evaluator:
    """Plays one episode per seed, each to its end, so that short episodes are not favoured."""

    def __init__(self, environment: Environment, settings: EnvTable, *, cap_steps: int) -> None:
        self.environment, self._settings = environment, settings
        self._cap = environment.max_episode_steps or cap_steps
        self._has_warned = False

    def play(
        self,
        q: QFunction,
        policy: Policy,
        seeds: Sequence[int],
        after_step: StepListener = lambda _: None,
        seconds: float = math.inf,
    ) -> tuple[Score, list[Episode]]:
        """Return the score, and the episodes that it is made of.

        After the first parallel episodes, no more are begun that would probably pass `seconds`.
        """
        episodes: list[Episode] = []
        capped, cut_off, at_once, began = 0, 0, self._settings.count, perf_counter()
        if opponent := self.environment.opponent_description:
            seeds = [seeds[i - i % 2] // 2 * 2 + i % 2 for i in range(len(seeds))]
        # In real time seeds mean nothing, so an environment need not wait for the others to finish.
        if self.environment.is_real_time and self.environment.max_episode_steps:
            at_once = len(seeds)
        for start in range(0, len(seeds), at_once):
            if start and (perf_counter() - began) * (1 + at_once / start) > seconds:
                break
            ended = self._play_together(q, policy, seeds[start : start + at_once], after_step)
            for episode, is_over, is_terminal in sorted(ended, key=lambda found: found[0].copy):
                episodes.append(episode)
                capped += not is_over
                cut_off += not is_terminal and episode.length >= self._cap
        if capped and not self._has_warned:
            self._has_warned = True
            warn(
                f"{capped} of {len(episodes)} evaluation episodes had not ended after "
                f"{self._cap:,} steps and were cut off there. Set env.max_episode_steps, "
                "or raise eval.cap_steps."
            )
        returns, lengths = [e.total_reward for e in episodes], [e.length for e in episodes]
        copies, infos = [e.copy for e in episodes], [e.info for e in episodes]
        success = SuccessCriterion(goal := self._settings.success_return)
        successes = success.judge(Episodes.judged(copies, returns, lengths, infos, goal))
        signs = np.sign(returns).tolist()
        counts = {"wins": signs.count(1), "draws": signs.count(0), "losses": signs.count(-1)}
        score = Score(
            returns=returns,
            lengths=lengths,
            success_rate=fmean(successes) if success.is_defined else None,
            info={key: fmean(values) for key, values in info_by_key(episodes).items()},
            capped=capped,
            cut_off=cut_off,
            step_limit=self._cap,
            games={"opponent": opponent, **counts} if opponent else None,
        )
        return score, episodes

    def _play_together(
        self, q: QFunction, policy: Policy, seeds: Sequence[int], after_step: StepListener
    ) -> Iterator[tuple[Episode, bool, bool]]:
        """Yield an episode for each seed, whether it ended by itself, and whether it terminated."""
        environment, settings, count = self.environment, self._settings, self._settings.count
        actor = Actor(
            environment.spaces,
            q,
            policy,
            count=count,
            history=settings.history,
            mask_no_ops=settings.mask_no_ops,
        )
        rollout = Rollout(environment, actor, settings.success_return)
        environment.reset([*seeds, *[0] * count][:count])
        playing, rounds = np.arange(min(len(seeds), count)), 0
        not_begun = len(seeds) - len(playing)
        while playing.size:
            steps, finished = rollout.step(playing)
            terminal = steps.terminal[steps.episode_over].tolist() if finished else []
            ended = [(e, True, is_end) for e, is_end in zip(finished, terminal, strict=True)]
            if (rounds := rounds + 1) >= self._cap:
                is_cut = (rollout.lengths[steps.copies] >= self._cap) & ~steps.episode_over
                infos = [steps.infos[row] for row in np.flatnonzero(is_cut).tolist()]
                ended += [(e, False, False) for e in rollout.episodes(steps.copies[is_cut], infos)]
            for episode, *_ in ended:
                if not_begun:
                    not_begun -= 1
                else:
                    playing = playing[playing != episode.copy]
            yield from ended
            after_step(steps)


def info_by_key(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """Collect the values of each number in the episodes' last `info`."""
    numbers: dict[str, list[float]] = {}
    for episode in episodes:
        for key, value in info_numbers(episode.info).items():
            numbers.setdefault(key, []).append(value)
    return numbers
