"""Q-learning with a target network (Mnih et al. 2015)."""

from collections.abc import Iterator
from typing import Literal

from qtool.plugin import Agent, Batch, Loss, NetworkCall, Options, Plan, Tensor


class DqnOptions(Options):
    double: bool = False
    """The online network picks the next action and the target values it, against overestimates."""
    loss: Literal["huber", "mse"] = "huber"
    """Of an error δ. "mse": δ². "huber": δ²/2 up to |δ| = 1, and |δ| − 1/2 beyond."""


class Dqn(Agent):
    """Moves Q(s, a) towards the reward plus the discounted value of the best next action."""

    Options = DqnOptions
    accepts = ("transitions", "targets")

    @classmethod
    def conflicts(cls, options: DqnOptions, plan: Plan) -> Iterator[str]:
        if options.double and plan.batches_hold == "targets":
            yield (
                "agent.double has no meaning with this replay, which computes the targets itself, "
                "from one network. Set agent.double = false, or choose another replay.kind."
            )

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        from keras import ops

        chosen = _select(online(batch.observations, training=True)["q"], batch.actions)
        targets = self._targets(batch, online, target) if batch.targets is None else batch.targets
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
        if batch.successors.masks is not None:
            ranking = ops.where(batch.successors.masks, ranking, float("-inf"))
        return batch.rewards + batch.discounts * _select(values, ops.argmax(ranking, axis=-1))


def _select(q_values: Tensor, actions: Tensor) -> Tensor:
    """[B]: each row's value of its action. A one-hot product fuses better than a gather."""
    from keras import ops

    return ops.sum(q_values * ops.one_hot(actions, q_values.shape[-1]), axis=-1)
