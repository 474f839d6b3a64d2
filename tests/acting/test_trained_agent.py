"""What `qtool.load` gives: masks, bad numbers, batches, and the units of Q-values."""

import json
import warnings

import gymnasium
import numpy as np
import pytest

import qtool
from tests.envs import Composed
from tests.helpers import QUICK, env, sets, theirs


def agent_for(env_id, **overrides):
    settings = {"env.id": env_id, "train.steps": 100, "eval.every_steps": 0, **overrides}
    return qtool.load(qtool.train(QUICK, overrides=settings, quiet=True).run_dir)


def test_a_missing_mask_is_warned_of_once():
    agent = agent_for(theirs("CardsByMethod"))
    hands = np.eye(3, dtype=int)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert agent.act(hands, mask=hands).tolist() == [0, 1, 2]
        assert not caught
        agent.act(hands[0])
        agent.act(hands[0])
    (warning,) = caught
    assert "trained with an action mask" in str(warning.message)
    with pytest.raises(qtool.InputError, match="a mask for each"):
        agent.act(hands, mask=hands[0])


def test_a_mask_in_the_observation_is_found_in_any_form():
    agent, hands = agent_for(theirs("CardsByKey")), np.eye(3, dtype=int)
    one_by_one = [{"obs": hand, "mask": hand} for hand in hands]
    with warnings.catch_warnings(action="error"):
        assert [agent.act(observation) for observation in one_by_one] == [0, 1, 2]
        assert agent.act(one_by_one).tolist() == [0, 1, 2]
        assert agent.act({"obs": hands, "mask": hands}).tolist() == [0, 1, 2]


def test_a_batch_from_a_vector_environment_equals_its_rows():
    agent, space = agent_for(env("Composed")), Composed.observation_space
    batched = gymnasium.vector.utils.batch_space(space, 5)
    batched.seed(0)
    batch = batched.sample()
    observations = list(gymnasium.vector.utils.iterate(batched, batch))
    expected = [agent.q_values(observation) for observation in observations]
    np.testing.assert_allclose(agent.q_values(batch), expected, atol=1e-5)
    np.testing.assert_array_equal(agent.act(batch), list(map(agent.act, observations)))


def test_each_row_has_its_own_frame_stack_and_bad_numbers_are_refused():
    agent = agent_for("CartPole-v1", **{"env.history": 2, "env.reward_scale": 0.25})
    before, now = np.random.default_rng(0).normal(size=(2, 2, 4)).astype(np.float32)
    fresh = agent.q_values(now[1])
    np.testing.assert_allclose(agent.q_values(now[1], unscaled=True), 4 * fresh)
    agent.act(before[0])
    continued = agent.q_values(now[0])
    with pytest.raises(qtool.InputError, match="call `reset`"):
        agent.act(before)
    agent.reset()
    agent.act(before)
    agent.reset([False, True])
    for bad in (np.nan, np.inf):
        for method in (agent.act, agent.q_values):
            for observation in (now * [1, 1, bad, 1], [0, 0, bad, 0]):
                with pytest.raises(qtool.InputError, match="finite numbers"):
                    method(observation)
    with pytest.raises(qtool.InputError, match="The batch is empty"):
        agent.act(now[:0])
    np.testing.assert_allclose(agent.q_values(now), [continued, fresh], atol=1e-5)


def test_no_ops_are_masked_in_evaluation_and_after_loading(cli):
    agent = agent_for(env("IllegalMoves"), **{"env.mask_no_ops": True})
    assert sorted(agent.act(np.float32([0])) for _ in range(3)) == [0, 1, 2]
    masked, plain = (
        json.loads(cli("eval", "runs/quick", "--json", "--trust", *flags).stdout)["mean"]
        for flags in ([], sets("env.mask_no_ops=false"))
    )
    assert plain < masked == 5
