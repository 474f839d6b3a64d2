"""Taking the mean frame off a picture, so that what moves stands out from what does not."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from keras import layers

from qtool.errors import QtoolWarning
from qtool.experience.leaf import Leaf
from qtool.experience.records import Array
from qtool.experience.ring import Ring
from qtool.plugin.base import Tensor

_FEWEST_FRAMES, _MOST_FRAMES = 1000, 2**14


@dataclass(frozen=True)
class Centring:
    """A stock layer that subtracts a weight. No gradient moves it, and no target copies it."""

    leaf: Leaf
    layer: Any

    @classmethod
    def of(cls, leaf: Leaf) -> Self:
        return cls(
            leaf, layers.BatchNormalization(center=False, scale=False, epsilon=0, trainable=False)
        )

    def apply(self, numbers: Tensor) -> Tensor:
        return layers.Reshape(numbers.shape[1:])(self.layer(layers.Flatten()(numbers)))

    def mean_of(self, ring: Ring) -> Array:
        """The value for the layer's `moving_mean`, from frames spread evenly over the ring."""
        slots = np.flatnonzero(ring.is_step)
        if ring.oldest.max() >= ring.count and len(slots) < _FEWEST_FRAMES:
            warnings.warn(
                f"network.center_pictures takes its mean frame from only {len(slots):,} frames, as "
                "the replay keeps no more of the warm-up. It may show what moves in those.",
                QtoolWarning,
                stacklevel=1,
            )
        slots = slots[np.linspace(0, len(slots) - 1, min(len(slots), _MOST_FRAMES), dtype=int)]
        frames = ring.frames[self.leaf.name]
        total = sum(frames[part].sum(axis=0, dtype=float) for part in np.array_split(slots, 64))
        return np.tile(np.ravel(total / len(slots)), ring.history).astype(np.float32)
