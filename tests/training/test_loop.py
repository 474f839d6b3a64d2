import json
from hashlib import sha1

import numpy as np
import pytest

from qtool import QtoolWarning
from qtool.training.timing import chunks, next_multiple
from tests.helpers import advance, env, make_loop

SMALL = {"network.hidden": [8]}


def through_json(state):
    """A copy of a state by way of text, which proves that it needs no pickle."""

    def store(array):
        return {"array": array.tolist(), "dtype": array.dtype.name}

    def revive(found):
        return np.array(found["array"], found["dtype"]) if "array" in found else found

    return json.loads(json.dumps(state, default=store), object_hook=revive)


def state_of(loop):
    return [loop.get_state(), loop.trainer.get_state()]


def returns(episodes):
    return [episode.total_reward for episode in episodes]


def as_text(state):
    return json.dumps(state, default=lambda array: [array.shape, sha1(array.tobytes()).hexdigest()])


@pytest.mark.parametrize(
    "overrides",
    [
        {"env.count": 3, "env.history": 2, "replay.n_step": 3, "replay.capacity": 90},
        {"env.id": "Taxi-v4", "env.max_episode_steps": 25},
        pytest.param({"env.id": env("Composed"), "env.count": 2}, marks=pytest.mark.slow),
        {"env.id": env("Composed"), "train": {"average_tau": 0.1}, "agent.advantage": 0.5},
        *(
            {"env.count": 3, "replay": {"kind": kind, "capacity": 150}, "exploration.kind": other}
            for kind, other in [
                ("prioritized", "ez_greedy"),
                ("episodes", "on_success"),
                ("sweep", "boltzmann"),
                ("lambda_cache", "per_episode"),
            ]
        ),
    ],
)
def test_a_loop_continues_exactly_from_its_state(overrides):
    unbroken = make_loop(SMALL | overrides)
    resumed = make_loop(SMALL | overrides | {"seed": 99})
    for steps in (30, 400):  # within the warm-up, and well after it
        advance(unbroken, steps)
        playing, learning = through_json(state_of(unbroken))
        resumed.set_state(playing)
        resumed.trainer.set_state(learning)
        assert returns(advance(resumed, steps + 200)) == returns(advance(unbroken, steps + 200))
        assert as_text(state_of(resumed)) == as_text(state_of(unbroken))
        advance(resumed, steps + 250)


def test_an_environment_that_cannot_be_played_again_begins_anew_and_says_so():
    loop = make_loop(SMALL | {"env.id": env("Unseeded")})
    advance(loop, 10)
    state = through_json(loop.get_state())
    with pytest.warns(QtoolWarning, match="begin a new episode"):
        loop.set_state(state)
    assert loop.environment.observe(np.arange(1)).first.all()


@pytest.mark.parametrize(
    ("count", "every", "updates"), [(1, 4, 1), (5, 2, 3), (3, 16, 8), (2, 100, 300)]
)
def test_updates_follow_the_cadence_with_any_number_of_copies(count, every, updates):
    cadence = {"env.count": count, "train.every_steps": every, "train.updates": updates}
    loop = make_loop({"network.kind": "linear"} | cadence)
    for _, _ in zip(range(160), loop.run(), strict=False):
        assert loop.progress.updates == max(loop.progress.steps - 50, 0) // every * updates
    assert loop.learner.get_state()["optimizer"]["iteration"] == loop.progress.updates


def test_the_warm_up_is_random_even_for_a_greedy_exploration():
    loop = make_loop(
        {"network.kind": "linear", "exploration.kind": "greedy", "train.every_steps": 999}
    )
    advance(loop, 100)
    ring = loop.trainer.replay.ring
    actions = ring.actions[ring.is_step]
    assert (set(actions[:50]), set(actions[50:])) == ({0, 1}, {0})


def test_copies_play_different_episodes():
    view = make_loop(SMALL | {"env.count": 4}).environment.observe(np.arange(4))
    assert len(np.unique(view.observations.frames["observation"], axis=0)) == 4


def test_copies_may_skip_steps_and_an_exploration_may_add_a_bonus(install):
    install(
        "stranger",
        """
        import numpy as np
        from qtool.plugin import hookimpl
        from qtool_plugins.environments.gymnasium import Gymnasium
        from qtool_plugins.exploration import Linear

        class Busy(Gymnasium):
            rng = np.random.default_rng(0)
            def observe(self, copies):
                ready = self.rng.permutation(copies)[: self.rng.integers(len(copies)) + 1]
                return super().observe(ready)

        class Generous(Linear):
            def observe(self, steps, progress):
                return np.ones(len(steps.copies))

        @hookimpl
        def qtool_environments():
            return {"busy": Busy}

        @hookimpl
        def qtool_exploration():
            return {"generous": Generous}
        """,
    )
    loop = make_loop(
        {
            "env": {"kind": "busy", "id": env("Alternating"), "count": 3, "history": 2},
            "network": {"kind": "linear", "bias": False},
            "exploration.kind": "generous",
            "optimizer": {"kind": "sgd", "learning_rate": 0.5},
            "train": {"updates": 32, "target_sync_updates": 10},
        }
    )
    episodes = advance(loop, 2000)
    assert {(episode.total_reward, episode.length) for episode in episodes} == {(0, 2), (2, 2)}
    table = loop.learner.q_model().predict_on_batch(np.array([[0, 0], [1, 1]]))
    np.testing.assert_allclose(table, [[20, 20], [10, 10]], atol=0.05)


def test_chunks_and_multiples():
    assert (chunks(10, 4), chunks(8, 4), chunks(3, 4)) == ([4, 4, 2], [4, 4], [3])
    assert [s for s in range(3, 31, 3) if s >= next_multiple(10, s - 3)] == [12, 21, 30]
    assert next_multiple(0, 10) == np.inf
