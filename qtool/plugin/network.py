"""The contract of a network."""

from abc import ABC, abstractmethod

from qtool.plugin.base import Part, Tensor


class Network(Part, ABC):
    """The layers between the encoded observation and the agent's head, as a functional graph."""

    @abstractmethod
    def body(self, encoded: Tensor) -> Tensor:
        """Features [B, F] from the encoded observation."""

    def output(self, features: Tensor, per_action: int) -> Tensor:
        """[B, A × per_action], an action's outputs side by side, from features [B, F]."""
        import keras

        return keras.layers.Dense(self.setup.spaces.actions.count * per_action)(features)
