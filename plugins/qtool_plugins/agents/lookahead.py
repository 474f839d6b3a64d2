"""The bootstrapping that all agents share: plain, double and Munchausen targets."""

from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from qtool.plugin import Batch, Fraction, NetworkCall, Options, Tensor

# Not −∞: a terminal state may have no legal action, and 0 × ∞ is NaN.
_ILLEGAL = -1e30


class DoubleOptions(Options):
    double: bool = False
    """Use double Q-learning: the online network picks the next action, and the target network
    values it. This reduces overestimation."""


class MunchausenOptions(DoubleOptions):
    munchausen: bool = False
    """Use Munchausen RL: learn the values of a softmax policy π, and add ln π(action) to each
    reward. It widens the gaps between actions, so Q is not the expected return."""
    munchausen_tau: float = Field(default=0.03, ge=1e-6, le=1e6)
    """The temperature τ of Munchausen's softmax policy, in the units of Q."""
    munchausen_alpha: Fraction = 0.9
    """The share of τ · ln π(action) that Munchausen adds to the reward."""
    munchausen_clip: float = Field(default=1.0, gt=0)
    """Munchausen clips τ · ln π(action) from below at minus this value."""

    @model_validator(mode="after")
    def _munchausen_is_on_if_tuned(self) -> Self:
        """Refuse Munchausen's options unless the recipe sets `munchausen`, to true or false."""
        tuned = sorted(name for name in self.model_fields_set if name.startswith("munchausen_"))
        if tuned and "munchausen" not in self.model_fields_set:
            raise ValueError(f"has `{tuned[0]}`, which needs munchausen = true")
        return self


@dataclass(frozen=True, kw_only=True)
class Lookahead:
    """The target of a sample is rewards + discount · Σ_a policy(a) · (a's value in `outputs`)."""

    outputs: dict[str, Tensor]
    """The target network's outputs for the next observations."""
    policy: Tensor
    """[B, A]: the weights of the next actions."""
    rewards: Tensor

    def mix(self, values: Tensor) -> Tensor:
        """Average values [B, A, ...] over the actions, weighted by the policy."""
        return _weighted(values, self.policy)


def look_ahead(
    batch: Batch, online: NetworkCall, target: NetworkCall, options: DoubleOptions
) -> Lookahead:
    """Evaluate the next observations, and choose the policy to bootstrap with.

    It is greedy by the target network, or with `double` by the online one (van Hasselt et al.
    2016). With Munchausen (Vieillard et al. 2020) it is π = softmax(Q / τ), and the reward gains
    α · clip(τ · ln π(a | s)) and the discounted τ · entropy of π at the next state.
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
    """Pick each row's action from [B, A, ...]. A one-hot product fuses better than a gather."""
    from keras import ops

    return _weighted(values, ops.one_hot(actions, values.shape[1]))


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    from keras import ops

    return ops.sum(values * (weights if len(values.shape) == 2 else weights[..., None]), axis=1)
