"""Private APIs of TensorFlow and Keras are used in one file, and qtool works without them."""

import ast
import re
import sys
from types import ModuleType

import keras
import pytest
from gymnasium import spaces

from qtool import private_apis
from qtool.learner.assembly import make_optimizer
from qtool.learner.model import build_models, layers_in
from qtool.plugin import InputError, Network, Setup, Spaces
from qtool.recipe.kinds import OPTIMIZERS
from qtool.recipe.tables import NetworkTable
from qtool_plugins.agents import Dqn
from qtool_plugins.networks import Mlp, MlpOptions
from tests.helpers import REPOSITORY
from tests.learner.test_state import Unnamed, assert_close, train
from tests.learner.test_update import SETUP, make_learner

on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="only it needs them"
)
TRIALS = (private_apis._unchecked_calls_work, private_apis.stateless_optimizer_mixin)
# On TensorFlow's variables, Keras's ScheduleFreeAdamW overwrites the old momentum before using it.
COMPARABLE = [name for name in OPTIMIZERS if name != "ScheduleFreeAdamW"]


@pytest.fixture
def try_again():
    """Make qtool find out again which private APIs work, when called and after the test."""

    def forget():
        for trial in TRIALS:
            trial.cache_clear()

    yield forget
    forget()


def replace_module(monkeypatch, name, **members):
    """Change what later imports get. The libraries themselves keep the real module."""
    vars(module := ModuleType(name)).update(members)
    monkeypatch.setitem(sys.modules, name, module)


@on_tensorflow
@pytest.mark.parametrize(
    "kind", [n if n == "AdamW" else pytest.param(n, marks=pytest.mark.slow) for n in COMPARABLE]
)
def test_without_them_the_same_is_learned(kind, monkeypatch, try_again):
    def learned():
        optimizer = make_optimizer(kind, learning_rate=1.0, weight_decay=0.1)
        return train(make_learner(optimizer=optimizer, fused=2, rules={"average_tau": 0.5}), 5)

    expected = learned()
    assert all(trial() for trial in TRIALS), "the installed versions have lost a fast path"
    replace_module(monkeypatch, "keras.src.optimizers.base_optimizer")
    monkeypatch.setattr(private_apis, "_unchecked_call", lambda function: function.no_such_name)
    try_again()
    assert_close(learned(), expected, atol=1e-6)
    assert not any(trial() for trial in TRIALS)


@on_tensorflow
def test_one_that_has_changed_its_behaviour_is_not_used(monkeypatch, try_again):
    from keras.src.optimizers.base_optimizer import BaseOptimizer
    from tensorflow.python import eager

    vars(execute := ModuleType("execute"))["quick_execute"] = lambda *arguments: arguments[2]
    private_apis._unchecked_calls_work()  # so that TensorFlow has imported the real module
    monkeypatch.setattr(eager, "execute", execute)
    monkeypatch.setattr(BaseOptimizer, "_apply_weight_decay", lambda self, variables: None)
    try_again()
    assert not any(trial() for trial in TRIALS)


def test_keras_is_told_that_tensorflow_is_missing_only_inside_the_block(monkeypatch):
    from keras.src.utils.module_utils import tensorflow

    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    monkeypatch.setattr(tensorflow, "_available", True)
    with private_apis.without_importing_tensorflow():
        assert not tensorflow.available
    assert tensorflow.available
    replace_module(monkeypatch, "keras.src.utils.module_utils")
    with private_apis.without_importing_tensorflow():
        assert tensorflow.available


def test_the_walk_over_layers_finds_those_that_keras_knows():
    inputs = keras.Input((3,))
    wrapped = keras.layers.SpectralNormalization(keras.layers.Dense(2))(Unnamed()(inputs))
    model = keras.Sequential([inputs, keras.Model(inputs, wrapped)])
    assert set(map(id, layers_in([model]))) >= set(map(id, model._flatten_layers()))


def test_a_lambda_is_found_inside_another_layer():
    class Hidden(Network):
        def body(self, encoded):
            return keras.Sequential([keras.layers.Lambda(lambda x: x)])(encoded)

    with pytest.raises(InputError, match="`Lambda` layer"):
        build_models(SETUP, Hidden(None, SETUP), Dqn(None, SETUP), NetworkTable())


def test_an_observations_key_may_be_the_name_that_keras_gives_its_first_layer():
    keras.backend.clear_session(free_memory=False)  # which resets the counters of names
    keys = spaces.Dict({key: spaces.Box(0, 1, (2,)) for key in ("dense", "mean", "a b")})
    setup = Setup(spaces=Spaces.from_gymnasium(keys, spaces.Discrete(2)), rng=SETUP.rng)
    network = Mlp(MlpOptions(hidden=[2], dueling=True), setup)
    model = build_models(setup, network, Dqn(None, setup), NetworkTable()).q
    assert {"dense", "dense_1", "mean", "mean_1"} <= {op.name for op in model.operations}


def test_no_other_source_file_uses_one():
    files = [f for top in ("qtool", "plugins") for f in (REPOSITORY / top).glob("**/*.py")]
    texts = {f: f.read_text("utf-8") for f in files if ".venv" not in f.parts}
    inputs = keras.Input((1,))
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
    objects = (inputs, model, model.layers[1], model.weights[0], keras.optimizers.SGD())
    theirs = {name for o in objects for name in dir(o) if re.match("_[^_]", name)}

    def private_names(text):
        found = re.findall(r"keras\.src|tensorflow\.python|jax\._src|\b(?:tf|keras)\._[^_]", text)
        for node in ast.walk(ast.parse(text)):
            is_theirs = isinstance(node, ast.Attribute) and node.attr in theirs
            if is_theirs and ast.unparse(node.value) not in ("self", "cls"):
                found.append(node.attr)
        return found

    assert private_names("model._flatten_layers()") == ["_flatten_layers"]
    assert [file.name for file, text in texts.items() if private_names(text)] == ["private_apis.py"]
