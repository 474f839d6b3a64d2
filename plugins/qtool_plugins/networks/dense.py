"""Networks of fully connected layers."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from qtool.plugin import Count, Network, Options, Tensor

Initializer = Literal[
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "lecun_uniform",
    "lecun_normal",
    "orthogonal",
    "uniform",
    "zeros",
]


class LinearOptions(Options):
    initializer: Initializer = "zeros"
    """How the weights start: a Keras initializer, or "uniform" over `initial_range`."""
    initial_range: tuple[float, float] | None = None
    """The lowest and the highest starting weight of the "uniform" initializer. Left out: ±0.05."""
    bias: bool = True
    """Give each layer a bias."""
    dueling: bool = False
    """Q = V + A − mean(A), from separate outputs for a state's value and the advantages."""

    @model_validator(mode="after")
    def _range_is_used_and_ordered(self) -> Self:
        if self.initial_range and self.initial_range[0] > self.initial_range[1]:
            raise ValueError("needs an `initial_range` with the lower number first")
        if self.initial_range and self.initializer != "uniform":
            raise ValueError(
                'has an `initial_range`, which needs initializer = "uniform". Or set it to false'
            )
        return self


class MlpOptions(LinearOptions):
    initializer: Initializer = "glorot_uniform"
    """How the weights start: a Keras initializer, or "uniform" over `initial_range`."""
    hidden: list[Annotated[Count, Field(le=16_384)]] = Field(default=[64, 64], max_length=64)
    """The width of each hidden layer."""
    activation: Literal[
        "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "tanh", "sigmoid", "softplus", "linear"
    ] = "relu"
    """Applied after each hidden layer."""
    layer_norm: bool = False
    """Normalise each hidden layer before its activation, which steadies learning."""

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.hidden and self.initializer == "zeros":
            raise ValueError(
                'cannot learn from initializer = "zeros", which keeps all the units of a hidden '
                'layer alike. Use "glorot_uniform"'
            )
        return self


class Linear(Network):
    """One dense layer. On a Discrete observation, and without a bias, it is a Q-table."""

    Options: ClassVar[Any] = LinearOptions

    def picture(self, image: Tensor) -> Tensor:
        from keras import layers

        return layers.Flatten()(image)

    def body(self, encoded: Tensor) -> Tensor:
        return encoded

    def output(self, features: Tensor, per_action: int) -> Tensor:
        """With dueling, Q = V + A − mean over the actions of A (Wang et al. 2016)."""
        from keras import layers, ops

        actions = self.setup.spaces.actions.count
        outputs = self._dense(actions * per_action)(features)
        if not self.options.dueling:
            return outputs
        advantages = layers.Reshape((actions, per_action))(outputs)
        value = layers.Reshape((1, per_action))(self._dense(per_action)(features))
        baseline = ops.subtract(value, ops.mean(advantages, axis=1, keepdims=True))
        return layers.Flatten()(ops.add(advantages, baseline))

    def _dense(self, units: int, activation: str | None = None) -> Any:
        import keras

        initializer = self.options.initializer
        if initializer == "uniform":
            initializer = keras.initializers.RandomUniform(*self.options.initial_range or ())
        return keras.layers.Dense(
            units, activation, use_bias=self.options.bias, kernel_initializer=initializer
        )


class Mlp(Linear):
    """Fully connected hidden layers, after a small CNN for any picture."""

    Options = MlpOptions
    picture = Network.picture

    def body(self, encoded: Tensor) -> Tensor:
        from keras import layers

        features = encoded
        for units in self.options.hidden:
            if self.options.layer_norm:
                features = layers.LayerNormalization(epsilon=1e-5)(self._dense(units)(features))
                features = layers.Activation(self.options.activation)(features)
            else:
                features = self._dense(units, self.options.activation)(features)
        return features
