import keras
import numpy as np
import pytest
from gymnasium import spaces

from qtool.plugin import Setup, Spaces
from qtool_plugins.networks import Cnn, CnnOptions, Linear, LinearOptions, Mlp, MlpOptions

SPACES = Spaces.from_gymnasium(spaces.Discrete(1), spaces.Discrete(3))
SETUP = Setup(spaces=SPACES, rng=np.random.default_rng(0))


def model_of(network, features=1):
    inputs = keras.Input((features,))
    return keras.Model(inputs, network.output(network.body(inputs), 1))


@pytest.mark.parametrize(("scale", "expected"), [(1, [8, 9, 13]), (0.5, [9, 9.5, 11.5])])
def test_dueling_adds_the_value_to_the_centred_advantages(scale, expected):
    model = model_of(Linear(LinearOptions(dueling=True, advantage_scale=scale, bias=False), SETUP))
    model.set_weights(
        [np.array([[10]] if w.shape == (1, 1) else [[1, 2, 6]]) for w in model.weights]
    )
    np.testing.assert_allclose(model.predict_on_batch(np.ones((1, 1))), [expected])


def test_the_uniform_initializer_fills_its_range():
    options = LinearOptions(initializer="uniform", initial_range=(2, 3), bias=False)
    (kernel,) = model_of(Linear(options, SETUP), features=300).get_weights()
    assert (kernel.min(), kernel.max()) == pytest.approx((2, 3), abs=0.05)


def test_the_default_weights_are_spread_as_keras_spreads_them():
    image = keras.Input((9, 9, 20))
    network = Cnn(CnnOptions(convolutions=[(30, 3, 1)], hidden=[40]), SETUP)
    model = keras.Model(image, network.body(network.picture(image)))
    layers = [layer for layer in model.layers if layer.weights]
    assert [type(layer.kernel_initializer).__name__ for layer in layers] == ["GlorotUniform"] * 2
    for layer in layers:
        ours, stock = layer.kernel.numpy(), np.array(layer.kernel_initializer(layer.kernel.shape))
        np.testing.assert_allclose(
            np.quantile(ours, [0, 0.25, 1]), np.quantile(stock, [0, 0.25, 1]), atol=stock.max() / 10
        )


def test_the_layers_are_those_asked_for():
    model = model_of(Mlp(MlpOptions(hidden=[5, 4], layer_norm=True, bias=False), SETUP))
    shapes = [tuple(weight.shape) for weight in model.weights]
    assert shapes == [(1, 5), (5,), (5,), (5, 4), (4,), (4,), (4, 3)]
