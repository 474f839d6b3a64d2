"""The Fourier basis (Konidaris et al. 2011): values that are linear in fixed cosines."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from pydantic import Field

from qtool.plugin import Count, InputError, Network, Options, Spaces, Tensor

_MAX_FEATURES = 2**14


class FourierOptions(Options):
    order: Count = Field(default=3, le=64)
    """The highest frequency along each input. d inputs make (order + 1)^d features."""


class Fourier(Network):
    """Linear in cos(π c·x) for all integer vectors c up to `order`, for a few bounded inputs."""

    Options = FourierOptions

    @classmethod
    def misfits(cls, options: FourierOptions, spaces: Spaces) -> Iterator[str]:
        if any(leaf.categorical or leaf.picture_axis is not None for leaf in spaces.leaves):
            yield f'`fourier` takes plain numbers, not {spaces.describe()}. Use "mlp".'

    def body(self, encoded: Tensor) -> Tensor:
        from keras import layers, ops

        numbers, frequencies = encoded.shape[-1], range(self.options.order + 1)
        if len(frequencies) ** numbers > _MAX_FEATURES:
            raise InputError(
                f"{numbers} numbers at network.order = {self.options.order} make over "
                f'{_MAX_FEATURES:,} features. Lower the order, or use "mlp".'
            )
        # The encoded numbers run from −1 to 1, and the basis is for 0 to 1.
        kernel = math.pi / 2 * np.array(list(product(frequencies, repeat=numbers))).T
        angles = layers.Dense(kernel.shape[1], trainable=False)
        angles.build(encoded.shape)
        angles.set_weights([kernel, kernel.sum(axis=0)])
        # Smaller features at higher frequencies keep the values smooth where there is no data.
        sizes = 1 / np.maximum(np.linalg.norm(kernel, axis=0) / (math.pi / 2), 1)
        return layers.Rescaling(sizes.tolist())(ops.cos(angles(encoded)))
