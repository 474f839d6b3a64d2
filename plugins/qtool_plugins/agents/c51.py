"""C51, which learns a categorical distribution of the return (Bellemare et al. 2017)."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from qtool.plugin import Agent, Array, Batch, Count, Loss, NetworkCall, OutputLayer, Tensor
from qtool_plugins.agents.dqn import DoubleOptions, look_ahead, select

_MAX_SHARE_OUTSIDE = 0.01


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
    """Learns a probability for each of a fixed set of returns. Q is the distribution's mean."""

    Options = C51Options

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
        outputs = online(batch.observations, training=True)
        logs = ops.log_softmax(select(outputs["logits"], batch.actions))
        ahead = look_ahead(batch, online, target, self.options)
        moved = ahead.rewards[:, None] + batch.discounts[:, None] * self.options.support
        wanted = self._projected(moved, ops.softmax(ahead.mix(ahead.outputs["logits"])))
        losses = -ops.sum(wanted * logs, axis=-1)
        entropy = -ops.sum(wanted * ops.log(ops.maximum(wanted, 1e-30)), axis=-1)
        metrics = {"mean_q": select(outputs["q"], batch.actions)}
        return Loss(losses=losses, errors=losses - entropy, metrics=metrics)

    def _projected(self, values: Tensor, masses: Tensor) -> Tensor:
        """Project onto the atoms [B, atoms], splitting each mass between its two nearest atoms.

        Unlike the usual floor and ceiling, this keeps the mass of a value that is exactly an atom.
        """
        from keras import ops

        options = self.options
        places = ops.clip((values - options.v_min) / options.spacing, 0, options.atoms - 1)
        nearness = ops.relu(
            1 - ops.abs(places[..., None] - ops.arange(options.atoms, dtype="float32"))
        )
        return ops.sum(masses[..., None] * nearness, axis=1)
