"""Convolutional networks, for image observations."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from qtool.plugin import Count, Leaf, Spaces, Tensor
from qtool_plugins.networks.dense import Mlp, MlpOptions, Widths

_Filters = Annotated[Count, Field(le=4096)]
_Pixels = Annotated[Count, Field(le=256)]


class _ImageOptions(MlpOptions):
    hidden: Widths = Field(default=[256])
    """The width of each dense layer after the convolutions."""
    normalize_convolutions: bool = True
    """With `layer_norm`, normalise the channels of the convolutions too. It is slow on a CPU."""


class CnnOptions(_ImageOptions):
    convolutions: list[tuple[_Filters, _Pixels, _Pixels]] = Field(
        default=[(16, 4, 2), (32, 4, 2)], min_length=1, max_length=64
    )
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
    convolutions: list[tuple[_Filters, _Pixels, _Pixels]] = Field(
        default=[(32, 8, 4), (64, 4, 2), (64, 3, 1)], min_length=1, max_length=64
    )
    """The [filters, kernel, stride] of each convolution."""


class ImpalaCnnOptions(_ImageOptions):
    filters: list[_Filters] = Field(default=[16, 32, 32], min_length=1, max_length=16)
    """The number of filters in each stage. Each stage halves the image's width and height."""


class _Convolutional(Mlp):
    needs_a_picture = True

    def _convolve(
        self, features: Tensor, filters: int, kernel: int, stride: int, padding: str
    ) -> Tensor:
        from keras import layers

        return self._weighted(layers.Conv2D, features, filters, kernel, stride, padding)

    def _activate_channels(self, features: Tensor) -> Tensor:
        options = self.options
        return self._activate(features, options.layer_norm and options.normalize_convolutions)


class Cnn(_Convolutional):
    """Convolutions of your choice, then dense layers."""

    Options: ClassVar[Any] = CnnOptions

    @classmethod
    def misfits(cls, options: CnnOptions, spaces: Spaces) -> Iterator[str]:
        needed = 1
        for _, kernel, stride in reversed(options.convolutions):
            needed = 1 if options.padding else (needed - 1) * stride + kernel
        for height, width in filter(None, map(_sides, spaces.leaves)):
            if min(height, width) < needed:
                yield (
                    f"The image is {width} wide and {height} high, and network.convolutions "
                    f"need at least {needed} pixels a side. Use a larger image, fewer or smaller "
                    "convolutions, or network.padding = true."
                )

    def picture(self, image: Tensor) -> Tensor:
        from keras import layers

        features, padding = image, "same" if self.options.padding else "valid"
        for filters, kernel, stride in self.options.convolutions:
            features = self._convolve(features, filters, kernel, stride, padding)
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
            features = self._convolve(features, filters, 3, 1, "same")
            features = layers.MaxPooling2D(3, 2, "same")(features)
            for _ in range(2):
                change = features
                for _ in range(2):
                    change = self._activate_channels(change)
                    change = self._convolve(change, filters, 3, 1, "same")
                features = layers.Add()([features, change])
        return layers.Flatten()(self._activate_channels(features))


def _sides(leaf: Leaf) -> tuple[int, ...]:
    return () if leaf.picture_axis is None else leaf.shape[leaf.picture_axis :][:2]
