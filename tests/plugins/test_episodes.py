from itertools import pairwise

import numpy as np
import pytest

from qtool.acting.environments import make_environment
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.training.assembly import assemble
from qtool.training.timing import chunks, updates_by
from qtool_plugins.replay.episodes import Episodes
from tests.helpers import advance
from tests.play import Played


def rounds(played, number):
    """Each update's slots and weights, at the cadence of the setup."""
    for _ in range(number):
        played.play(1)
        due = updates_by(played.setup, played.progress.steps) - played.progress.updates
        for slots, batch in played.batches(chunks(due, 3)):
            played.progress.updates += len(slots)
            yield from zip(slots, batch.weights, strict=True)


@pytest.mark.parametrize(("every", "updates"), [(1, 1), (16, 8), (7, 3), (2, 5), (40, 1)])
@pytest.mark.parametrize("count", [1, 3])
def test_each_fresh_step_is_learned_once_beside_windows_at_any_cadence(count, every, updates):
    cadence = {"warmup_steps": 10, "every_steps": every, "updates": updates}
    played = Played(0, Episodes, {}, count=count, capacity=999, batch_size=6, **cadence)
    fresh = []
    for slots, weights in rounds(played, 100):
        fresh += [played.at(slot).frames[-1] for slot in slots[:-6][weights[:-6] > 0]]
        assert weights[-6:].any()
        assert weights.mean() == pytest.approx(1)
        assert len(set(weights[weights > 0])) == 1
    assert fresh == list(played.steps)[10:][: len(fresh)]
    assert played.progress.steps - 10 - len(fresh) < every


@pytest.mark.parametrize("seed", range(20))
def test_windows_are_consecutive_steps_of_one_recent_episode(seed):
    options = {"recent_episodes": 1 + seed % 4, "window_steps": 3}
    played = Played(seed, Episodes, options, batch_size=6, warmup_steps=0, every_steps=2, updates=1)
    for slots, weights in rounds(played, 120):
        ring = played.replay.ring
        stored = set(ring.frames["observation"][ring.is_step])
        recent = [frame for frame, step in played.steps.items() if len(step.frames) == 1]
        for window, used in zip(
            slots[2:].reshape(2, 3), weights[2:].reshape(2, 3) > 0, strict=True
        ):
            steps = [played.at(slot) for slot in window[used]]
            episode = steps[0].frames[0]
            left = [f for f in stored if played.steps[f].frames[0] == episode]
            assert episode in recent[-options["recent_episodes"] :]
            assert all(step.following is after for step, after in pairwise(steps))
            assert len(steps) == min(3, len(left))


def test_episodes_and_then_their_windows_are_equally_likely():
    played = Played(4, Episodes, {"window_steps": 2}, capacity=999, batch_size=2, warmup_steps=0)
    played.play(25)
    episodes = {}
    for step in played.steps.values():
        episodes.setdefault(step.frames[0], []).append(step.frames[-1])
    expected = {
        frame: 1 / len(episodes) / len(frames[:-1] or frames)
        for frames in episodes.values()
        for frame in frames[:-1] or frames
    }
    starts = played.replay.ring.frames["observation"][played.replay._draw_windows(50_000)[:, 0]]
    frames, counts = np.unique(starts, return_counts=True)
    assert dict(zip(frames, counts / 50_000, strict=True)) == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize(("count", "every", "updates"), [(1, 16, 12), (3, 7, 7), (5, 2, 2)])
def test_no_update_is_empty_before_the_windows_come(count, every, updates):
    cadence = {"warmup_steps": 4, "every_steps": every, "updates": updates}
    options = {"windows_delay_steps": 10_000}
    played = Played(0, Episodes, options, count=count, capacity=999, **cadence)
    used = {np.count_nonzero(weights) for _, weights in rounds(played, 80)}
    assert used == {every // updates, -(-every // updates)}


def test_windows_come_when_they_are_due():
    options = {"windows_every_steps": 25, "windows_delay_steps": 60}
    cadence = {"warmup_steps": 0, "every_steps": 1, "updates": 1}
    played = Played(0, Episodes, options, count=1, capacity=999, **cadence)
    due = [step for step, (_, weights) in enumerate(rounds(played, 140), 1) if weights[1:].any()]
    assert due == [85, 110, 135]


def test_the_classic_recipe_moves_each_sample_by_a_fifth_of_its_error():
    changes = from_overrides({"replay.windows_delay_steps": 50}, "test")
    recipe = read_recipe("frozenlake-traces", [changes])
    loop = assemble(recipe, make_environment(recipe.env))
    table = loop.learner.q_model().get_weights()[0].astype(float)
    update, sizes = loop.learner.update_without_errors, []

    def by_hand_too(batch, rate):
        before, used = table.copy(), np.flatnonzero(batch.weights[0])
        for row in used:
            state, after = (
                o.frames["observation"][0, row] for o in (batch.observations, batch.successors)
            )
            wanted = batch.rewards[0, row] + batch.discounts[0, row] * before[after].max()
            action = batch.actions[0, row]
            table[state, action] += 0.2 * (wanted - before[state, action])
        sizes.append(len(used))
        return update(batch, rate)

    loop.learner.update_without_errors = by_hand_too
    advance(loop, 200)
    assert (len(sizes), sum(size > 1 for size in sizes)) == (200, 6)
    np.testing.assert_allclose(loop.learner.q_model().get_weights()[0], table, atol=1e-5)
