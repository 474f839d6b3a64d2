import inspect

import keras
import pytest

from qtool.recipe.kinds import OPTIMIZERS

WRAPPERS = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}


def test_every_keras_optimizer_is_listed():
    classes = {
        name
        for name, value in vars(keras.optimizers).items()
        if inspect.isclass(value) and issubclass(value, keras.optimizers.Optimizer)
    }
    assert classes - WRAPPERS == set(OPTIMIZERS)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_options_and_their_defaults_are_those_of_keras(name):
    shared = set(inspect.signature(keras.optimizers.SGD).parameters) - {"momentum", "nesterov"}
    parameters = inspect.signature(getattr(keras.optimizers, name)).parameters
    own = {key for key in parameters if key not in shared and not key.startswith("exclude_")}
    assert own <= set(OPTIMIZERS[name])
    assert OPTIMIZERS[name] == {key: parameters[key].default for key in OPTIMIZERS[name]}
