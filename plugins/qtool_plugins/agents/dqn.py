"""Q-learning with a target network (Mnih et al. 2015)."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from qtool.plugin import Agent, Batch, Loss, NetworkCall, Options, Plan, Tensor


class DqnOptions(Options):
    double: bool = False
    """The online network picks the next action and the target values it, against overestimates."""
    loss: Literal["huber", "mse"] = "huber"
    """Of an error δ. "mse": δ². "huber": δ²/2 up to |δ| = 1, and |δ| − 1/2 beyond."""
    advantage: float = Field(default=0.0, ge=0, lt=1)
    """Advantage learning: take this share of V(s) − Q(s, a) off the target, which widens the gap
    between the best action and the others. It helps where single steps are short."""
    max_value: float | None = None
    """No successor is taken to be worth more than this: 0, where no reward is positive."""


class Dqn(Agent):
    """Moves Q(s, a) towards the reward plus the discounted value of the best next action."""

    Options = DqnOptions
    accepts = ("transitions", "targets")

    @classmethod
    def conflicts(cls, options: DqnOptions, plan: Plan) -> Iterator[str]:
        used = {"double": options.double, "max_value": options.max_value is not None}
        for name in used:
            if used[name] and plan.batches_hold == "targets":
                yield (
                    f"agent.{name} has no meaning with this replay, which computes the targets "
                    f"itself, from one network. Set agent.{name} = false, or choose another "
                    "replay.kind."
                )

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        from keras import ops

        chosen = _select(online(batch.observations, training=True)["q"], batch.actions)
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
        """[B]: r + discount · Q_target(s', a*), where a* is the best legal action.

        Best by the target network, or with `double` by the online one (van Hasselt et al. 2016).
        """
        from keras import ops

        assert batch.successors is not None
        values = target(batch.successors)["q"]
        ranking = online(batch.successors)["q"] if self.options.double else values
        best = _select(values, ops.argmax(_legal(ranking, batch.successors.masks), axis=-1))
        if self.options.max_value is not None:
            best = ops.minimum(best, self.options.max_value)
        return batch.rewards + batch.discounts * best


def _gaps(batch: Batch, target: NetworkCall) -> Tensor:
    """[B]: V(s) − Q(s, a), by the target network (Bellemare et al. 2016)."""
    from keras import ops

    values = target(batch.observations)["q"]
    best = ops.max(_legal(values, batch.observations.masks), axis=-1)
    return best - _select(values, batch.actions)


def _legal(q_values: Tensor, masks: Tensor | None) -> Tensor:
    from keras import ops

    return q_values if masks is None else ops.where(masks, q_values, float("-inf"))


def _select(q_values: Tensor, actions: Tensor) -> Tensor:
    """[B]: each row's value of its action. A one-hot product fuses better than a gather."""
    from keras import ops

    return ops.sum(q_values * ops.one_hot(actions, q_values.shape[-1]), axis=-1)
