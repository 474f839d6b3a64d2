"""The imitation term against its definition."""

import numpy as np
import pytest
from keras import ops
from scipy.special import logsumexp

from qtool.experience.records import IMITATION_WEIGHT, RETURN_SPREAD
from qtool.learner.imitation import loss_with_imitation
from qtool.plugin import Actions, Agent, Batch, Loss, Observations, Setup, Spaces


class Constant(Agent):
    def loss(self, batch, online, target):
        return Loss(losses=ops.ones(8), errors=ops.zeros(8))


@pytest.mark.parametrize("sizes", [(4,), (2, 4, 3)])
def test_it_is_the_cross_entropy_among_the_legal_choices_of_each_head(sizes):
    rng = np.random.default_rng(0)
    actions = Actions(sizes=sizes, starts=(0,) * len(sizes), is_factored=len(sizes) > 1)
    q, masks = rng.normal(size=(8, sum(sizes))), rng.random((8, sum(sizes))) < 0.6
    masks[:, actions.heads[:, 0]] = True
    chosen, weights, spread = actions.random(rng, 8, masks), rng.random(8) * (np.arange(8) > 2), 3
    extras = {IMITATION_WEIGHT: weights, RETURN_SPREAD: np.full(8, spread)}
    batch = Batch(
        observations=Observations(frames={}, masks=ops.convert_to_tensor(masks)),
        actions=ops.convert_to_tensor(chosen, "int32"),
        extras={name: ops.convert_to_tensor(own, "float32") for name, own in extras.items()},
    )

    def online(observations, training=False):
        return {"q": ops.convert_to_tensor(q, "float32")}

    agent = Constant(None, Setup(spaces=Spaces(leaves=(), actions=actions), rng=rng))
    tau = spread / 10
    heads = np.split(np.where(masks, q / tau, -np.inf), np.cumsum(sizes)[:-1], axis=1)
    gaps = np.mean([logsumexp(head, axis=1) for head in heads], 0) - actions.value(q, chosen) / tau
    found = loss_with_imitation(agent, batch, online, online)
    assert np.array(found.losses) == pytest.approx(1 + weights * spread * tau * gaps, rel=1e-4)
    assert not np.array(found.errors).any()
