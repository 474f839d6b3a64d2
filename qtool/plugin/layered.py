"""The common base class of networks and agents, which both add layers to the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from qtool.plugin.base import Part, Tensor


@dataclass(frozen=True)
class NoiseInput:
    tensor: Tensor
    per_sample: bool


class Layered(Part):
    @classmethod
    def layer_classes(cls) -> Sequence[type]:
        """Return the plugin's subclasses of `keras.Layer`, which loading a checkpoint needs.

        Import them inside this method, so that importing the plugin does not import Keras.
        """
        return ()

    def noise(self, size: int, *, per_sample: bool = False) -> Tensor:
        """Return a model input of standard normal noise: [1, size], or per sample [B, size].

        It is drawn anew for each call in an update and for each exploring step. In evaluation
        and in the checkpoint it is 0.
        """
        import keras

        name = f"{type(self).__name__}_noise_{len(self._noise_inputs)}"
        tensor = keras.Input((size,), dtype="float32", name=name)
        self._noise_inputs.append(NoiseInput(tensor, per_sample))
        return tensor

    @cached_property
    def _noise_inputs(self) -> list[NoiseInput]:
        return []


def noise_inputs(*parts: Layered) -> list[NoiseInput]:
    return [noise for part in parts for noise in part._noise_inputs]
