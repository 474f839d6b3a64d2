import inspect

import keras
import pytest

import qtool
from qtool.recipe.kinds import OPTIMIZERS
from tests.helpers import make_loop

WRAPPERS = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}


def test_every_keras_optimizer_is_listed():
    classes = {
        name
        for name, value in vars(keras.optimizers).items()
        if inspect.isclass(value) and issubclass(value, keras.optimizers.Optimizer)
    }
    assert classes - WRAPPERS == set(OPTIMIZERS) & set(dir(keras.optimizers))


def test_one_that_this_keras_lacks_names_the_upgrade(monkeypatch):
    monkeypatch.delattr(keras.optimizers, "Lion")
    with pytest.raises(qtool.InputError, match=r"no optimizer Lion.*install --upgrade keras"):
        make_loop({"optimizer.kind": "Lion"})


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(keras.optimizers, name)])
def test_the_options_and_their_defaults_are_those_of_keras(name):
    shared = set(inspect.signature(keras.optimizers.SGD).parameters) - {"momentum", "nesterov"}
    parameters = inspect.signature(getattr(keras.optimizers, name)).parameters
    own = {key for key in parameters if key not in shared and not key.startswith("exclude_")}
    assert own <= set(OPTIMIZERS[name])
    assert OPTIMIZERS[name] == {key: parameters[key].default for key in OPTIMIZERS[name]}
