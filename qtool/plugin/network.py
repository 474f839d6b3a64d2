"""The base class of networks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from qtool.experience.spaces import Spaces
from qtool.plugin.base import Layered, Tensor

_SMALL_SIDE = 12


class Network(Layered, ABC):
    """The layers between the encoded observation and the agent's head, as a functional graph."""

    needs_a_picture: ClassVar[bool] = False
    """Whether to refuse a run in which no image would reach `picture`."""

    @classmethod
    def misfits(cls, options: Any, spaces: Spaces) -> Iterable[str]:
        """Return reasons, with their fixes, why these options cannot take such observations."""
        return ()

    def picture(self, image: Tensor) -> Tensor:
        """Build features from an image in the observation, [B, height, width, C].

        The default is a small CNN, which downsamples until the image is at most 12 pixels across.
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
        """Build features [B, F] from the encoded observation."""

    def output(self, features: Tensor, per_action: int) -> Tensor:
        """Build the output layer, [B, A × per_action], with each action's outputs side by side."""
        import keras

        return keras.layers.Dense(self.setup.spaces.actions.count * per_action)(features)
