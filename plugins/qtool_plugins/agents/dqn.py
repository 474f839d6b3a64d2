"""DQN (Mnih et al. 2015), and the double and Munchausen targets that the other agents share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, model_validator

from qtool.plugin import Agent, Batch, Fraction, Loss, NetworkCall, Options, Plan, Tensor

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


class DqnOptions(MunchausenOptions):
    loss: Literal["huber", "mse"] = "huber"
    """The loss of a TD error δ. "mse" is δ². "huber" is δ²/2 up to |δ| = 1, then |δ| − 1/2."""
    advantage: float = Field(default=0.0, ge=0, lt=1)
    """Advantage learning: subtract this share of V(s) − Q(s, a) from the target, which widens the
    gap between the best action and the others. It helps where a single step changes little."""
    max_value: float | None = None
    """Cap the next state's value at this in the target, such as 0 if no reward is positive."""


class Dqn(Agent):
    """Moves Q(s, a) towards the reward plus the discounted value of the best next action."""

    Options = DqnOptions
    accepts = ("transitions", "targets")

    @classmethod
    def conflicts(cls, options: DqnOptions, plan: Plan) -> Iterator[str]:
        used = {
            "double": options.double,
            "munchausen": options.munchausen,
            "max_value": options.max_value is not None,
        }
        for name in used:
            if used[name] and plan.batches_hold == "targets":
                yield (
                    f"agent.{name} has no meaning with this replay buffer, which computes the "
                    f"targets itself, from one network. Set agent.{name} = false, or choose "
                    "another replay.kind."
                )

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        from keras import ops

        chosen = select(online(batch.observations, training=True)["q"], batch.actions)
        targets = self._targets(batch, online, target) if batch.targets is None else batch.targets
        if self.options.advantage:  # Bellemare et al. 2016
            values = target(batch.observations)["q"]
            best = ops.max(legal(values, batch.observations.masks), axis=-1)
            targets = targets - self.options.advantage * (best - select(values, batch.actions))
        errors = ops.stop_gradient(targets) - chosen
        if self.options.loss == "mse":
            losses = ops.square(errors)
        else:
            size = ops.abs(errors)
            losses = ops.where(size <= 1, 0.5 * ops.square(errors), size - 0.5)
        return Loss(losses=losses, errors=errors, metrics={"mean_q": chosen})

    def _targets(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Tensor:
        """Compute the targets [B]: r + discount · the next state's value."""
        from keras import ops

        ahead = look_ahead(batch, online, target, self.options)
        value = ahead.mix(ahead.outputs["q"])
        if self.options.max_value is not None:
            value = ops.minimum(value, self.options.max_value)
        return ahead.rewards + batch.discounts * value
