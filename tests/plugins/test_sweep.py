"""The sweep, against one that keeps every step and passes over all of them every time."""

import numpy as np
import pytest

from qtool_plugins.replay import sweep
from tests.play import GAMMA, Played, Step, to_steps


@pytest.mark.parametrize("stretch", [1, 256])
@pytest.mark.parametrize("seed", range(20))
def test_targets_match_a_whole_sweep(seed, stretch, monkeypatch):
    monkeypatch.setattr(sweep, "_STRETCH_STEPS", stretch)
    played, vectors = Played(seed, sweep.Sweep, {}, batch_size=50), {}
    for played.version in range(15):
        for step in played.play(int(played.rng.choice([1, 2, 5, 40]))):
            vectors.setdefault(step.frames[-1], played.legal_q(step.frames))
            vectors[step.next_frame] = played.legal_q([*step.frames, step.next_frame])
        for frame, step in reversed(played.steps.items()):
            future = 0 if step.terminal else vectors[step.next_frame].max()
            vectors[frame][step.action] = step.reward + GAMMA * future
        ((slots, batch),) = played.batches([2])
        steps = [played.at(slot) for slot in slots.flat]
        expected = [vectors[step.frames[-1]][step.action] for step in steps]
        np.testing.assert_allclose(batch.targets.ravel(), expected, atol=1e-5)
        assert batch.actions.ravel().tolist() == [step.action for step in steps]


def test_a_reward_crosses_a_long_episode_in_one_pass():
    played = Played(0, sweep.Sweep, {}, count=1, history=1, capacity=999, gamma=0.999)
    played.q = lambda seen: np.zeros((len(seen.masks), 3))
    for t in range(700):
        step = Step([0, 3 * t] if t else [0], 3 * t + 3, 1, float(t == 699), t == 699, t == 699)
        played.replay.add(to_steps(np.array([0]), [step]))
        ((slots, batch),) = played.batches([5])
    np.testing.assert_allclose(batch.targets, 0.999 ** (699 - slots), rtol=1e-5)
