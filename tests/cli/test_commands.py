"""The real command line, in this process."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from qtool.runs.checkpoint import read_description
from tests.helpers import ENVS, QUICK, env


def faulty(fault):
    return ["--set", f"env.id={env('Faulty')}", "--set", f"env.kwargs.fault={fault}"]


@pytest.mark.every_backend
def test_train_then_the_eval_command_that_it_suggests(cli):
    trained = cli("train", QUICK, "--out", "[red]my rün", "--seed", 2)
    assert (trained.exit_code, trained.stderr) == (0, "")
    for words in ("400 steps", "Best", "learning", "[red]my rün (best.keras"):
        assert words in trained.stdout
    suggested = shlex.split(trained.stdout.partition("\nNext ")[2].splitlines()[0])
    scored = cli(*suggested[suggested.index("eval") :])
    assert scored.exit_code == 0
    assert "100 episodes" in scored.stdout


def test_json_is_alone_on_stdout_even_if_the_environment_prints(cli):
    trained = cli("train", QUICK, "--json", *faulty("prints"))
    assert "hello from the environment" in trained.stderr
    run = json.loads(trained.stdout)
    assert (run["steps"], run["episodes"], run["updates"]) == (400, 80, 168)
    assert (run["stop_reason"], run["solved_at_step"]) == ("steps", None)
    assert 0 < run["timings"]["learning"] < run["seconds"]
    score = json.loads(cli("eval", run["run_dir"], "--json", "--trust", "--episodes", 2).stdout)
    expected = {
        "episodes": 2,
        "mean": 5,
        "std": 0,
        "returns": [5, 5],
        "lengths": [5, 5],
        "info": {},
    }
    assert {key: score[key] for key in expected} == expected


def test_eval_is_greedy_and_seeded_and_needs_only_the_file(cli):
    cli("train", QUICK, "--out", "run")
    Path("run/best.keras").rename("alone.keras")

    def score(*flags):
        return json.loads(cli("eval", "alone.keras", "--json", "--episodes", 30, *flags).stdout)

    usual = score()
    assert (usual["mean"], usual["std"]) == pytest.approx(
        (np.mean(usual["returns"]), np.std(usual["returns"]))
    )
    assert usual == score("--epsilon", 0, "--set", "env.count=7")
    assert usual != score("--seed", 1)
    assert usual != score("--epsilon", 1)
    assert score("--set", "env.max_episode_steps=3")["lengths"] == [3] * 30
    for flags, words in {
        ("--set", "env.id=MountainCar-v0"): "same spaces",
        ("--set", "env.history=2"): "env.history = 1",
        ("--set", "agent.gamma=0.5"): "no effect",
        ("--epsilon", "nan"): "from 0 to 1",
    }.items():
        result = cli("eval", "alone.keras", *flags)
        assert result.exit_code == 2
        assert words in result.stderr


def test_eval_runs_a_checkpoints_code_only_with_consent(cli, tmp_path):
    (tmp_path / "mine.py").write_text(ENVS.read_text("utf-8"), "utf-8")
    cli("train", QUICK, "--out", "run", "--set", "env.id=mine.py:Truncated")
    for flags in ([], ["--set", "env.count=2"]):
        refused = cli("eval", "run", *flags)
        assert refused.exit_code == 2
        assert "mine.py" in refused.stderr
        assert "--trust" in refused.stderr
    assert cli("eval", "run", "--trust").exit_code == 0
    (tmp_path / "mine.py").rename("moved.py")
    assert cli("eval", "run", "--set", "env.id=moved.py:Truncated").exit_code == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "agent.gammas=1"], "--set: unknown key `agent.gammas`. Did you mean `gamma`?"),
        (["--set", "agent.gamma"], "KEY=VALUE"),
        (["--set", "network.hidden=[64,"], "not a TOML list"),
        (["--set", "env.id=[bold]x"], "[bold]x"),
        (["--set", "env.bins=3"], "for Box actions"),
        (["--set", "replay.capacity=1e15"], "GB of memory"),
        (["--seed", "-1"], "--seed: seed = -1 must be at least 0"),
        (["--backend", "numpy"], "jax, tensorflow, torch"),
    ],
)
def test_wrong_input_gets_one_message_and_leaves_no_folder(cli, tmp_path, flags, words):
    result = cli("train", QUICK, "--json", *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("reward", "inf in `reward`"),
        ("observation", "nan in `observation`"),
        ("shape", "has shape (1,), but its space has shape (2,)"),
        ("exits", f"SystemExit: \n  in {ENVS}, line"),
        ("pipe", "BrokenPipeError: the simulator has gone"),
        ("raises", f"ZeroDivisionError: [red]oops\n  in {ENVS}, line"),
    ],
)
def test_a_failing_environment_is_explained_and_the_agent_is_saved(cli, fault, words):
    result = cli("train", QUICK, "--out", "run", *faulty(fault))
    assert result.exit_code == 1
    assert words in result.stderr
    assert "after step 150" in result.stderr
    assert read_description(Path("run/last.keras")).steps == 150


def test_eval_builds_the_world_that_the_run_had(cli):
    flags = ["--set", f"env.id={env('Maze')}", "--seed", 4, "--json"]
    run = json.loads(cli("train", QUICK, *flags).stdout)
    score = json.loads(cli("eval", run["run_dir"], "--trust", "--json").stdout)
    assert score["mean"] == pytest.approx(run["mean_return"])


def test_plugins_lists_the_built_ins_with_their_options(cli):
    listed = json.loads(cli("plugins", "--json").stdout)
    assert {(p["category"], p["name"]) for p in listed if p["provider"] == "qtool"} >= {
        ("environments", "gymnasium"),
        ("networks", "linear"),
        ("networks", "mlp"),
        ("replay", "uniform"),
        ("exploration", "constant"),
        ("exploration", "linear"),
        ("exploration", "greedy"),
        ("agents", "dqn"),
    }
    (dqn,) = (plugin for plugin in listed if plugin["name"] == "dqn")
    assert dqn["options"]["loss"]["choices"] == ["huber", "mse"]
    assert "hidden = [64, 64]" in cli("plugins").stdout
