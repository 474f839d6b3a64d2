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
