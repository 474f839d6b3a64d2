"""The learner's state is stored by name, and format 1 is still read."""

import random
from pathlib import Path

import keras
import numpy as np
import pytest

from qtool.learner.assembly import make_optimizer
from qtool.plugin import InputError, Network
from qtool.recipe.kinds import OPTIMIZERS
from qtool.runs.loading import load_model
from qtool.runs.state_store import StateStore
from qtool_plugins.networks import Mlp, MlpOptions
from tests.helpers import make_loop
from tests.learner.test_update import SETUP, Auxiliary, Uneven, make_learner, random_batch, seeded
from tests.promises.stored import RECIPE, RUNS

LIMIT = "qtool.learner.packing._MAX_MEMBER_SIZE"
RULES = {"target_tau": 0.5, "average_tau": 0.5}
ALL_SLOTS = {
    "Adam": {"amsgrad": True},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.5},
}
KINDS = [
    name if name in ("Adam", "Lamb") else pytest.param(name, marks=pytest.mark.slow)
    for name in OPTIMIZERS
    if hasattr(keras.optimizers, name)
]


def uneven_learner(kind):
    random.seed(0)  # Keras's initializers take their seeds from it
    optimizer = make_optimizer(
        kind, learning_rate=1.0, global_clipnorm=0.5, **ALL_SLOTS.get(kind, {})
    )
    return make_learner(network=Uneven(None, seeded()), optimizer=optimizer, fused=1, rules=RULES)


def train(learner, updates):
    rng = np.random.default_rng(0)
    for _ in range(updates):
        learner.update(random_batch(rng, 1), 0.01)
    return learner.get_state()


def assert_close(state, other, atol=0):
    assert {g: set(a) for g, a in state.items()} == {g: set(a) for g, a in other.items()}
    for group, arrays in state.items():
        for name, array in arrays.items():
            np.testing.assert_allclose(array, other[group][name], atol, atol, err_msg=group + name)


def scramble(learner):
    """Give every variable other values, and return those."""
    variables, rng = learner._update.variables, np.random.default_rng(0)
    values = [rng.uniform(1, 99, v.shape).astype(v.dtype) for v in variables]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    learner._read_variables()
    return values


@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_learn_and_are_saved_as_they_would_be_one_by_one(kind, monkeypatch):
    packed = uneven_learner(kind)
    looks_at_matrices = kind in ("Adafactor", "Lamb", "Muon", "ScheduleFreeAdamW")
    assert len(packed._update.flat.members) == (0 if looks_at_matrices else 6)
    if not looks_at_matrices:
        monkeypatch.setattr(LIMIT, 0)
        single = uneven_learner(kind)
        assert not single._update.flat.members
        assert_close(train(single, 7), state := train(packed, 7), atol=1e-4)
        single.set_state(state)
        assert_close(train(single, 3), train(packed, 3), atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_loads_whatever_is_packed(kind, monkeypatch):
    scramble(learner := uneven_learner(kind))
    state = learner.get_state()
    monkeypatch.setattr("qtool.learner.backends.driver.Driver._max_joined_size", 200)
    monkeypatch.setattr(LIMIT, 200)
    (other := uneven_learner(kind)).set_state(state)
    assert_close(other.get_state(), state)


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_is_the_list_of_variables_with_weights_packed_up_to_16384(kind, monkeypatch):
    monkeypatch.setattr(LIMIT, 2**14)
    values = scramble(learner := uneven_learner(kind))
    shapes = [list(v.shape) for v in (*learner._update.variables, *learner._update.flat.members)]
    monkeypatch.setattr(LIMIT, 200)
    reader = uneven_learner(kind)
    reader.set_state({"variables": values, "shapes": shapes, "metric_totals": {}})
    assert_close(reader.get_state(), learner.get_state())
    with pytest.raises(InputError, match="other weights"):
        make_learner().set_state({"variables": values, "shapes": shapes, "metric_totals": {}})


@pytest.mark.parametrize("limit", [0, 5, 2**14])
def test_a_stored_state_of_format_1_gives_its_checkpoints_weights(limit, monkeypatch):
    folder = Path(__file__).parents[1] / "promises/format-1/run"
    store = StateStore(folder / "state")
    stored = store.fill(store.outline(), None)["session"]["trainer"]
    monkeypatch.setattr(LIMIT, limit)
    learner = make_loop(
        {table: RECIPE[table] for table in ("env", "network")} | RUNS["run"]
    ).learner
    learner.set_state(stored["learner"])
    saved = load_model(folder / "last.keras")
    for mine, theirs in zip(learner.q_model().get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_array_equal(mine, theirs)
    state = learner.get_state()
    assert state["optimizer"]["iteration"] == stored["updates"]
    assert min(array.min() for array in state["optimizer.velocity"].values()) >= 0
    assert min(array.min() for array in state["optimizer.momentum"].values()) < 0


class Unnamed(keras.Layer):
    """Its weights get names from Keras's counters, and its sublayers are in containers."""

    def build(self, shape):
        self.first, self.second = (self.add_weight(shape[1:], "ones") for _ in range(2))
        self.third = self.add_weight((), "ones", name=f"{self.name}_gain")
        self.inner = {"all": [keras.Sequential([keras.Input(shape[1:]), keras.layers.Dense(2)])]}
        self.dropout = keras.layers.Dropout(0.5)

    def call(self, x):
        return self.dropout(self.inner["all"][0](x * self.first + self.second) * self.third)


class Own(keras.optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.slots = [self.add_variable_from_reference(v) for v in variables for _ in range(2)]
        self.scalars = [self.add_variable(()) for _ in range(2)]


def test_names_do_not_depend_on_what_the_process_has_built_before():
    class Nested(Mlp):
        def body(self, encoded):
            return Unnamed()(encoded)

    def names():
        network = Nested(MlpOptions(noisy=True), SETUP)
        learner = make_learner(network=network, agent=Auxiliary(None, SETUP), kind=Own)
        return {group: list(arrays) for group, arrays in learner.get_state().items()}

    dense = [f"Dense.{n}/{weight}" for n in range(4) for weight in ("kernel", "bias")]
    own = ["Unnamed.0/variable", "Unnamed.0/variable.1", "Unnamed.0/unnamed_gain"]
    assert names() == (found := names())
    assert {group: set(names) for group, names in found.items()} == {
        "weights": {*own, *dense, "Dropout.0/seed_generator_state"},
        "target": {*own, *dense[:-2]},
        "optimizer": {"iteration", "learning_rate", "variable", "variable.1"},
        "optimizer.slot": {*own, *dense},
        "optimizer.slot.1": {*own, *dense},
        "seeds": {"noise"},
        "metric_totals": set(),
    }


def test_the_order_of_the_optimizers_variables_does_not_matter(monkeypatch):
    learner = make_learner(kind="Adam")
    state = learner.get_state()
    state["optimizer.momentum"]["Dense.0/kernel"] += 1
    variables = keras.optimizers.Adam.variables.fget
    monkeypatch.setattr(keras.optimizers.Adam, "variables", property(lambda o: variables(o)[::-1]))
    (reordered := make_learner(kind="Adam")).set_state(state)
    slots = {v.name.split("_")[-1]: v.numpy() for v in reordered._update.optimizer.variables}
    assert (set(slots["momentum"]), set(slots["velocity"])) == ({1}, {0})


class Stack(Network):
    def body(self, encoded):
        for units in self.options:
            encoded = keras.layers.Dense(units, use_bias=False, kernel_initializer="ones")(encoded)
        return encoded


def test_a_state_is_refused_with_the_first_weight_that_differs():
    one, other = (make_learner(network=Stack(units, SETUP)) for units in ([2, 4], [5, 1]))
    assert one.q_model().count_params() == other.q_model().count_params()
    one.set_state(state := one.get_state())
    with pytest.raises(InputError, match=r"other weights.*`Dense.0/kernel`.*\(4, 2\).*\(4, 5\)"):
        other.set_state(state)
    with_momentum = state | {"optimizer.momentum": state["weights"]}
    with pytest.raises(InputError, match=r"`Dense.0/kernel` \(optimizer.momentum\).* is absent"):
        one.set_state(with_momentum)
    del state["target"]["Dense.1/kernel"]
    with pytest.raises(InputError, match=r"`Dense.1/kernel` \(target\) was absent"):
        one.set_state(state)
