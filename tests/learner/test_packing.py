"""Every array of a batch reaches the agent, or the user is told."""

from dataclasses import dataclass, fields, replace

import keras
import numpy as np
import pytest

from qtool.errors import QtoolWarning
from qtool.learner.packing import Packer
from qtool.plugin import Batch, Loss, Observations, RunError
from qtool_plugins.agents import Dqn
from tests.learner.test_update import SETUP, SIZE, make_learner, random_batch

BATCH = random_batch(np.random.default_rng(0), 2)
COUNTS = np.arange(2 * SIZE).reshape(2, SIZE)


def test_every_field_comes_out_as_it_went_in():
    extras = {
        "masks": COUNTS % 3 == 0,
        "bytes": np.uint8(COUNTS),
        "ids": 2**31 - 1 - COUNTS,
        "unsigned": np.uint64(2**24 + COUNTS),
        "vectors": np.stack([COUNTS / 4, -COUNTS], axis=-1),
    }
    batch = replace(BATCH, targets=COUNTS / 2, extras=extras, first=COUNTS > 9, lookahead=COUNTS)
    memory = {"hidden_state": extras["vectors"], "previous_action": COUNTS - 1}
    batch.observations = replace(batch.observations, memory=memory)
    batch.successors = replace(batch.successors, memory=memory)
    packer = Packer(batch, 3)
    updates, rate, unpacked = packer.unpack(packer.pack(batch, 0.25))
    assert (int(updates), float(rate)) == (2, 0.25)
    second = packer.batch(unpacked, 1)

    def compare(given, found):
        assert given is not None, "fill in the new field above"
        if isinstance(given, Batch | Observations):
            for field in fields(given):
                compare(getattr(given, field.name), getattr(found, field.name))
        elif isinstance(given, dict):
            assert given.keys() == found.keys()
            for name in given:
                compare(given[name], found[name])
        else:
            wanted = np.float32(given[1]) if given.dtype.kind == "f" else given[1]
            assert np.asarray(found).tolist() == wanted.tolist()

    compare(batch, second)
    dtypes = [np.asarray(tensor).dtype.name for tensor in second.extras.values()]
    assert dtypes == ["bool", "uint8", "int32", "int32", "float32"]


def test_the_agent_gets_extras_and_large_integers_stay_exact():
    class Reader(Dqn):
        def loss(self, batch, online, target):
            errors = keras.ops.cast(batch.extras["id"] - 2**30, "float32") + batch.extras["source"]
            return Loss(losses=online(batch.observations)["q"][:, 0], errors=errors)

    batch = replace(BATCH, extras={"id": 2**30 + COUNTS, "source": COUNTS / 32})
    errors = make_learner(agent=Reader(None, SETUP)).update(batch, 0.1)
    np.testing.assert_array_equal(errors, COUNTS + COUNTS / 32)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"id": COUNTS + 2**31}, "`id` has values that int32 cannot hold"),
        ({"id": COUNTS + 0.5}, "`id` has values that int32 cannot hold"),
        ({"id": COUNTS[0]}, r"`id` must be .* begins with \(2, 8\)"),
        ({"id": COUNTS.astype(str)}, "`id` must be a NumPy array of numbers"),
        ({"id": COUNTS.tolist()}, "`id` must be a NumPy array of numbers"),
        ({"id": COUNTS, "late": COUNTS}, "the same fields"),
        (None, "the same fields"),
    ],
)
def test_extras_that_cannot_be_carried_are_refused(extras, message):
    packer = Packer(replace(BATCH, extras={"id": COUNTS}), 2)
    with pytest.raises(RunError, match=message):
        packer.pack(replace(BATCH, extras=extras), 0.1)


def test_a_field_that_a_subclass_adds_gets_a_warning():
    @dataclass(kw_only=True)
    class Longer(Batch):
        ages: np.ndarray

    with pytest.warns(QtoolWarning, match="`ages`. Put it in `Batch.extras`"):
        Packer(Longer(observations=BATCH.observations, actions=BATCH.actions, ages=COUNTS), 2)
