import numpy as np
import pytest

from qtool.experience.episodes import Episodes
from qtool.training.callbacks.reporting import RecentEpisodes


@pytest.mark.parametrize("seed", range(8))
def test_episodes_that_end_together_count_as_if_they_came_one_by_one(seed):
    rng = np.random.default_rng(seed)
    size, goal, returns, coins = int(rng.integers(1, 12)), 5.5, [], []
    recent = RecentEpisodes(size)
    for count in rng.integers(1, 30, 12).tolist():
        new = rng.integers(10, size=count).astype(float).tolist()
        infos = [{"coins": own} if own > 6 else {} for own in new]
        episodes = Episodes.judged([0] * count, new, [1] * count, infos, None)
        recent.add(episodes, episodes.successes, episodes.numbers)
        returns, coins = returns + new, coins + infos
        means = {n: np.mean(returns[n - size : n]) for n in range(size, len(returns) + 1)}
        reaching = [n for n in means if n > len(returns) - count and means[n] >= goal]
        assert recent.reached_at(goal) == min(reaching, default=None)
        state, recent = recent.get_state(), RecentEpisodes(size)
        recent.set_state(state)
        assert state["window"][0, (len(returns) - 1) % size] == returns[-1]
        assert recent.metrics()["mean_return"] == pytest.approx(np.mean(returns[-size:]))
        assert recent.metrics().get("best_mean_return") == max(means.values(), default=None)
        known = [info["coins"] for info in coins[-size:] if info]
        assert recent.info_means() == ({"coins": pytest.approx(np.mean(known))} if known else {})
