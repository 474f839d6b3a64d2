"""DQN(λ), against its definitions written out a step at a time."""

import statistics
from itertools import pairwise

import numpy as np
import pytest

from qtool_plugins.replay import returns
from qtool_plugins.replay.returns import LambdaCache
from tests.play import GAMMA, Played, Step, to_steps


def slow_return(played, block, t, lam, *, watkins=False):
    step = block[t]
    if step.terminal:
        return step.reward
    after = played.legal_q([*step.frames, step.next_frame])
    goes_on = t + 1 < len(block) and step.following is block[t + 1]
    if not goes_on or (watkins and after[block[t + 1].action] < after.max()):
        return step.reward + GAMMA * after.max()
    rest = slow_return(played, block, t + 1, lam, watkins=watkins)
    return step.reward + GAMMA * ((1 - lam) * after.max() + lam * rest)


def slow_n_step(played, block, t, n):
    total = 0
    for taken, step in enumerate(block[t : t + n]):
        total += GAMMA**taken * step.reward
        if step.terminal:
            return total
        if t + taken + 1 == len(block) or step.following is not block[t + taken + 1]:
            break
    return total + GAMMA ** (taken + 1) * played.legal_q([*step.frames, step.next_frame]).max()


def slow_targets(played, block, options):
    times = range(len(block))

    def with_lambda(lam):
        return [slow_return(played, block, t, lam, watkins="trace" in options) for t in times]

    def fits(lam):
        values = [played.legal_q(step.frames).max() for step in block]
        return np.mean(np.subtract(with_lambda(lam), values) ** 2) <= options["max_td"]

    if "n_step" in options:
        return [slow_n_step(played, block, t, options["n_step"]) for t in times]
    if options["trace_lambda"] == "median":
        return list(
            map(statistics.median, zip(*[with_lambda(i / 20) for i in range(21)], strict=True))
        )
    if options["trace_lambda"] != "max_td":
        return with_lambda(options["trace_lambda"])
    if fits(1) or not fits(0):
        return with_lambda(int(fits(1)))
    low, high = 0, 1
    for _ in range(7):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return with_lambda(low)


@pytest.mark.parametrize(
    "options",
    [
        *({"trace_lambda": lam} for lam in (0, 0.6, 1, "median")),
        *({"trace_lambda": lam, "trace": "watkins"} for lam in (0.6, "median")),
        {"trace_lambda": "max_td", "max_td": 3.0},
        {"trace_lambda": "max_td", "max_td": 3.0, "trace": "watkins"},
        *({"n_step": n} for n in (1, 3, 50)),
    ],
    ids=str,
)
def test_every_estimator_matches_its_definition(options):
    met = set()
    for seed in range(12):
        played = Played(seed, LambdaCache, options)
        for _ in range(3):
            played.play(int(played.rng.integers(1, 40)))
            slots = played.replay._draw_blocks(2, int(played.rng.integers(1, 12)))
            targets, errors = played.replay._targets(slots, played.q)
            for column, found, error in zip(slots.T, targets.T, errors.T, strict=True):
                block = [played.at(slot) for slot in column]
                expected = slow_targets(played, block, options)
                chosen = [played.legal_q(step.frames)[step.action] for step in block]
                np.testing.assert_allclose(found, expected, atol=1e-5)
                np.testing.assert_allclose(error, np.abs(np.subtract(expected, chosen)), atol=1e-5)
                for (step, slot), (after, next_slot) in pairwise(zip(block, column, strict=True)):
                    met.add("end" if step.terminal else "limit" if step.over else "step")
                    met.add("wrap" if step.following is after and next_slot < slot else "step")
    assert met == {"step", "end", "limit", "wrap"}


@pytest.mark.parametrize("seed", range(10))
def test_lambda_0_is_one_step_q_learning(seed):
    played = Played(seed, LambdaCache, {"trace_lambda": 0, "block_steps": 5}, batch_size=4)
    played.play(50)
    for slots, batch in played.batches([3, 2]):
        plain = played.replay.ring.transitions(slots.ravel(), gamma=GAMMA)
        after = np.where(plain.successors.masks, played.q(plain.successors), -np.inf).max(axis=1)
        expected = plain.rewards + plain.discounts * after
        np.testing.assert_allclose(batch.targets.ravel(), expected, atol=1e-5)
        assert (batch.actions.ravel() == plain.actions).all()


def test_watkins_looks_at_the_next_action_and_not_at_this_one():
    """Rewards 0 then −100, V(s_1) = 10, and only the second action is exploratory."""
    found = {}
    for trace in ("watkins", "peng"):
        options = {"trace": trace, "trace_lambda": 1}
        replay = Played(0, LambdaCache, options, count=1, history=1, capacity=9, gamma=1).replay
        replay.add(to_steps(np.array([0]), [Step([2], 5, 0, 0.0, False, False)]))
        replay.add(to_steps(np.array([0]), [Step([2, 5], 8, 1, -100.0, True, True)]))
        targets, _ = replay._targets(np.array([[0], [1]]), lambda _: np.tile([10, 0, 99], (3, 1)))
        found[trace] = targets.ravel().tolist()
    assert found == {"watkins": [10, -100], "peng": [-100, -100]}


def test_max_td_takes_the_largest_lambda_within_the_limit():
    """Only G_0 = 8λ is off its value, so the mean squared error of the block is 32λ²."""
    first = np.array([[1], [0]])
    blocks = returns.Blocks(
        rewards=8 - 8 * first,
        discounts=first,
        values=8 - 8 * first,
        next_values=0 * first,
        linked=first,
    )
    found = [returns.max_td_returns(blocks, limit)[0, 0] / 8 for limit in (32, 32 * 0.3**2, 1e-9)]
    assert found == [1, 38 / 128, 0]


@pytest.mark.parametrize("seed", range(5))
def test_blocks_are_consecutive_and_every_step_is_equally_likely(seed):
    played = Played(seed, LambdaCache, {})
    for rounds in (4, 100):
        played.play(rounds)
        ring, slots = played.replay.ring, played.replay._draw_blocks(20_000, 6)
        for column in slots.T[:50]:
            own = np.flatnonzero(
                ring.is_step & (np.arange(ring.size) % ring.count == column[0] % ring.count)
            )
            in_time = own[np.argsort(ring.frames["observation"][own])].tolist() * 7
            assert column.tolist() == in_time[in_time.index(column[0]) :][:6]
        shares = np.bincount(slots.ravel(), minlength=ring.size) / slots.size
        np.testing.assert_allclose(shares, ring.is_step / len(ring), rtol=0.12)


def test_every_return_is_computed_before_the_first_update():
    eager, lazy = (Played(3, LambdaCache, {}, batch_size=8) for _ in range(2))
    eager.play(50), lazy.play(50)
    batches = lazy.replay.batches([2, 2, 1], lazy.q, lazy.progress)
    for (_, expected), (_, found) in zip(eager.batches([2, 2, 1]), batches, strict=True):
        lazy.version += 1
        assert (found.targets == expected.targets).all()


def test_direct_prioritisation():
    replay, errors = Played(0, LambdaCache, {}).replay, np.array([5.0, 0, 2, 1, 9])
    assert all(sorted(replay._order(errors, 5, 0)) == [0, 1, 2, 3, 4] for _ in range(20))
    drawn = np.ravel([replay._order(errors, 5, 0.4) for _ in range(3000)])
    assert np.bincount(drawn) / 3000 == pytest.approx([1.4, 0.6, 1, 0.6, 1.4], abs=0.04)
