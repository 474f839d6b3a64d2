"""Every replay buffer passes the extras of the sampled steps on to its batches."""

from dataclasses import replace

import numpy as np
import pytest

from qtool_plugins.replay import qtool_replay
from tests.helpers import REPOSITORY
from tests.play import Played


def extras_of(frames):
    return {"double": 2 * frames, "pair": np.stack([frames % 2 == 0, frames % 3 == 0], axis=-1)}


@pytest.fixture(params=[*qtool_replay(), "rank"])
def plugin(request, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "plugins/example/src")
    from qtool_example.rank import Rank

    return (qtool_replay() | {"rank": Rank})[request.param]


def batches_of(played):
    for _ in range(6):
        played.play(10)
        yield from played.batches([1, 1])


PLAN = {"every_steps": 30, "updates": 2, "batch_size": 8, "warmup_steps": 0}


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_has_the_extras_of_its_steps(plugin, seed):
    assert "extras" in plugin.supported_features
    played = Played(seed, plugin, {}, **PLAN)
    add = played.replay.add
    played.replay.add = lambda steps: add(
        replace(steps, extras=extras_of(steps.observations.frames["observation"]))
    )
    for slots, batch in batches_of(played):
        frames = np.float32([[played.at(slot).frames[-1] for slot in row] for row in slots])
        assert batch.extras.keys() == {"double", "pair"}
        for name, expected in extras_of(frames).items():
            np.testing.assert_array_equal(batch.extras[name], expected, strict=True)


def test_steps_without_extras_give_batches_without(plugin):
    batches = list(batches_of(Played(0, plugin, {}, **PLAN)))
    assert [batch.extras for _, batch in batches] == [None] * 12
