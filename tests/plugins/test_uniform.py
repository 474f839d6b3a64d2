import numpy as np

from qtool.plugin import Progress
from tests.helpers import advance, env, make_loop


def test_every_stored_step_is_equally_likely_and_nothing_else_is_drawn():
    loop = make_loop(
        {
            "env.id": env("Alternating"),
            "env.count": 2,
            "replay.capacity": 60,
            "train.warmup_steps": 400,
        }
    )
    for steps in (10, 200):  # part filled, and wrapped
        advance(loop, steps)
        replay = loop.trainer.replay
        ((slots, batch),) = replay.batches([5000], loop.learner.q, Progress())
        assert batch.actions.shape == (5000, 16)
        shares = np.bincount(slots.ravel(), minlength=replay.ring.size) / slots.size
        np.testing.assert_allclose(shares, replay.ring.is_step / len(replay.ring), rtol=0.1)


def test_a_step_that_changes_nothing_moves_towards_the_value_of_repeating_it():
    batches = []
    for weight in (0, 0.25):
        loop = make_loop({"env.id": "CliffWalking-v1", "replay.no_op_weight": weight})
        advance(loop, 50)
        batches += [batch for _, batch in loop.trainer.replay.batches([20], None, Progress())]
    plain, weighted = batches
    stays = plain.observations.frames["observation"] == plain.successors.frames["observation"]
    assert 0 < stays.mean() < 1
    np.testing.assert_allclose(weighted.rewards, plain.rewards * np.where(stays, 3.25, 1), 1e-6)
    np.testing.assert_allclose(weighted.discounts, np.where(stays, 0.675, 0.9), 1e-6)
