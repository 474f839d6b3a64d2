"""What differs between the backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from qtool.experience.records import Array
from qtool.learner.packing import Packer
from qtool.learner.update import Update
from qtool.plugin.base import Tensor


class Driver(ABC):
    """Compiles an update into a loop, and holds the variables' current values."""

    def __init__(self, update: Update, q_model: keras.Model) -> None:
        self.update = update
        self.q_model = q_model

    @abstractmethod
    def compile(
        self, packer: Packer, *, fused_updates: int, published: Sequence[Any]
    ) -> Callable[[], Array]:
        """A call that makes the updates now in the packer.

        It returns one flat vector: the `published` variables, then K reports.
        """

    @abstractmethod
    def forward(self, frames: Mapping[str, Array]) -> Array:
        """Q-values from the compiled model. Each new number of rows compiles again."""

    def write_back(self) -> None:  # noqa: B027
        """Make the Keras variables current."""

    def read_in(self) -> None:  # noqa: B027
        """Go on from the Keras variables, after they were assigned."""

    def call_q(self, frames: Mapping[str, Tensor]) -> Tensor:
        inputs = self.q_model.input
        return self.q_model(dict(frames) if isinstance(inputs, dict) else frames[inputs.name])


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])
