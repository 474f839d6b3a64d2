"""Environments whose Q-values are known, learned through the whole loop. γ is 0.9."""

import numpy as np
import pytest

import qtool
from tests.helpers import QUICK, env, rows

TABULAR = {
    "network": {"kind": "linear", "bias": False},
    "agent.loss": "mse",
    "exploration": {"kind": "constant", "epsilon": 0.5},
    "optimizer": {"kind": "sgd", "learning_rate": 0.3, "clip_norm": False},
    "replay.capacity": 101,
    "train": {"steps": 1500, "updates": 32, "target_sync_updates": 10, "warmup_steps": 50},
}
SLOW = pytest.mark.slow


def train(name, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    run = qtool.train(QUICK, overrides={**TABULAR, "env.id": env(name), **overrides}, quiet=True)
    return run, qtool.load(run.run_dir / "last.keras")


@pytest.mark.parametrize(
    ("count", "n_step"),
    [(1, 1), (4, 3), *(pytest.param(c, n, marks=SLOW) for c in (1, 4) for n in (2, 5, 9))],
)
def test_a_time_limit_is_no_end(count, n_step):
    _, agent = train("Truncated", env__count=count, replay__n_step=n_step)
    assert agent.q_values(0) == pytest.approx([10, 10], abs=0.01)


def test_the_recipes_own_time_limit_is_no_end():
    run, agent = train("Endless", env__max_episode_steps=4)
    assert agent.q_values(0) == pytest.approx([10, 10], abs=0.01)
    assert run.episodes == run.steps // 4


def test_terminated_and_truncated_together_is_an_end():
    _, agent = train("TerminatedAndTruncated", replay__n_step=2)
    assert agent.q_values(0) == pytest.approx([1, 1], abs=0.01)


def test_an_environment_may_reuse_its_array():
    _, agent = train("MutatingChain")
    values = [agent.q_values(np.eye(4)[state]).max() for state in range(3)]
    assert values == pytest.approx([0.81, 0.9, 1], abs=0.01)


@pytest.mark.parametrize(("count", "history"), [(1, 1), (3, 2)])
def test_returns_and_frames_never_cross_into_the_next_episode(count, history):
    _, agent = train("Alternating", replay__n_step=3, env__count=count, env__history=history)
    assert agent.q_values(0) == pytest.approx([10, 10], abs=0.01)
    assert agent.q_values(1) == pytest.approx([0, 0], abs=0.01)


@pytest.mark.parametrize(("name", "start"), [("Masked", 0), ("MaskedInDict", {"t": 0})])
def test_a_masked_action_is_never_taken_nor_bootstrapped_from(name, start):
    run, agent = train(name, env__count=2, agent__double=name == "Masked")
    assert agent.q_values(start) == pytest.approx([0, -1.9, 0], abs=0.01)
    assert agent.act(start, mask=[0, 1, 0]) == 0
    assert run.best_return == -2


def test_rewards_are_scaled_and_clipped_for_learning_only():
    run, agent = train("TenThrice", agent__gamma=0, env__reward_scale=0.5, env__reward_clip=2)
    assert agent.q_values(0) == pytest.approx([2, 2], abs=0.01)
    episodes = rows(run.run_dir / "episodes.csv")
    assert {(row["return"], row["length"], row["success"]) for row in episodes} == {
        ("30.0", "3", "0")
    }


def test_history_lets_an_agent_remember():
    run, agent = train(
        "Cue", env__history=3, env__count=2, eval__episodes=20, optimizer__learning_rate=0.1
    )
    assert run.best_return == 1
    for cue in (0, 1, 0):
        agent.reset()
        agent.act(cue)
        agent.act(2)
        assert agent.q_values(2).argmax() == agent.q_values(2).argmax() == agent.act(2) == cue
