"""What every agent takes from a transition's successor: whose values count, and how much."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from qtool.plugin import Batch, Fraction, NetworkCall, Options, Tensor

# Not −∞: a terminal successor may have no legal action, and 0 × ∞ is no number.
_ILLEGAL = -1e30


class DoubleOptions(Options):
    double: bool = False
    """The online network picks the next action and the target values it, against overestimates."""


class MunchausenOptions(DoubleOptions):
    munchausen: bool = False
    """Learn the values of a softmax policy π, and add the log of π(action) to each reward. It
    widens the gaps between actions, so Q is no longer the expected return."""
    munchausen_tau: float = Field(default=0.03, ge=1e-6, le=1e6)
    """π's temperature, in the units of Q."""
    munchausen_alpha: Fraction = 0.9
    """The share of τ · ln π(action) that is added."""
    munchausen_clip: float = Field(default=1.0, gt=0)
    """τ · ln π(action) counts as no less than minus this."""

    @model_validator(mode="after")
    def _munchausen_is_on_if_tuned(self) -> Self:
        """Unless the recipe itself says that it is off."""
        tuned = sorted(name for name in self.model_fields_set if name.startswith("munchausen_"))
        if tuned and "munchausen" not in self.model_fields_set:
            raise ValueError(f"has `{tuned[0]}`, which needs munchausen = true")
        return self


@dataclass(frozen=True, kw_only=True)
class Lookahead:
    """The target of a sample is rewards + discount · Σ_a policy(a) · (a's value in `outputs`)."""

    outputs: dict[str, Tensor]
    """The target network's, at the successors."""
    policy: Tensor
    """[B, A]: the weights of the next actions."""
    rewards: Tensor
    """[B]"""

    def mix(self, values: Tensor) -> Tensor:
        """[B, ...]: the policy's mean of [B, A, ...]."""
        return _weighted(values, self.policy)


def look_ahead(
    batch: Batch, online: NetworkCall, target: NetworkCall, options: DoubleOptions
) -> Lookahead:
    """The policy takes the best legal action, by the target network or with `double` by the
    online one (van Hasselt et al. 2016).

    With Munchausen (Vieillard et al. 2020) it is π = softmax(Q / τ), and the reward gains
    α · clip(τ · ln π(a | s)) and the discounted τ · entropy of π at the successor.
    """
    from keras import ops

    assert batch.successors is not None
    outputs, masks = target(batch.successors), batch.successors.masks
    ranking = (online(batch.successors) if options.double else outputs)["q"]
    if not (isinstance(options, MunchausenOptions) and options.munchausen):
        best = ops.one_hot(ops.argmax(legal(ranking, masks), axis=-1), ranking.shape[-1])
        return Lookahead(outputs=outputs, policy=best, rewards=batch.rewards)

    tau = options.munchausen_tau
    next_logs = ops.log_softmax(legal(ops.stop_gradient(ranking) / tau, masks))
    policy = ops.exp(next_logs)
    entropy = -ops.sum(policy * next_logs, axis=-1)
    logs = ops.log_softmax(legal(target(batch.observations)["q"] / tau, batch.observations.masks))
    bonus = ops.maximum(tau * select(logs, batch.actions), -options.munchausen_clip)
    rewards = batch.rewards + options.munchausen_alpha * bonus + batch.discounts * (tau * entropy)
    return Lookahead(outputs=outputs, policy=policy, rewards=rewards)


def legal(q_values: Tensor, masks: Tensor | None) -> Tensor:
    from keras import ops

    return q_values if masks is None else ops.where(masks, q_values, _ILLEGAL)


def select(values: Tensor, actions: Tensor) -> Tensor:
    """[B, ...]: each row's part of [B, A, ...]. A one-hot product fuses better than a gather."""
    from keras import ops

    return _weighted(values, ops.one_hot(actions, values.shape[1]))


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    from keras import ops

    return ops.sum(values * (weights if len(values.shape) == 2 else weights[..., None]), axis=1)
