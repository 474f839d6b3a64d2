"""The imitation term, which any agent's loss gains on the samples that are demonstrations."""

from dataclasses import replace

import numpy as np
from keras import ops

from qtool.experience.records import IMITATION_WEIGHT, RETURN_SPREAD
from qtool.plugin import Actions, Agent, Batch, Loss, NetworkCall, Observations, Tensor

_TEMPERATURE = 0.1  # as a share of the spread of the returns
_LEFT_OUT = -1e30


def loss_with_imitation(
    agent: Agent, batch: Batch, online: NetworkCall, target: NetworkCall
) -> Loss:
    """Add w · u · τ · (logsumexp_b Q(s, b) / τ − Q(s, a) / τ) to each sample's loss.

    w is the sample's weight, u the spread of the demonstrations' returns, and τ = u / 10. So the
    term has the units of a squared TD error, and the units of the rewards do not matter.
    """
    if not batch.extras or IMITATION_WEIGHT not in batch.extras:
        return agent.loss(batch, online, target)
    seen: list[dict[str, Tensor]] = []

    def remembering(observations: Observations, training: bool = False) -> dict[str, Tensor]:
        outputs = online(observations, training=training)
        if observations is batch.observations:
            seen.append(outputs)
        return outputs

    loss = agent.loss(batch, remembering, target)
    q_values = (seen[0] if seen else online(batch.observations, training=True))["q"]
    spread = batch.extras[RETURN_SPREAD]
    temperature = _TEMPERATURE * spread
    term = _cross_entropy(q_values / temperature[:, None], batch, agent.setup.spaces.actions)
    weight = batch.extras[IMITATION_WEIGHT] * spread * temperature
    return replace(loss, losses=loss.losses + weight * term)


def _cross_entropy(logits: Tensor, batch: Batch, actions: Actions) -> Tensor:
    """Return −ln softmax(logits)[action] among the legal choices, averaged over the heads."""
    if batch.observations.masks is not None:
        logits = ops.where(batch.observations.masks, logits, _LEFT_OUT)
    columns, chosen = actions.heads.astype(np.int32), batch.actions
    if actions.is_factored:
        is_real = np.diff(columns, prepend=-1) > 0
        logits = ops.where(is_real, ops.take(logits, columns, axis=1), _LEFT_OUT)
    logs = ops.sum(ops.one_hot(chosen, columns.shape[1]) * ops.log_softmax(logits), axis=-1)
    return -(ops.mean(logs, axis=1) if actions.is_factored else logs)
