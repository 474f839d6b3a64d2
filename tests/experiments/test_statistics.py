import math
import random
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from qtool.experiments import statistics
from qtool.experiments.jobs import Outcome
from qtool.experiments.statistics import compare, interval, results_of, summarise
from qtool.recipe.reader import read_tables


def summary(scores, name="a"):
    return summarise(name, dict(enumerate(Outcome(score=s) for s in scores)), has_goal=False)


def test_only_runs_of_the_same_desktop_game_are_compared():
    def variant(**options):
        env = {"kind": "screen", "actions": ["nothing", "up"], "launch": "python a.py"} | options
        tables = read_tables("game", {"env": env}).to_tables()
        return tables, {0: Outcome(score=1), 1: Outcome(score=2)}, 2

    results = results_of(
        {
            "a": variant(),
            "finer": variant(size=[9, 9], actions=["nothing", "down"]),
            "another": variant(launch="python b.py"),
            "elsewhere": variant(launch={"command": "python a.py", "folder": "other"}),
            "shorter": variant(game_over=5),
            "doubled": variant(reward={"step": 2}),
            "snake": variant(launch=False, window="Snake"),
            "tetris": variant(launch=False, window="Tetris"),
        }
    )
    (only,) = results.comparisons
    assert {"a", "finer"} <= set(vars(only).values())


def test_a_worked_example():
    runs = [Outcome(score=s, solved_at_step=10 * s, solved_at_episode=s) for s in (1, 2, 4, 100)]
    runs += [Outcome(score=0), Outcome(error="It broke.")]
    found = summarise("a", dict(enumerate(runs)), has_goal=True)
    assert (found.mean, found.iqm, found.solved, found.failed) == (21.4, 7 / 3, 4 / 6, 1)
    assert (found.steps_to_solve, found.episodes_to_solve) == (520, 52)
    assert summarise("a", dict(enumerate(runs[3:])), has_goal=True).steps_to_solve is None


def plain_iqm(scores):
    cut = len(scores) // 4
    return fmean(sorted(scores)[cut : len(scores) - cut])


def wins(first, second):
    return sum((a > b) + (a == b) / 2 for a in first for b in second)


@pytest.mark.parametrize("seeds", [2, 5, 10, 31])
def test_the_iqm_and_its_interval_match_a_plain_bootstrap(seeds):
    scores = np.random.default_rng(seeds).normal(3, size=seeds).tolist()
    found, rng = summary(scores), random.Random(0)
    assert found.iqm == pytest.approx(plain_iqm(scores))
    resampled = sorted(plain_iqm(rng.choices(scores, k=seeds)) for _ in range(10_000))
    assert found.interval == pytest.approx((resampled[250], resampled[-251]), abs=0.03)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([3, 4], [1, 2]),
        ([2, 5, 7, 8, 9], [0, 1, 3, 4, 6]),
        ([2, 3, 3, 5], [1, 1, 2, 3]),
        ([5], [1, 2, 3, 6]),
    ],
)
def test_the_p_value_matches_a_count_of_all_ways_to_split_the_scores(first, second):
    both, observed = first + second, wins(first, second)
    splits = [
        wins([both[i] for i in own], [s for i, s in enumerate(both) if i not in own])
        for own in combinations(range(len(both)), len(first))
    ]
    (found,) = compare([[summary(second, "b"), summary(first)]])
    assert (found.first, found.probability) == ("a", observed / (len(first) * len(second)))
    assert found.p_value == pytest.approx(2 * fmean(split >= observed for split in splits))


@pytest.mark.parametrize("seeds", [10, 31])
def test_the_p_value_of_many_seeds_matches_the_normal_approximation(seeds):
    first, second = np.random.default_rng(seeds).normal([[3], [2]], size=(2, seeds)).tolist()
    (found,) = compare([[summary(second, "b"), summary(first)]])
    assert found.probability == wins(first, second) / seeds**2
    z = (wins(first, second) - seeds**2 / 2 - 0.5) / math.sqrt(seeds**2 * (2 * seeds + 1) / 12)
    assert found.p_value == pytest.approx(math.erfc(z / math.sqrt(2)))


def test_each_info_number_is_averaged_over_the_runs_that_have_it():
    runs = [Outcome(score=0, info={"a": 1, "b": 5}), Outcome(score=0, info={"a": 2})]
    runs.append(Outcome(error="It broke."))
    assert summarise("a", dict(enumerate(runs)), has_goal=False).info == {"a": 1.5, "b": 5}


LAWS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "some fail": lambda rng, size: rng.normal(-105, 3, size) - 95 * (rng.random(size) < 0.3),
}


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
def test_the_interval_of_ten_seeds_covers_the_truth_at_about_its_rate(law):
    rng = np.random.default_rng(0)
    truth = np.sort(law(rng, 10**6))[250_000:750_000].mean()
    intervals = np.array([interval(law(rng, 10), resamples=1000) for _ in range(500)])
    assert 0.9 < np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) < 0.98


@pytest.mark.parametrize(
    ("first", "second", "probability", "is_clear"),
    [
        ([9], [1], 1, False),
        ([500] * 3, [10] * 3, 1, False),  # 1 time in 10, chance sorts them so
        ([500] * 5, [10] * 5, 1, True),
        ([500] * 10, [500] * 10, 0.5, False),
        ([-100], [-200] * 9, 1, False),
        ([-100, -101, -102, -103] + [-200] * 6, [-200] * 10, 0.7, False),
        ([1, 2, 3], [1, 1, 2], 6.5 / 9, False),
    ],
)
def test_ties_count_half_and_few_seeds_never_tell(first, second, probability, is_clear):
    (found,) = compare([[summary(first), summary(second, "b")]])
    assert (found.probability, found.is_clear) == (pytest.approx(probability), is_clear)


@pytest.mark.parametrize("count", [6, 20])
def test_equal_recipes_seldom_seem_to_differ(count):
    rng = np.random.default_rng(0)
    base = summary([0])

    def has_a_false_finding():
        recipes = [
            type(base)(**vars(base) | {"scores": rng.random(10).tolist()}) for _ in range(count)
        ]
        return any(comparison.is_clear for comparison in compare([recipes]))

    assert np.mean([has_a_false_finding() for _ in range(100)]) < 0.1


def test_only_recipes_of_one_environment_are_compared_and_few_seeds_are_said_to_be():
    def variant(game, *scores):
        tables = {"env": {"id": game}, "train": {}, "eval": {}}
        return tables, dict(enumerate(Outcome(score=score) for score in scores)), 2

    results = results_of(
        {"a": variant("x", 1, 2), "b": variant("y", 5), "c": variant("x", 3, 4), "d": variant("x")}
    )
    comparison, caution, unfinished = statistics.verdicts(results)
    assert comparison == (
        "c won 100% of the pairs of runs against a. "
        "With 2 and 2 seeds, that could be chance (p = 0.33)."
    )
    assert "Under 5 seeds" in caution
    assert "Unfinished runs: 3" in unfinished
