"""Any replay with any network, exploration and number of copies."""

from itertools import product

import numpy as np
import pytest

from qtool import InputError, QtoolWarning
from qtool.plugin import registry
from tests.helpers import advance, env, make_loop, quick_recipe


def kinds(category):
    return [entry.name for entry in registry.installed() if entry.category == category]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replay", "exploration"), list(product(kinds("replay"), kinds("exploration")))
)
@pytest.mark.parametrize(("network", "count"), [("linear", 1), ("mlp", 21)])
def test_they_train_together(replay, exploration, network, count):
    tables = {"replay.kind": replay, "exploration.kind": exploration, "network.kind": network}
    world = {"id": env("Composed") if count == 1 else "Taxi-v4", "count": count, "history": 2}
    tables["network.initializer"] = "he_normal"  # from zeros, greedy play may never meet an error
    loop = make_loop(tables | {"env": world, "replay.capacity": 150})
    before = loop.learner.q_model().get_weights()
    advance(loop, 300)
    assert loop.progress.updates == (loop.progress.steps - 50) // 16 * 8
    assert not any(map(np.array_equal, before, loop.learner.q_model().get_weights()))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"replay.kind": "sweep", "agent.double": True}, "agent.double has no meaning"),
        ({"replay.kind": "lambda_cache", "agent.double": True}, "computes the targets itself"),
        ({"replay.kind": "lambda_cache", "train.target_tau": 0.1}, "no target network to move"),
        ({"train": {"target_sync_updates": 0, "target_tau": 0.1}}, "no target network to move"),
        ({"replay": {"kind": "sweep", "n_step": 3}}, 'with kind = "uniform"'),
        ({"replay": {"kind": "lambda_cache", "n_step": 3, "trace": "watkins"}}, "Keep one of"),
        ({"replay": {"kind": "lambda_cache", "max_td": 3}}, 'needs trace_lambda = "max_td"'),
        ({"replay": {"kind": "lambda_cache", "trace_lambda": "mean"}}, '"median" or "max_td"'),
        ({"replay": {"kind": "lambda_cache", "priority": 2}}, "at most 1"),
        ({"replay": {"kind": "prioritized", "beta": [[0, 0.4], [9, 2]]}}, "at most 1"),
        ({"replay": {"kind": "episodes", "windows_every_steps": 1}}, "more often than"),
        ({"exploration": {"kind": "on_success", "start": 0.001}}, "at most its `start`"),
        ({"exploration": {"kind": "boltzmann", "temperature": -1}}, "at least 0"),
        ({"exploration.points": [[9, 1], [0, 0]]}, "in the order of their steps"),
        ({"exploration.points": [1, 0.1]}, "pairs of a step and a value"),
        ({"optimizer.learning_rate": [[0, 1e-3], [9, -1]]}, "above 0"),
    ],
)
def test_what_has_no_meaning_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(InputError, match=reason):
        quick_recipe(overrides)


@pytest.mark.parametrize("kind", ["sweep", "lambda_cache"])
def test_a_replay_that_computes_the_targets_has_no_target_network(kind):
    assert quick_recipe({"replay.kind": kind}).train.target_sync_updates == 0
    with pytest.warns(QtoolWarning, match="no target network"):
        recipe = quick_recipe({"replay.kind": kind, "train.target_sync_updates": 9})
    assert recipe.train.target_sync_updates == 0


def test_a_soft_target_moves_after_every_update_unless_told_otherwise():
    assert quick_recipe({"train.target_tau": 0.01}).train.target_sync_updates == 1
    told = quick_recipe({"train": {"target_tau": 0.01, "target_sync_updates": 4}})
    assert told.train.target_sync_updates == 4
