"""What networks and agents share: both add layers to the model."""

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
        """Its own subclasses of `keras.Layer`, without which its checkpoints would not open.

        Import them in here, from a module of their own, as that imports Keras.
        """
        return ()

    def noise(self, size: int, *, per_sample: bool = False) -> Tensor:
        """Standard normal numbers, [1, size] or per sample [B, size], to build layers on.

        They are drawn anew for each call in an update and for each exploring step. In evaluation
        and in the checkpoint they are 0.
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
