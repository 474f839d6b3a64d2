"""The contract of a learning rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

from qtool.experience.records import Array, Batch, Observations
from qtool.plugin.base import Metric, Tensor
from qtool.plugin.layered import Layered

OutputLayer: TypeAlias = Callable[[Tensor, int], Tensor]
"""The network's `output`: features and the outputs per action, to [B, A × per_action]."""


class NetworkCall(Protocol):
    """Runs the whole network, and gives what the head gave as well as the body's "features"."""

    def __call__(self, observations: Observations, training: bool = False) -> dict[str, Tensor]: ...


@dataclass(frozen=True, kw_only=True)
class Loss:
    """An agent's verdict on a batch. Every tensor is [B]."""

    losses: Tensor
    """The learner weights and averages these, and descends."""
    errors: Tensor
    """How wrong each sample was, such as its TD error. The replay is told."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Figures whose means are shown and logged."""


class Agent(Layered, ABC):
    """A learning rule, in pure `keras.ops`, so that it compiles on either backend."""

    accepts: ClassVar[Sequence[str]] = ("transitions",)
    """The kinds of batch that it can learn from: "transitions", "targets" or both."""
    glossary = {
        "mean_q": Metric(
            help="The mean Q of the sampled actions since the last row.",
            label="mean Q",
            is_headline=True,
        )
    }

    @classmethod
    def doubts(cls, options: Any, returns: Array, discounts: Array) -> Iterable[str]:
        """Why these options do not suit the returns of some recent steps, and the fix: a warning.

        `returns` are the discounted rewards for learning, as far as they are known, and
        `discounts` what the unknown rest would be multiplied by.
        """
        return ()

    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        """Named outputs from the body's features. "q", [B, A], is what acts and what is saved."""
        return {"q": output(features, 1)}

    def extra_layers(self) -> Sequence[Any]:
        """Built Keras layers that only `loss` calls. They are trained, but are no part of Q."""
        return ()

    @abstractmethod
    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        """The loss of one batch of [B, ...] tensors. No gradient flows through `target`."""
