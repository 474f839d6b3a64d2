"""The contract of a network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from qtool.experience.spaces import Spaces
from qtool.plugin.base import Tensor
from qtool.plugin.layered import Layered

_SMALL_SIDE = 12


class Network(Layered, ABC):
    """The layers between the encoded observation and the agent's head, as a functional graph."""

    needs_a_picture: ClassVar[bool] = False
    """A run in which `picture` would not be called is refused."""

    @classmethod
    def misfits(cls, options: Any, spaces: Spaces) -> Iterable[str]:
        """Why these options cannot take such observations, and the fix. The run is refused."""
        return ()

    def picture(self, image: Tensor) -> Tensor:
        """Features from a part of the observation that is a picture, [B, height, width, C].

        By default a small CNN, which strides until the picture is at most 12 across.
        """
        from keras import layers

        features = image
        while (side := max(features.shape[1:3])) > _SMALL_SIDE or features is image:
            stride = 4 if side > 64 else 2 if side > _SMALL_SIDE else 1
            filters, kernel = 16 if features is image else 32, max(2 * stride, 3)
            features = layers.Conv2D(filters, kernel, stride, "same", activation="relu")(features)
        return layers.Flatten()(features)

    @abstractmethod
    def body(self, encoded: Tensor) -> Tensor:
        """Features [B, F] from the encoded observation."""

    def output(self, features: Tensor, per_action: int) -> Tensor:
        """[B, A × per_action], an action's outputs side by side, from features [B, F]."""
        import keras

        return keras.layers.Dense(self.setup.spaces.actions.count * per_action)(features)
