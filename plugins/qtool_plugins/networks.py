"""The built-in networks: fully connected ones, and convolutional ones for image observations."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from qtool.plugin import Array, Count, InputError, Network, Options, Spaces, Tensor, hookimpl

QTOOL_API = 1
_MAX_WEIGHTS = 2**30
_SCALE_OF_CELLS = 0.25  # what is learned from a cell holds only there, so it is learned last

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
Widths = Annotated[list[Annotated[Count, Field(le=16_384)]], Field(max_length=64)]
_Filters = Annotated[Count, Field(le=4096)]
_Pixels = Annotated[Count, Field(le=256)]
_Convolutions = Annotated[
    list[tuple[_Filters, _Pixels, _Pixels]], Field(min_length=1, max_length=64)
]


class LinearOptions(Options):
    initializer: Initializer = "zeros"
    """How to initialise the weights: a Keras initializer, or "uniform" over `initial_range`."""
    initial_range: tuple[float, float] | None = None
    """The lowest and highest initial weight for the "uniform" initializer, by default ±0.05."""
    bias: bool = True
    """Give each layer a bias."""
    dueling: bool = False
    """Use a dueling head: Q = V + A − mean(A), from separate value and advantage outputs."""
    advantage_scale: float = Field(default=1.0, gt=0, le=1)
    """Multiply the dueling head's A by this. A then starts smaller and learns more slowly than V,
    so noise changes the greedy action less."""
    noisy: bool = False
    """Explore with NoisyNet: learned noise on the dense layers' weights, off in evaluation."""
    initial_noise: float = Field(default=0.5, gt=0, le=100)
    """NoisyNet's σ₀: a weight's noise starts at σ₀ / √(its layer's number of inputs)."""

    @model_validator(mode="after")
    def _is_dueling_if_scaled(self) -> Self:
        if self.advantage_scale != 1 and "dueling" not in self.model_fields_set:
            raise ValueError("has an `advantage_scale`, which needs dueling = true")
        return self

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
    """How to initialise the weights: a Keras initializer, or "uniform" over `initial_range`."""
    hidden: Widths = Field(default=[64, 64])
    """The width of each hidden layer."""
    activation: Literal[
        "relu", "leaky_relu", "elu", "selu", "gelu", "silu", "tanh", "sigmoid", "softplus", "linear"
    ] = "relu"
    """The activation function of the hidden layers."""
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
        outputs = self._dense(features, actions * per_action)
        if not self.options.dueling:
            return outputs
        if self.options.advantage_scale != 1:
            outputs = layers.Rescaling(self.options.advantage_scale)(outputs)
        advantages = layers.Reshape((actions, per_action))(outputs)
        value = layers.Reshape((1, per_action))(self._dense(features, per_action))
        baseline = ops.subtract(value, ops.mean(advantages, axis=1, keepdims=True))
        return layers.Flatten()(ops.add(advantages, baseline))

    def _dense(self, inputs: Tensor, units: int, activation: str | None = None) -> Tensor:
        from keras import layers, ops

        if not self.options.noisy:
            return self._layer(layers.Dense, inputs, units, activation)
        outputs = ops.add(
            self._layer(layers.Dense, inputs, units), self._weight_noise(inputs, units)
        )
        return layers.Activation(activation)(outputs) if activation else outputs

    def _weight_noise(self, inputs: Tensor, units: int) -> Tensor:
        """Compute what factorised noise adds to a dense layer's output (Fortunato et al. 2018).

        With f(ε) = sign(ε)·√|ε|, weight (i, j) moves by σ_ij·f(ε_i)·f(ε_j) and bias j by
        σ_j·f(ε_j). So σ can be the weights of a second plain Dense layer between two products.
        """
        from keras import initializers, layers, ops

        before, after = (
            ops.multiply(ops.sign(noise), ops.sqrt(ops.abs(noise)))
            for noise in map(self.noise, (inputs.shape[-1], units))
        )
        start = initializers.Constant(self.options.initial_noise / math.sqrt(inputs.shape[-1]))
        sigmas = layers.Dense(
            units, use_bias=self.options.bias, kernel_initializer=start, bias_initializer=start
        )
        return ops.multiply(sigmas(ops.multiply(inputs, before)), after)

    def _layer(self, kind: Any, inputs: Tensor, *arguments: Any) -> Tensor:
        return self._built(kind, inputs, *arguments)(inputs)

    def _built(self, kind: Any, inputs: Tensor, *arguments: Any) -> Any:
        """Make a Dense or Conv2D layer for these inputs, with the options' bias and initializer."""
        from keras import initializers

        initializer: Any = self.options.initializer
        if initializer == "uniform":
            initializer = initializers.RandomUniform(*self.options.initial_range or ())
        layer = kind(*arguments, use_bias=self.options.bias, kernel_initializer=initializer)
        declared = layer.kernel_initializer
        if initializer == "glorot_uniform":
            # Glorot weights are drawn in NumPy, because JAX would compile its generator per shape.
            layer.kernel_initializer = self._glorot_uniform
        layer.build(inputs.shape)
        layer.kernel_initializer = declared
        return layer

    def _glorot_uniform(self, shape: tuple[int, ...], dtype: str) -> Array:
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        return self.setup.rng.uniform(-limit, limit, shape).astype(dtype)


class Mlp(Linear):
    """Fully connected hidden layers, after a small CNN for any image."""

    Options: ClassVar[Any] = MlpOptions
    picture = Network.picture

    @classmethod
    def misfits(cls, options: Any, spaces: Spaces) -> Iterator[str]:
        weights = sum(inputs * units for inputs, units in pairwise(options.hidden))
        if weights > _MAX_WEIGHTS:
            yield (
                f"network.hidden makes over {weights:,} weights, and a checkpoint holds at most "
                f"{_MAX_WEIGHTS:,}. Use fewer or narrower layers."
            )

    def body(self, encoded: Tensor) -> Tensor:
        features = encoded
        for units in self.options.hidden:
            if self.options.layer_norm:
                features = self._activate(self._dense(features, units), normalise=True)
            else:
                features = self._dense(features, units, self.options.activation)
        return features

    def _activate(self, features: Tensor, normalise: bool) -> Tensor:
        from keras import layers

        if normalise:
            features = layers.LayerNormalization(epsilon=1e-5)(features)
        return layers.Activation(self.options.activation)(features)


class _ImageOptions(MlpOptions):
    hidden: Widths = Field(default=[256])
    """The width of each dense layer after the convolutions."""
    normalize_convolutions: bool = True
    """With `layer_norm`, normalise the channels of the convolutions too. It is slow on a CPU."""


class CnnOptions(_ImageOptions):
    convolutions: _Convolutions = Field(default=[(16, 4, 2), (32, 4, 2)])
    """The [filters, kernel, stride] of each convolution."""
    padding: bool = False
    """Pad each layer's input, so that only its stride shrinks the image."""

    @field_validator("convolutions", mode="before")
    @classmethod
    def _are_triples(cls, layers: Any) -> Any:
        if isinstance(layers, list) and not all(
            isinstance(layer, list | tuple) and len(layer) == 3 for layer in layers
        ):
            raise ValueError("must be [filters, kernel, stride] for each layer: [[16, 4, 2], ...]")
        return layers


class NatureCnnOptions(CnnOptions):
    hidden: Widths = Field(default=[512])
    """The width of each dense layer after the convolutions."""
    convolutions: _Convolutions = Field(default=[(32, 8, 4), (64, 4, 2), (64, 3, 1)])
    """The [filters, kernel, stride] of each convolution."""


class ImpalaCnnOptions(_ImageOptions):
    filters: list[_Filters] = Field(default=[16, 32, 32], min_length=1, max_length=16)
    """The number of filters in each stage. Each stage halves the image's width and height."""
    spectral_norm: bool = False
    """Keep the largest singular value of each convolution in the residual blocks at 1."""
    pool_to: _Pixels | None = None
    """Max-pool the last stage's output to this many pixels a side, whatever the image's size."""

    @model_validator(mode="after")
    def _has_a_norm(self) -> Self:
        if self.spectral_norm and self.initializer == "zeros":
            raise ValueError('cannot have spectral_norm with initializer = "zeros"')
        return self


class _Convolutional(Mlp):
    needs_a_picture = True

    def _activate_channels(self, features: Tensor) -> Tensor:
        options = self.options
        return self._activate(features, options.layer_norm and options.normalize_convolutions)


class Cnn(_Convolutional):
    """Convolutions of your choice, then dense layers."""

    Options: ClassVar[Any] = CnnOptions

    @classmethod
    def misfits(cls, options: CnnOptions, spaces: Spaces) -> Iterator[str]:
        yield from super().misfits(options, spaces)
        for leaf in spaces.leaves:
            if leaf.picture_axis is not None:
                yield from cls._too_small(options, *leaf.shape[leaf.picture_axis :][:2])

    @staticmethod
    def _too_small(options: CnnOptions, height: int, width: int) -> Iterator[str]:
        needed = 1
        for _, kernel, stride in reversed(options.convolutions):
            needed = 1 if options.padding else (needed - 1) * stride + kernel
        if min(height, width) < needed:
            yield (
                f"The image is {width} wide and {height} high, and network.convolutions "
                f"need at least {needed} pixels a side. Use a larger image, fewer or smaller "
                "convolutions, or network.padding = true."
            )

    def picture(self, image: Tensor) -> Tensor:
        from keras import layers

        for misfit in self._too_small(self.options, *image.shape[1:3]):  # a board of codes
            raise InputError(misfit)
        features, padding = image, "same" if self.options.padding else "valid"
        for filters, kernel, stride in self.options.convolutions:
            features = self._layer(layers.Conv2D, features, filters, kernel, stride, padding)
            features = self._activate_channels(features)
        return layers.Flatten()(features)


class NatureCnn(Cnn):
    """The three convolutions and the dense layer of Mnih et al. 2015."""

    Options = NatureCnnOptions


class ImpalaCnn(_Convolutional):
    """Stages of a convolution, a max-pool and two residual blocks (Espeholt et al. 2018)."""

    Options = ImpalaCnnOptions

    def picture(self, image: Tensor) -> Tensor:
        from keras import layers

        features = image
        for filters in self.options.filters:
            features = self._layer(layers.Conv2D, features, filters, 3, 1, "same")
            features = layers.MaxPooling2D(3, 2, "same")(features)
            for _ in range(2):
                change = features
                for _ in range(2):
                    change = self._activate_channels(change)
                    change = self._residual_convolution(change, filters)
                features = layers.Add()([features, change])
        features = self._activate_channels(features)
        for axis in (1, 2) if self.options.pool_to else ():
            features = _max_pool_to(self.options.pool_to, features, axis)
        return layers.Flatten()(features)

    def _residual_convolution(self, inputs: Tensor, filters: int) -> Tensor:
        from keras import layers

        if not self.options.spectral_norm:
            return self._layer(layers.Conv2D, inputs, filters, 3, 1, "same")
        convolution = self._built(layers.Conv2D, inputs, filters, 3, 1, "same")
        # In float32, as it writes the kernel back, and bfloat16 would round each update away.
        layer = layers.SpectralNormalization(convolution, dtype="float32", autocast=False)

        def call(inputs: Tensor, training: bool = False) -> Tensor:
            """Do as Keras does, without its branch for a kernel of zeros, at which a GPU waits."""
            if training:
                vector, kernel = layer.normalized_weights()
                layer.vector_u.assign(vector)
                layer.kernel.assign(kernel)
            return convolution(inputs)

        outputs, layer.call = layer(inputs), call
        return outputs


def _max_pool_to(size: int, features: Tensor, axis: int) -> Tensor:
    """Adaptive max-pooling: of n pixels, output i covers ⌊i·n / size⌋ up to ⌈(i + 1)·n / size⌉."""
    from keras import layers, ops

    length, parts = features.shape[axis], []
    for index in range(size):
        window = slice(index * length // size, -(-(index + 1) * length // size))
        parts.append(ops.max(features[(*[slice(None)] * axis, window)], axis, keepdims=True))
    return layers.Concatenate(axis)(parts) if size > 1 else parts[0]


class BoardOptions(MlpOptions):
    reach: Count = Field(default=2, le=8)
    """The most steps, along rows and columns, between two pieces that count as a pair."""


class Board(Mlp):
    """Dense layers on a board's cells, and on where its pieces are relative to each other.

    Each channel marks one kind of piece. Two kinds at a given offset set the same input anywhere
    on the board (Liang et al. 2016), so what is learned in one place holds in all.
    """

    Options = BoardOptions
    needs_a_picture = True

    def picture(self, image: Tensor) -> Tensor:
        from keras import layers

        cells = layers.Rescaling(_SCALE_OF_CELLS)(image)
        parts = [cells, _pairs(image, self.options.reach), *_places(image)]
        return layers.Concatenate()([layers.Flatten()(part) for part in parts])


def _by_kind(image: Tensor) -> Tensor:
    """Rearrange [B, height, width, kinds] as [B, kinds, cells]."""
    from keras import layers

    return layers.Permute((2, 1))(layers.Reshape((-1, image.shape[-1]))(image))


def _pairs(image: Tensor, reach: int) -> Tensor:
    """Flag each two kinds that occur at each offset, [B, kinds, offsets × kinds].

    The offsets go down or right only, as the opposite one is the same pair with its kinds swapped.
    """
    from keras import layers, ops

    # With the rows end to end and a margin after each, an offset is a slice.
    line = _by_kind(layers.ZeroPadding2D(((0, reach + 1), (0, reach)))(image))
    height, stride = image.shape[1], image.shape[2] + reach
    starts = [
        down * stride + right
        for down in range(reach + 1)
        for right in range(down - reach if down else 0, reach - down + 1)
    ]
    shifted = [line[:, :, start : start + height * stride] for start in starts]
    others = layers.Permute((2, 1))(layers.Concatenate(axis=1)(shifted))
    return ops.minimum(ops.matmul(shifted[0], others), 1)


def _places(image: Tensor) -> list[Tensor]:
    """Return each kind's centre, the edges it touches, and the kinds it is below or right of."""
    from keras import layers, ops

    height, width = image.shape[1:3]
    row, column = np.indices((height, width)).reshape(2, -1)
    edges = [row == 0, row == height - 1, column == 0, column == width - 1]
    columns = [np.ones_like(row), row - (height - 1) / 2, column - (width - 1) / 2, *edges]
    sums = ops.matmul(_by_kind(image), np.stack(columns, axis=1, dtype="float32"))
    centres = ops.divide(sums[:, :, 1:3], ops.maximum(sums[:, :, :1], 1))
    is_there = ops.minimum(sums[:, :, :1], 1)
    is_beyond = ops.clip(ops.subtract(centres[:, :, None], centres[:, None]), 0, 1)
    return [
        layers.Rescaling([4 / (height - 1), 4 / (width - 1)])(centres),
        ops.minimum(sums[:, :, 3:], 1),
        ops.multiply(is_beyond, ops.multiply(is_there[:, :, None], is_there[:, None])),
    ]


@hookimpl
def qtool_networks() -> dict[str, type[Network]]:
    return {
        "linear": Linear,
        "mlp": Mlp,
        "board": Board,
        "cnn": Cnn,
        "nature_cnn": NatureCnn,
        "impala_cnn": ImpalaCnn,
    }
