"""Q-learning with a target network (Mnih et al. 2015)."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from qtool.plugin import Agent, Batch, Loss, NetworkCall, Plan, Tensor
from qtool_plugins.agents.lookahead import MunchausenOptions, legal, look_ahead, select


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
        if self.options.advantage:
            targets = targets - self.options.advantage * _gaps(batch, target)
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


def _gaps(batch: Batch, target: NetworkCall) -> Tensor:
    """Compute the gaps [B], V(s) − Q(s, a), by the target network (Bellemare et al. 2016)."""
    from keras import ops

    values = target(batch.observations)["q"]
    best = ops.max(legal(values, batch.observations.masks), axis=-1)
    return best - select(values, batch.actions)
