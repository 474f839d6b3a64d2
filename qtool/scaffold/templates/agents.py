"""An agent is a learning rule: from a batch to a loss for each sample."""

from pydantic import Field

from qtool.plugin import Agent, Batch, Loss, NetworkCall, Options


class MyAgentOptions(Options):
    delta: float = Field(default=1.0, gt=0)
    """The loss is quadratic for errors up to this, and linear beyond."""


class MyAgent(Agent):
    """Q-learning, with a Huber loss of any width."""

    Options = MyAgentOptions

    def loss(self, batch: Batch, online: NetworkCall, target: NetworkCall) -> Loss:
        from keras import ops  # in here, so that a recipe is checked without Keras

        assert batch.successors is not None  # this agent accepts only transitions
        values = online(batch.observations, training=True)["q"]
        chosen = ops.sum(values * ops.one_hot(batch.actions, values.shape[-1]), axis=-1)

        following = target(batch.successors)["q"]
        if batch.successors.masks is not None:
            # Not −∞: a terminal state may have no legal action, and 0 × ∞ is NaN.
            following = ops.where(batch.successors.masks, following, -1e30)
        errors = batch.rewards + batch.discounts * ops.max(following, axis=-1) - chosen

        within = ops.minimum(ops.abs(errors), self.options.delta)
        losses = within * (ops.abs(errors) - within / 2)
        return Loss(losses=losses, errors=errors, metrics={"mean_q": chosen})
