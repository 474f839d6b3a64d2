"""The base class of agents. An agent is a learning rule: it defines the loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

from qtool.experience.records import Array, Batch, Observations
from qtool.plugin.base import Layered, Metric, Tensor

OutputLayer: TypeAlias = Callable[[Tensor, int], Tensor]
"""The network's `output` method: it maps features and a count per action to [B, A × count]."""


class NetworkCall(Protocol):
    """Runs the network. The result has the head's outputs, such as "q", and "features"."""

    def __call__(self, observations: Observations, training: bool = False) -> dict[str, Tensor]: ...


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What an agent computes for a batch. Every tensor is [B]."""

    losses: Tensor
    """The loss of each sample. The learner minimises their weighted mean."""
    errors: Tensor
    """The error of each sample, usually its TD error. The replay buffer gets it as `feedback`."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Metrics whose means are shown and logged."""


class Agent(Layered, ABC):
    """A learning rule. Write it in `keras.ops` only, so that it compiles on every backend."""

    accepts: ClassVar[Sequence[str]] = ("transitions",)
    """The kinds of batch that it can learn from: "transitions", "targets" or both."""
    glossary = {
        "mean_q": Metric(
            help="The mean Q-value of the sampled actions since the previous report.",
            label="mean Q",
            is_headline=True,
        )
    }

    @classmethod
    def doubts(cls, options: Any, returns: Array, discounts: Array) -> Iterable[str]:
        """Return warnings, with their fixes, if the options do not suit recent steps' returns.

        `returns` has each step's discounted return, as far as its episode has been played.
        `discounts` has what the rest of that return would be multiplied by.
        """
        return ()

    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        """Build named outputs on the network's features. "q", [B, A], is acted on and saved."""
        return {"q": output(features, 1)}

    def extra_layers(self) -> Sequence[Any]:
        """Return built layers that only `loss` calls. They are trained, but not in checkpoints."""
        return ()

    @abstractmethod
    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        """Compute the loss of one batch of [B, ...] tensors. No gradient flows through `target`."""
