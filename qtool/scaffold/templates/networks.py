"""A network is the layers between the encoded observation and the Q-values."""

from qtool.plugin import Count, Network, Options, Tensor


class MyNetworkOptions(Options):
    width: Count = 64
    """The units of each layer."""
    blocks: Count = 2
    """How many residual blocks there are."""


class MyNetwork(Network):
    """Dense layers with skip connections."""

    Options = MyNetworkOptions

    def body(self, encoded: Tensor) -> Tensor:
        from keras import layers  # in here, so that a recipe is checked without Keras

        width = self.options.width
        features = layers.Dense(width)(encoded)
        for _ in range(self.options.blocks):
            change = layers.Dense(width, "relu")(layers.LayerNormalization()(features))
            features = layers.Add()([features, layers.Dense(width)(change)])
        return layers.LayerNormalization()(features)
