import keras
import numpy as np
import pytest

from qtool.learner.backends.xla_cpu import unstride
from tests.learner.test_update import call


@pytest.mark.parametrize(
    ("shape", "settings", "is_rewritten"),
    [
        ((20, 20, 4), {"kernel_size": 8, "strides": 4}, True),
        ((15, 22, 3), {"kernel_size": (2, 6), "strides": 2}, True),
        ((7, 8, 1), {"kernel_size": 3, "strides": 3}, True),
        ((9, 9, 2), {"kernel_size": 3, "strides": 2}, False),
        ((9, 9, 2), {"kernel_size": 4, "strides": (2, 1)}, False),
        ((9, 9, 2), {"kernel_size": 4, "strides": 2, "padding": "same"}, False),
    ],
)
def test_a_convolution_gives_what_keras_gives_and_keeps_its_config(shape, settings, is_rewritten):
    layer = keras.layers.Conv2D(5, kernel_initializer="zeros", **settings)
    model = keras.Sequential([keras.Input(shape), layer])
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.1, weight.shape) for weight in model.weights])
    images = np.float32(rng.normal(size=(3, *shape)))
    expected, config = call(model, images), model.get_config()
    unstride(model)
    assert ("convolution_op" in vars(layer)) == is_rewritten
    np.testing.assert_allclose(call(model, images), expected, atol=1e-5)
    assert model.get_config() == config
