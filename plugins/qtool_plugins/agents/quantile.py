"""QR-DQN and IQN, which learn quantiles of the return (two papers by Dabney et al. 2018)."""

import math
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from qtool.plugin import Agent, Batch, Count, Loss, NetworkCall, OutputLayer, Tensor
from qtool_plugins.agents.dqn import MunchausenOptions, look_ahead, select
from qtool_plugins.networks.dense import Widths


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
        chosen = select(outputs["quantiles"], batch.actions)
        levels = outputs.get("levels", (ops.arange(count, dtype="float32") + 0.5) / count)
        ahead = look_ahead(batch, online, target, self.options)
        following = ahead.mix(ahead.outputs["quantiles"])
        wanted = ops.stop_gradient(ahead.rewards[:, None] + batch.discounts[:, None] * following)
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
