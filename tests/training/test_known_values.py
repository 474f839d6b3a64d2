"""Environments whose Q-values are known, learned through the whole loop. γ is 0.9."""

import numpy as np
import pytest

import qtool
from tests.helpers import OWN_PARTS, QUICK, env, rows

TABULAR = {
    "network": {"kind": "linear", "bias": False},
    "agent.loss": "mse",
    "exploration": {"kind": "constant", "epsilon": 0.5},
    "optimizer": {"kind": "sgd", "learning_rate": 0.3, "clip_norm": False},
    "replay.capacity": 101,
    "train": {"steps": 1500, "updates": 32, "warmup_steps": 50},
}
SLOW = pytest.mark.slow
REPLAYS = {
    "uniform": {"kind": "uniform"},
    "prioritized": {"kind": "prioritized"},
    "episodes": {"kind": "episodes"},
    "sweep": {"kind": "sweep", "capacity": 24},  # its old values go stale
    "median": {"kind": "lambda_cache", "priority": 0.1},
    "rollout": {"kind": "rollout"},
    "peng": {"kind": "lambda_cache", "trace_lambda": 0.7, "block_steps": 7},
    "watkins": {"kind": "lambda_cache", "trace": "watkins", "trace_lambda": 1},
    "max_td": {"kind": "lambda_cache", "trace_lambda": "max_td"},
    "n_step": {"kind": "lambda_cache", "n_step": 1},
}


@pytest.fixture(
    params=[pytest.param(n, marks=SLOW if i > 5 else ()) for i, n in enumerate(REPLAYS)]
)
def replay(request):
    return REPLAYS[request.param]


def train(name, replay=REPLAYS["uniform"], n_step=1, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    overrides |= {f"replay.{key}": value for key, value in replay.items()}
    has_a_target = replay["kind"] not in ("sweep", "lambda_cache", "rollout")
    if has_a_target or "n_step" in replay:
        overrides["replay.n_step"] = n_step
    overrides["train.target_sync_updates"] = 10 * has_a_target
    run = qtool.train(QUICK, overrides={**TABULAR, "env.id": env(name), **overrides}, quiet=True)
    return run, qtool.load(run.run_dir / "last.keras")


@pytest.mark.parametrize(
    ("count", "n_step"),
    [(4, 3), *(pytest.param(*case, marks=SLOW) for case in [(1, 1), (1, 9), (4, 5)])],
)
def test_values_bootstrap_through_truncation(replay, count, n_step):
    _, agent = train("Truncated", replay, n_step, env__count=count, train__steps=3000)
    assert agent.q_values(0) == pytest.approx([10, 10], abs=0.01)


@pytest.mark.every_backend
def test_values_bootstrap_through_max_episode_steps():
    run, agent = train("Endless", env__max_episode_steps=4)
    assert agent.q_values(0) == pytest.approx([10, 10], abs=0.01)
    assert run.episodes == run.steps // 4


def test_terminated_and_truncated_together_count_as_terminated(replay):
    _, agent = train("TerminatedAndTruncated", replay, 2, train__steps=300)
    assert agent.q_values(0) == pytest.approx([1, 1], abs=0.01)


def test_an_environment_may_reuse_its_array(replay):
    _, agent = train("MutatingChain", replay)
    values = [agent.q_values(np.eye(4)[state]).max() for state in range(3)]
    assert values == pytest.approx([0.81, 0.9, 1], abs=0.01)


@pytest.mark.parametrize(("count", "history"), [pytest.param(1, 1, marks=SLOW), (3, 2)])
def test_returns_and_frames_never_cross_into_the_next_episode(replay, count, history):
    sizes = {"env.count": count, "env.history": history, "train.steps": 3000}
    _, agent = train("Alternating", replay, 3, **sizes)
    assert agent.q_values(0) == pytest.approx([10, 10], abs=0.01)
    assert agent.q_values(1) == pytest.approx([0, 0], abs=0.01)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("name", "start"), [("Masked", 0), pytest.param("MaskedInDict", {"t": 0}, marks=SLOW)]
)
def test_a_masked_action_is_never_taken_nor_bootstrapped_from(replay, name, start):
    double = replay["kind"] == "uniform" and name == "Masked"
    run, agent = train(name, replay, env__count=2, agent__double=double, train__steps=500)
    assert agent.q_values(start) == pytest.approx([0, -1.9, 0], abs=0.01)
    assert agent.act(start, mask=[0, 1, 0]) == 0
    assert run.best_return == -2


def test_rewards_are_scaled_and_clipped_for_learning_only(replay):
    shaping = {"env.reward_scale": 0.5, "env.reward_clip": 2, "train.steps": 300}
    run, agent = train("TenThrice", replay, agent__gamma=0, **shaping)
    assert agent.q_values(0) == pytest.approx([2, 2], abs=0.01)
    episodes = rows(run.run_dir / "episodes.csv")
    assert {(row["return"], row["length"], row["success"]) for row in episodes} == {
        ("30.0", "3", "0")
    }


@pytest.mark.filterwarnings("ignore:A new `kind`")
def test_a_lost_life_is_terminal_for_learning_but_the_whole_game_is_reported(replay):
    lives = {"env.kind": f"{OWN_PARTS}:ALifeEachStep", "env.reward_clip": True}
    run, agent = train("TenThrice", replay, 2, train__steps=300, **lives)
    assert agent.q_values(0) == pytest.approx([1, 1], abs=0.01)
    assert (run.episodes, run.mean_return, run.best_return) == (100, 30, 30)


@pytest.mark.parametrize(("cost", "values"), [(0.25, [1, 0.75]), ([0.5, -1], [0.5, 2])])
def test_an_actions_cost_is_for_learning_only(cost, values):
    run, agent = train("TerminatedAndTruncated", env__action_cost=cost, train__steps=300)
    assert agent.q_values(0) == pytest.approx(values, abs=0.01)
    assert run.mean_return == 1


def test_advantage_learning_widens_the_gap_and_keeps_the_best_value(replay):
    changes = {"env.action_cost": 0.25, "agent.advantage": 0.5, "train.steps": 600}
    _, agent = train("TerminatedAndTruncated", replay, **changes)
    assert agent.q_values(0) == pytest.approx([1, 1 - 0.25 / (1 - 0.5)], abs=0.01)


@pytest.mark.every_backend
def test_a_frame_stack_lets_an_agent_remember():
    run, agent = train(
        "Cue", env__history=3, env__count=2, eval__episodes=20, optimizer__learning_rate=0.1
    )
    assert run.best_return == 1
    for cue in (0, 1, 0):
        agent.reset()
        agent.act(cue)
        agent.act(2)
        assert agent.q_values(2).argmax() == agent.q_values(2).argmax() == agent.act(2) == cue


@pytest.mark.parametrize("scale", [1e-6, pytest.param(1e6, marks=SLOW)])
def test_normalized_values_come_back_in_the_rewards_units(replay, scale):
    settings = {"network__normalize_values": True, "env__reward_scale": scale}
    _, agent = train("MutatingChain", replay, **settings)
    values = [agent.q_values(np.eye(4)[state]).max() / scale for state in range(3)]
    assert values == pytest.approx([0.81, 0.9, 1], abs=0.01)
