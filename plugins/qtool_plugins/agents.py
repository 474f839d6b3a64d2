"""The agents DQN (Mnih et al. 2015), C51 (Bellemare et al. 2017), QR-DQN and IQN (Dabney et al.
2018), of which the last three learn the distribution of the return. For learning offline, CQL
(Kumar et al. 2020) and behaviour cloning."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from qtool.plugin import (
    Actions,
    Agent,
    Array,
    Batch,
    Count,
    Fraction,
    Loss,
    NetworkCall,
    Options,
    OutputLayer,
    Plan,
    Tensor,
    hookimpl,
)
from qtool_plugins.networks import Widths

QTOOL_API = 1
_MAX_SHARE_OUTSIDE = 0.01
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


class Heads:
    """Operations on [B, A] tensors, whose columns belong to one head or to one for each dimension.

    With factored heads Q(s, a) = mean_i Q_i(s, a_i) (Seyde et al. 2023). So an action, like a
    policy, is a row of weights on the columns that adds up to 1.
    """

    def __init__(self, actions: Actions) -> None:
        self._columns = actions.heads.astype(np.int32)
        self.count = len(self._columns)
        self._is_real = np.diff(self._columns, prepend=-1) > 0
        """[heads, largest size]: false where a smaller head is padded."""

    def select(self, values: Tensor, actions: Tensor) -> Tensor:
        """Pick each row's action from [B, A, ...]. A one-hot product fuses better than a gather."""
        from keras import ops

        weights = self._join(ops.one_hot(actions, self._columns.shape[1]))
        return _weighted(values, weights / self.count if self.count > 1 else weights)

    def greedy(self, q_values: Tensor) -> Tensor:
        from keras import ops

        return ops.argmax(self._split(q_values), axis=-1)

    def best_value(self, q_values: Tensor) -> Tensor:
        from keras import ops

        best = ops.max(self._split(q_values), axis=-1)
        return ops.mean(best, axis=-1) if self.count > 1 else best

    def cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return −ln softmax(logits)[action] among the legal choices, averaged over the heads."""
        return -self.select(
            self.log_softmax(legal(logits, batch.observations.masks)), batch.actions
        )

    def log_softmax(self, values: Tensor) -> Tensor:
        from keras import ops

        return self._join(ops.log_softmax(self._split(values)))

    def _split(self, values: Tensor) -> Tensor:
        """Reshape to [B, heads, largest size], if there are several heads."""
        from keras import ops

        if self.count == 1:
            return values
        if self._is_real.all():
            return ops.reshape(values, (-1, *self._columns.shape))
        return ops.where(self._is_real, ops.take(values, self._columns, axis=1), 2 * _ILLEGAL)

    def _join(self, values: Tensor) -> Tensor:
        from keras import ops

        if self.count == 1:
            return values
        flat = ops.reshape(values, (-1, self._columns.size))
        real = np.flatnonzero(self._is_real).astype(np.int32)
        return flat if self._is_real.all() else ops.take(flat, real, axis=1)


def look_ahead(
    batch: Batch,
    online: NetworkCall,
    target: NetworkCall,
    options: DoubleOptions,
    heads: Heads,
    output: str,
) -> tuple[Tensor, Tensor]:
    """Return the rewards [B] and the target network's `output` [B, ...] for the next observations.

    That output is averaged over the actions under a policy: greedy by the target network, or with
    `double` by the online one (van Hasselt et al. 2016). With Munchausen (Vieillard et al. 2020) it
    is π = softmax(Q / τ), and the reward gains α · clip(τ · ln π(a | s)) and the discounted
    τ · entropy of π at the next state.
    """
    from keras import ops

    assert batch.successors is not None
    outputs, masks = target(batch.successors), batch.successors.masks
    ranking = (online(batch.successors) if options.double else outputs)["q"]
    if not (isinstance(options, MunchausenOptions) and options.munchausen):
        return batch.rewards, heads.select(outputs[output], heads.greedy(legal(ranking, masks)))

    tau = options.munchausen_tau
    next_logs = heads.log_softmax(legal(ops.stop_gradient(ranking) / tau, masks))
    policy = ops.exp(next_logs) / heads.count
    entropy = -ops.sum(policy * next_logs, axis=-1)
    logs = heads.log_softmax(legal(target(batch.observations)["q"] / tau, batch.observations.masks))
    bonus = ops.maximum(tau * heads.select(logs, batch.actions), -options.munchausen_clip)
    rewards = batch.rewards + options.munchausen_alpha * bonus + batch.discounts * (tau * entropy)
    return rewards, _weighted(outputs[output], policy)


def legal(q_values: Tensor, masks: Tensor | None) -> Tensor:
    from keras import ops

    return q_values if masks is None else ops.where(masks, q_values, _ILLEGAL)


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

    Options: ClassVar[Any] = DqnOptions
    accepts = ("transitions", "targets")
    supported_features: ClassVar[Collection[str]] = ("factored_actions", "memory", "two_players")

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
        return self._td_loss(online(batch.observations, training=True)["q"], batch, online, target)

    def _td_loss(
        self, q_values: Tensor, batch: Batch, online: NetworkCall, target: NetworkCall
    ) -> Loss:
        from keras import ops

        heads = Heads(self.setup.spaces.actions)
        chosen = heads.select(q_values, batch.actions)
        if (targets := batch.targets) is None:
            rewards, value = look_ahead(batch, online, target, self.options, heads, "q")
            if self.options.max_value is not None:
                value = ops.minimum(value, self.options.max_value)
            targets = rewards + batch.discounts * value
        if self.options.advantage:  # Bellemare et al. 2016
            values = target(batch.observations)["q"]
            best = heads.best_value(legal(values, batch.observations.masks))
            gaps = best - heads.select(values, batch.actions)
            targets = targets - self.options.advantage * gaps
        errors = ops.stop_gradient(targets) - chosen
        if self.options.loss == "mse":
            losses = ops.square(errors)
        else:
            size = ops.abs(errors)
            losses = ops.where(size <= 1, 0.5 * ops.square(errors), size - 0.5)
        return Loss(losses=losses, errors=errors, metrics={"mean_q": chosen})


class CqlOptions(DqnOptions):
    alpha: float = Field(default=1.0, ge=0, le=1e6)
    """The weight α of the conservative term. Higher stays closer to the data, and 0 is `dqn`."""
    temperature: float = Field(default=1.0, ge=1e-6, le=1e6)
    """The temperature τ of the conservative term, in the units of Q. An action that the data never
    take ends up a few τ below those that they do."""


class Cql(Dqn):
    """DQN for logged data: it also lowers the values of the actions that were not taken."""

    Options = CqlOptions
    supported_features = (*Dqn.supported_features, "offline")

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        """Add α · (τ · logsumexp_b Q(s, b) / τ − Q(s, a)) to DQN's loss."""
        q_values, tau = online(batch.observations, training=True)["q"], self.options.temperature
        loss = self._td_loss(q_values, batch, online, target)
        gap = tau * Heads(self.setup.spaces.actions).cross_entropy(q_values / tau, batch)
        return replace(loss, losses=loss.losses + self.options.alpha * gap)


class BehaviorCloning(Agent):
    """Behaviour cloning: predicts the action that was taken, and ignores the rewards."""

    supported_features = ("factored_actions", "memory", "offline")

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        logits = online(batch.observations, training=True)["q"]
        losses = Heads(self.setup.spaces.actions).cross_entropy(logits, batch)
        return Loss(losses=losses, errors=losses)


class C51Options(DoubleOptions):
    atoms: Count = Field(default=51, ge=2, le=1024)
    """The number of atoms: the evenly spaced values that the return can take."""
    v_min: float = Field(default=-10.0, ge=-1e30)
    """The lowest atom, as a discounted return of the rewards after any scaling or clipping."""
    v_max: float = Field(default=10.0, le=1e30)
    """The highest atom. A return outside the range is clipped to it."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError(
                f"needs a `v_min` below its `v_max`, and has {self.v_min:g} and {self.v_max:g}"
            )
        return self

    @property
    def support(self) -> Array:
        return np.linspace(self.v_min, self.v_max, self.atoms, dtype=np.float32)

    @property
    def spacing(self) -> float:
        return (self.v_max - self.v_min) / (self.atoms - 1)


class C51(Agent):
    """Learns a probability for each of a fixed set of returns. Q is the distribution's mean.

    It takes no factored actions: the best choices of single dimensions would not make the best
    action, as the mean of a softmax is not linear.
    """

    Options = C51Options
    supported_features = ("memory", "two_players")

    @classmethod
    def doubts(cls, options: C51Options, returns: Array, discounts: Array) -> Iterator[str]:
        low, high = options.v_min, options.v_max
        returns = returns + discounts * np.clip(0, low, high)
        beyond = np.abs(returns - returns.clip(low, high)) > options.spacing / 2
        if beyond.mean() > _MAX_SHARE_OUTSIDE:
            yield (
                f"The discounted returns run from {returns.min():.3g} to {returns.max():.3g}, and "
                f"{beyond.mean():.0%} of them are outside agent.v_min = {low:g} to agent.v_max = "
                f"{high:g}, where `c51` cannot tell them apart. Widen that range to hold the "
                "returns of good play too, or shrink the rewards with env.reward_scale."
            )

    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        from keras import layers, ops

        atoms = self.options.atoms
        logits = layers.Reshape((-1, atoms))(output(features, atoms))
        shares = layers.Rescaling(self.options.support.tolist())(layers.Softmax()(logits))
        return {"q": ops.sum(shares, axis=-1), "logits": logits}

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        """Compute the cross-entropy with the next state's distribution, shifted and projected.

        The error for prioritized replay is the Kullback-Leibler divergence, as in Rainbow.
        """
        from keras import ops

        assert batch.discounts is not None
        options, outputs = self.options, online(batch.observations, training=True)
        heads = Heads(self.setup.spaces.actions)
        logs = ops.log_softmax(heads.select(outputs["logits"], batch.actions))
        rewards, next_logits = look_ahead(batch, online, target, options, heads, "logits")
        moved = rewards[:, None] + ops.multiply(batch.discounts[:, None], options.support)
        # Project onto the atoms, splitting each mass between its two nearest atoms. Unlike the
        # usual floor and ceiling, this keeps the mass of a value that is exactly an atom.
        places = ops.clip((moved - options.v_min) / options.spacing, 0, options.atoms - 1)
        atoms = ops.arange(options.atoms, dtype="float32")
        nearness = ops.relu(1 - ops.abs(places[..., None] - atoms))
        wanted = ops.sum(ops.softmax(next_logits)[..., None] * nearness, axis=1)
        losses = -ops.sum(wanted * logs, axis=-1)
        entropy = -ops.sum(wanted * ops.log(ops.maximum(wanted, 1e-30)), axis=-1)
        metrics = {"mean_q": heads.select(outputs["q"], batch.actions)}
        return Loss(losses=losses, errors=losses - entropy, metrics=metrics)


class QuantileOptions(MunchausenOptions):
    quantiles: Count = Field(default=32, le=1024)
    """The number of quantiles per sample."""
    kappa: float = Field(default=1.0, ge=0)
    """The Huber threshold κ: the loss is quadratic for errors up to it. 0 is the plain L1 form."""


class IqnOptions(QuantileOptions):
    cosines: Count = Field(default=64, le=1024)
    """How many cosines encode a quantile's level."""
    hidden: Widths = Field(default=[])
    """The widths of dense layers applied to the product of the features and a level's embedding."""


class Quantile(Agent):
    """Learns evenly spaced quantiles of the return, so it needs no range. Q is their mean."""

    Options: ClassVar[Any] = QuantileOptions
    supported_features = ("factored_actions", "memory", "two_players")

    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        from keras import layers, ops

        count = self.options.quantiles
        quantiles = layers.Reshape((-1, count))(output(features, count))
        return {"q": ops.mean(quantiles, axis=[2]), "quantiles": quantiles}

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        """Σ_i mean_j |τ_i − [u_ij < 0]| · Huber_κ(u_ij) / κ, where u_ij = target_j − quantile_i.

        The error for prioritized replay is the target's mean minus the quantiles' mean.
        """
        from keras import ops

        assert batch.discounts is not None
        count, kappa = self.options.quantiles, self.options.kappa
        outputs = online(batch.observations, training=True)
        heads = Heads(self.setup.spaces.actions)
        chosen = heads.select(outputs["quantiles"], batch.actions)
        levels = outputs.get("levels", (ops.arange(count, dtype="float32") + 0.5) / count)
        rewards, following = look_ahead(batch, online, target, self.options, heads, "quantiles")
        wanted = ops.stop_gradient(rewards[:, None] + batch.discounts[:, None] * following)
        gaps = wanted[:, None, :] - chosen[:, :, None]
        sizes = ops.abs(gaps)
        if kappa:
            sizes = ops.where(sizes <= kappa, ops.square(gaps) / (2 * kappa), sizes - kappa / 2)
        tilts = ops.abs(levels[..., None] - ops.cast(gaps < 0, "float32"))
        q_values = ops.mean(chosen, axis=-1)
        return Loss(
            losses=ops.sum(tilts * sizes, axis=(1, 2)) / count,
            errors=ops.mean(wanted, axis=-1) - q_values,
            metrics={"mean_q": q_values},
        )


class Iqn(Quantile):
    """Learns the return's quantile at any level, from levels that are drawn at random."""

    Options = IqnOptions

    def head(self, features: Tensor, output: OutputLayer) -> dict[str, Tensor]:
        """Draw one level uniformly from each of N equal strata, or without noise its middle."""
        from keras import layers, ops

        count, cosines, width = self.options.quantiles, self.options.cosines, features.shape[-1]
        noise = self.noise(count, per_sample=True)
        within = ops.erf(layers.Rescaling(math.sqrt(0.5))(noise))  # uniform from −1 to 1
        middles = (np.arange(count) + 0.5) / count
        levels = layers.Rescaling(0.5 / count, middles.tolist())(within)
        angles = ops.repeat(layers.Reshape((count, 1))(levels), cosines, axis=2)
        waves = ops.cos(layers.Rescaling((np.pi * np.arange(cosines)).tolist())(angles))
        embedded = layers.Dense(width, "relu")(waves)
        joint = ops.reshape(
            ops.multiply(layers.Reshape((1, width))(features), embedded), (-1, width)
        )
        for units in self.options.hidden:
            joint = layers.Dense(units, "relu")(joint)
        values = ops.reshape(output(joint, 1), (-1, count, self.setup.spaces.actions.count))
        quantiles = layers.Permute((2, 1))(values)
        return {"q": ops.mean(quantiles, axis=[2]), "quantiles": quantiles, "levels": levels}


@hookimpl
def qtool_agents() -> dict[str, type[Agent]]:
    online = {"dqn": Dqn, "c51": C51, "quantile": Quantile, "iqn": Iqn}
    return {**online, "cql": Cql, "bc": BehaviorCloning}
