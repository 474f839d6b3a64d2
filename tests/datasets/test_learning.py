"""Learning from a dataset, online and offline, through the whole loop."""

import json
import os
import signal
from math import log
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import qtool
from qtool.errors import InputError, QtoolWarning
from qtool.experience.records import IMITATION_WEIGHT
from qtool.plugin import Progress
from qtool.training.assembly import assemble
from qtool.training.preflight import preflight
from qtool.training.trainer import Trainer
from tests.datasets.kit import episode, message, record, write
from tests.envs import PaysTheAction
from tests.helpers import QUICK, advance, env, outcome, quick_recipe, rows, sets, theirs

ONE_STATE = PaysTheAction.observation_space, PaysTheAction.action_space
SHOWN = {"train.demonstrations": "data", "train.pretrain_updates": 200}
MEMORY = {
    "network": {"memory": "gru", "memory_units": 16, "hidden": [16]},
    "replay.sequence_steps": 6,
}
TABLE = {
    "network": {"kind": "linear", "bias": False},
    "optimizer": {"learning_rate": {"start": 0.05, "end": 1e-4}},
    "train": {"steps": 3000, "updates": 100, "target_sync_updates": 10, "batch_size": 256},
}


def train(*tables, **arguments):
    overrides = {key: value for own in tables for key, value in own.items()}
    return qtool.train(QUICK, overrides=overrides, quiet=True, **arguments)


@pytest.mark.parametrize(
    "remembering",
    [
        {"env.history": 3},
        pytest.param(MEMORY | {"replay.burn_in_steps": 2}, marks=pytest.mark.every_backend),
    ],
    ids=["frame stack", "memory"],
)
def test_the_agent_starts_as_good_as_its_teacher(cli, remembering):
    record(cli, QUICK, "names_the_cue", *sets(f"env.id={env('Cue')}"), episodes=12)
    settings = {"env.id": env("Cue"), "eval": {"episodes": 20, "stop_at": 1, "time_share": 1e-3}}
    run = train(SHOWN, settings, remembering, {"optimizer.learning_rate": 0.01})
    assert (run.steps, run.updates, run.best_return, run.solved_at_step) == (0, 200, 1, 0)
    assert run.demonstrations == {"episodes": 12, "steps": 36, "mean_return": 1}
    assert [row["step"] for row in rows(run.run_dir / "progress.csv")] == ["0"]


def test_it_passes_a_teacher_who_is_always_wrong_unless_imitation_stays():
    write([episode((0,), observations=np.zeros(2, int))] * 2, ONE_STATE)
    settings = {
        "env.id": env("PaysTheAction"),
        "train.steps": 1000,
        "optimizer.learning_rate": 0.01,
    }
    settings["exploration"] = {"kind": "constant", "epsilon": 0.5}
    fading = train(SHOWN, settings)
    means = [float(row["mean"]) for row in rows(fading.run_dir / "evaluations.csv")]
    assert (means[0], means[-1]) == (0, 1)
    assert train(SHOWN, settings, {"train.imitation": 100}).final_return == 0


@pytest.mark.parametrize(
    "replay",
    [
        "prioritized",
        "lambda_cache",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("uniform", "episodes", "rollout", "sweep")
        ),
    ],
)
def test_demonstrations_join_the_batches_of_any_replay_buffer(replay):
    """Only in the data does an episode go on after its first step."""
    seen = {"observations": np.array([0, 0])}
    write([episode((1,), "truncations", **seen)], ONE_STATE)
    settings = {"env.id": env("PaysTheAction"), "replay.kind": replay, "train.imitation": False}
    settings |= {"agent.loss": "mse", "train.pretrain_updates": 20}
    recipe = quick_recipe(SHOWN | settings | {"train.demonstration_share": 0.2})
    with preflight(recipe) as checked:
        loop = assemble(recipe, checked.environment, checked.setup, None, checked.demonstrations)
        batches, update = [], loop.learner.update_without_errors
        loop.learner.update_without_errors = lambda batch, rate: (
            batches.append(batch),
            update(batch, rate),
        )[1]
        advance(loop, 200)
        value = loop.learner.q(checked.demonstrations.ring.observations(np.zeros(1, int))).max()
    last = batches[-1]
    assert (batches[0].actions == 1).all()
    assert (last.actions[:, -4:] == 1).all()
    assert last.actions.shape[1] == 20 or replay == "episodes"
    if last.targets is None:
        assert (last.rewards[:, -4:] == 1).all()
        assert last.discounts[:, -4:] == pytest.approx(0.9)
    else:
        assert last.targets[:, -4:] == pytest.approx(1 + 0.9 * value, abs=0.1)
    assert loop.progress.updates == 20 + (200 - 50) // 16 * 8


def test_a_rare_action_weighs_more_in_the_imitation_term():
    write([episode((a,), observations=np.zeros(2, int)) for a in (0, 0, 0, 0, 1)], ONE_STATE)
    recipe = quick_recipe(SHOWN | {"env.id": env("PaysTheAction"), "train.imitation": 3})
    with preflight(recipe) as checked:
        batch = checked.demonstrations.batch(4, None, Progress(), value_scale=1)
    weights = batch.extras[IMITATION_WEIGHT]
    assert set(batch.actions.flat) == {0, 1}
    assert weights == pytest.approx(np.where(batch.actions, 5, 2.5))


def test_masks_and_factored_actions_are_imitated(cli):
    flags = sets(f"env.id={env('MaskedByDimension')}", "env.factored=true")
    Path("rule.py").write_text("def choose(observation):\n    return [1, 2]\n")
    assert cli("record", QUICK, "-o", "data", "--policy", "rule.py:choose", *flags).exit_code == 0
    settings = {"env": {"id": env("MaskedByDimension"), "factored": True}, "train.imitation": 10}
    run = train(SHOWN, settings, {"eval.stop_at": -100, "eval.baseline": False})
    assert (run.steps, run.best_return) == (0, -6)  # the other legal action would give −2


@pytest.mark.filterwarnings("ignore::qtool.errors.QtoolWarning")
@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        pytest.param(MEMORY | {"train.pretrain_updates": 400}, 248, marks=pytest.mark.slow),
        ({"train.pretrain_updates": 400}, 248),
        ({"replay.kind": "prioritized", "network.normalize_values": True}, 248),
        ({"train.offline": True, "agent.kind": "cql", "env.id": ""}, 104),
        pytest.param({"train.overlap": True}, 200, marks=pytest.mark.slow),
        pytest.param({"train.offline": True, "agent.kind": "bc"}, 200, marks=pytest.mark.slow),
    ],
    ids=["memory", "pretraining", "online", "offline", "just pretrained", "scored offline"],
)
def test_an_interrupted_run_resumes_exactly(cli, monkeypatch, settings, updates):
    record(cli, QUICK, "at_random", episodes=4)
    whole, learn = train(SHOWN, settings), Trainer.learn

    def interrupting(trainer, *arguments):
        learn(trainer, *arguments)
        if trainer.progress.updates == updates:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "learn", interrupting)
        with pytest.raises(KeyboardInterrupt):
            train(SHOWN, settings, out="cut")
    assert json.loads(Path("cut/run.json").read_text())["result"]["updates"] == updates
    Path("data").rename("moved")
    resumed = qtool.resume("cut", overrides={"train.demonstrations": "moved"}, quiet=True)
    assert outcome("cut") == outcome(whole.run_dir)
    assert resumed.held_out == whole.held_out


def test_a_resume_says_that_the_data_have_changed(cli):
    record(cli, QUICK, "at_random")
    run = train(SHOWN, {"train.steps": 100, "eval.every_steps": 0})
    record(cli, QUICK, "at_random")
    with pytest.warns(QtoolWarning, match="has changed since the run was saved"):
        assert qtool.resume(run.run_dir, overrides={"train.steps": 200}, quiet=True).steps == 200
    with pytest.raises(InputError, match="cannot change in the middle"):
        qtool.resume(run.run_dir, overrides={"train.demonstrations": False, "train.steps": 300})


def bandit():
    """One step. Action 0 pays 0 and is logged thrice as often as action 1, which pays 1."""
    one_state = {"observations": np.zeros(2, int)}
    write([episode((action,), **one_state) for action in (0, 0, 0, 1)], ONE_STATE)
    return {"env.id": env("PaysTheAction"), "train.demonstrations": "data", "train.offline": True}


@pytest.mark.every_backend
def test_cql_reaches_the_minimum_of_its_loss():
    shares, rewards, alpha, tau = np.array([0.75, 0.25]), np.array([0, 1]), 0.8, 0.5
    best = minimize(
        lambda q: shares @ ((q - rewards) ** 2 + alpha * (tau * logsumexp(q / tau) - q)), [0, 0]
    )
    agent = {"kind": "cql", "alpha": alpha, "temperature": tau, "loss": "mse"}
    run = train(TABLE, bandit(), {"agent": agent, "train.steps": 2950})
    assert (run.steps, run.updates, run.episodes, run.held_out) == (2950, 2950, 0, None)
    assert qtool.load(run.run_dir / "last.keras").q_values(0) == pytest.approx(best.x, abs=0.02)


def test_behaviour_cloning_learns_the_logged_probabilities():
    run = train(TABLE, bandit(), {"agent.kind": "bc"})
    logits = qtool.load(run.run_dir / "last.keras").q_values(0)
    assert logits[0] - logits[1] == pytest.approx(log(3), abs=0.05)


def test_a_dataset_alone_is_learned_and_gets_no_score(cli):
    """Episode 9 is held out, and differs from the others in its last action."""
    write([episode((0, 1, 1))] * 9 + [episode((0, 1, 0))])
    assert "no score" in cli("check", "data", "--no-timing").stdout
    result = cli("train", "data", "--out", "run", "--json", *sets("train.steps=1000"))
    assert "This is no score" in result.stderr
    run = json.loads(result.stdout)
    assert (run["best_return"], run["final_return"], run["random_return"]) == (None, None, None)
    found = run["held_out"]
    assert (found["episodes"], found["return"]) == (1, pytest.approx(0.99))
    assert (found["agreement"], found["commonest_agreement"]) == pytest.approx((2 / 3, 1 / 3))
    assert found["value"] == pytest.approx(0.99 + 0.99**2, abs=0.1)
    assert qtool.load("run").act([1]) == 1
    for words in (["eval", "run"], ["experiment", "data", "--seeds", 2, "--out", "many"]):
        refused = cli(*words)
        assert (refused.exit_code, "env.id" in message(refused)) == (2, True)


def test_an_agent_from_a_dataset_alone_is_scored_once_there_is_an_environment(cli):
    record(cli, QUICK, "first_legal", *sets(f"env.id={theirs('CardsByMethod')}"))
    assert cli("init", "data", "-o", "mine/offline.toml").exit_code == 0
    assert 'demonstrations = "../data"' in Path("mine/offline.toml").read_text("utf-8")
    run = qtool.train("mine/offline.toml", overrides={"train.steps": 100}, quiet=True)
    scored = cli("eval", run.run_dir, *sets(f"env.id={theirs('CardsByMethod')}"), "--json")
    assert json.loads(scored.stdout)["mean"] == 6
    assert cli("report", run.run_dir).exit_code == 0
    assert {path.stem for path in run.run_dir.rglob("loss-*")} == {
        "loss-by-steps",
        "loss-by-seconds",
    }


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"train.offline": True}, "needs data"),
        (SHOWN | {"train.offline": True}, 'Set agent.kind to "bc" or "cql"'),
        (
            SHOWN | {"train.offline": True, "agent.kind": "bc", "replay.kind": "prioritized"},
            "uniform",
        ),
        (SHOWN | {"train.offline": True, "agent.kind": "bc", "train.imitation": 1}, "online"),
        (SHOWN | MEMORY | {"replay.kind": "rollout"}, "cannot join"),
        (SHOWN | {"train.imitation": -1}, "train.imitation"),
        (SHOWN | {"train.demonstration_share": 1}, "at most 0.9"),
    ],
)
def test_settings_that_conflict_are_refused(settings, said):
    with pytest.raises(InputError, match=said):
        quick_recipe(settings)
