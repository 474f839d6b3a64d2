"""Runs that are broken off in this process. `test_kill.py` kills real ones."""

import json
import os
import shutil
import signal
import tempfile
import warnings
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

import qtool
from qtool.runs.checkpoint import read_description
from qtool.runs.folder import RunFolder
from qtool_plugins.environments.gymnasium import Gymnasium
from tests.helpers import (
    ENVS,
    OWN_PARTS,
    QUICK,
    cannot_trace_iqn,
    contents,
    env,
    outcome,
    rows,
    weights,
)

BASE = {
    "env": {"count": 2, "history": 2, "single_instance": False},  # so that every step is the run's
    "replay.capacity": 150,
    "exploration.kind": "ez_greedy",
    "optimizer.learning_rate": {"start": 1e-2, "end": 1e-3},
    "train": {"steps": 400, "checkpoint_every_steps": 100, "target_sync_updates": 7},
    "eval": {"every_steps": 100, "final_episodes": 2},
}
NOISY = {"noisy": True, "hidden": [8]}
BOTH = pytest.mark.every_backend
SLOW = pytest.mark.slow


class Killed(BaseException):
    """Nothing is saved on its way out."""


def kill():
    raise Killed


def interrupt():
    signal.raise_signal(signal.SIGINT)


def train(out, overrides=None):
    return qtool.train(QUICK, out=out, overrides=BASE | (overrides or {}), quiet=True)


def resume(folder="run", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return qtool.resume(folder, overrides=overrides, quiet=True)


@contextmanager
def broken_off(how, call):
    """At that call of any environment's `step`: in training, the baseline or an evaluation."""
    calls, step = count(1), Gymnasium.step

    def counted(self, actions):
        if next(calls) == call:
            how()
        return step(self, actions)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gymnasium, "step", counted)
        with pytest.raises((Killed, KeyboardInterrupt)):
            yield


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({"replay.kind": "prioritized", "network.normalize_inputs": True}, marks=BOTH),
        pytest.param({"network.kind": f"{OWN_PARTS}:with_dropout_and_batch_norm"}, marks=BOTH),
        {"env.id": env("LuckyAtTheEnd"), "eval.every_steps": 0},
        {"env": {**BASE["env"], "id": "FrozenLake-v1", "mask_no_ops": True}},
        pytest.param({"agent.kind": "iqn", "network": NOISY, "train.overlap": True}, marks=BOTH),
        pytest.param({"agent": {"kind": "c51", "v_min": 0}, "network": NOISY}, marks=SLOW),
        pytest.param({"agent": {"kind": "quantile", "munchausen": True}}, marks=SLOW),
        pytest.param({"replay.kind": "rollout", "train.overlap": True}, marks=SLOW),
        pytest.param({"replay.n_step": 3, "env.id": "Taxi-v4"}, marks=SLOW),
        pytest.param({"replay.kind": "episodes", "exploration.kind": "on_success"}, marks=SLOW),
        pytest.param({"replay.kind": "sweep", "exploration.kind": "per_episode"}, marks=SLOW),
        pytest.param({"replay.kind": "lambda_cache", "exploration.kind": "boltzmann"}, marks=SLOW),
        pytest.param({"env.id": env("Composed"), "train.target_tau": 0.1}, marks=SLOW),
        pytest.param({"env.id": env("OldGym"), "env.max_episode_steps": 9}, marks=SLOW),
    ],
)
@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
def test_a_run_that_is_interrupted_repeatedly_equals_an_uninterrupted_one(overrides):
    if overrides.get("agent.kind") == "iqn" and cannot_trace_iqn():
        warnings.filterwarnings("ignore", "PyTorch cannot trace")
    if overrides.get("replay.kind") in ("sweep", "lambda_cache", "rollout"):
        overrides = overrides | {"train.target_sync_updates": 0}
    whole = train("whole", overrides)
    with broken_off(kill, 3):
        train("run", overrides)
    with broken_off(interrupt, 105):
        resume()
    with broken_off(kill, 95):
        resume()
    Path("run").rename("movéd run")
    resumed = resume("movéd run")
    assert outcome(resumed.run_dir) == outcome(whole.run_dir)
    for field in ("steps", "updates", "stop_reason", "best_step", "best_return", "final_return"):
        assert getattr(resumed, field) == getattr(whole, field)


@pytest.mark.parametrize(("goal", "call"), [(6, 53), (5, 58), (5, 63)])
@pytest.mark.filterwarnings("ignore:.*already finished")
def test_an_interrupted_evaluation_is_repeated(goal, call):
    """Calls 1 to 50 train, 51 to 55 evaluate, 56 to 60 confirm and 61 to 65 play at the end."""
    overrides = {
        "env.id": env("Truncated"),
        "train.warmup_steps": 60,
        "eval.baseline": False,
        "eval.episodes": 2,
        "eval.stop_at": goal,
    }
    whole = train("whole", overrides)
    with broken_off(interrupt, call):
        train("run", overrides)
    assert resume().stop_reason == whole.stop_reason
    assert outcome("run") == outcome("whole")


def test_extending_a_run_does_not_rewind_its_schedules(cli):
    first = train("run", {"eval.every_steps": 0})
    qtool.train("run/recipe.toml", out="whole", overrides={"train.steps": 600}, quiet=True)
    result = cli("resume", "run", "--set", "train.steps=600", "--json")
    assert outcome("run") == outcome("whole")
    extended = json.loads(result.stdout)
    assert extended["steps"] == 600
    assert extended["seconds"] > first.seconds
    assert "steps = 600" in Path("run/recipe.toml").read_text()

    again = cli("resume", "run", "--json")
    assert "already finished" in again.stderr
    assert json.loads(again.stdout)["seconds"] == extended["seconds"]
    assert outcome("run") == outcome("whole")


def test_what_cannot_be_resumed_is_refused_and_nothing_changes(cli):
    train("run")
    before = contents("run")
    for words, message in {
        ("run", "--set", "agent.gamma=0.5"): "agent.gamma cannot change",
        ("run", "--set", "env.id=Acrobot-v1"): "env.id cannot change",
        ("run", "--set", "train.stepz=5"): "Did you mean `steps`?",
        ("run", "--set", "train.steps=300"): "has already reached train.steps = 300",
        ("run/best.keras",): "is no run folder",
        ("nowhere",): "is no run folder",
    }.items():
        result = cli("resume", *words)
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
        assert message in result.stderr
    with RunFolder(Path("run")).locked():
        assert f"is writing to run (process {os.getpid()})" in cli("resume", "run").stderr
    assert contents("run") == before

    shutil.rmtree("run/state")
    assert "--init-from" in cli("resume", "run").stderr
    assert contents("run").items() < before.items()
    Path("run/run.json").write_text('{"format": 2}')
    assert "newer qtool" in cli("resume", "run").stderr


def test_an_environment_that_cannot_be_brought_back_begins_a_new_episode_and_says_so():
    overrides = {"env.id": env("Unseeded"), "env.max_episode_steps": 30, "eval.every_steps": 0}
    with broken_off(kill, 70):
        train("run", overrides)
    with pytest.warns(qtool.QtoolWarning, match="2 of the parallel environments .* new episode"):
        resume()
    ends = [(row["step"], row["length"]) for row in rows("run/episodes.csv") if row["copy"] == "0"]
    assert ends == [(str(step), "30") for step in (60, 160, 220, 280, 340, 400)]


def test_after_an_exception_the_mended_and_moved_environment_goes_on():
    source = ENVS.read_text("utf-8")
    Path("mine.py").write_text(source, "utf-8")
    with pytest.raises(ZeroDivisionError):
        train("run", {"env.id": "mine.py:Faulty", "env.kwargs.fault": "raises"})
    Path("grown.py").write_text(source.replace("Box(-1, 1, (2,))", "Box(-1, 1, (3,))"), "utf-8")
    Path("mended.py").write_text(source.replace("self.steps > 150", "False"), "utf-8")
    with pytest.raises(qtool.InputError) as refusal:
        resume(env__id="grown.py:Faulty")
    assert "now has observation (3,)" in str(refusal.value)
    Path("wider.py").write_text(source.replace("Box(-1, 1, (2,))", "Box(-1, 9, (2,))"), "utf-8")
    with pytest.raises(qtool.InputError, match="other bounds"):
        resume(env__id="wider.py:Faulty")
    with broken_off(interrupt, 1):
        resume(env__id="mended.py:Faulty")
    assert json.loads(Path("run/run.json").read_text())["result"]["steps"] == 300 + 2
    assert resume().episodes == len(rows("run/episodes.csv")) == 80


def test_a_draw_from_a_global_generator_that_has_not_shown_yet_gets_the_warning_too():
    train("run", {"env.id": env("LuckyAtTheEnd"), "env.kwargs.draws_globally_at": 1})
    with pytest.warns(qtool.QtoolWarning, match="new episode"):
        resume(train__steps=420)


@pytest.mark.filterwarnings("ignore:.*is kept as best.old")
def test_the_best_checkpoint_is_chosen_again_if_its_score_is_not_comparable():
    train("run", {"env.id": env("Truncated")})
    assert resume(train__steps=420, eval__env__max_episode_steps=2).best_return == 2
    assert resume(train__steps=440, eval__every_steps=0).best_step == 440
    assert [read_description(kept).steps for kept in sorted(Path("run").glob("best.old-*"))] == [
        400,
        420,
    ]


def test_logs_that_a_spreadsheet_saved_go_on_or_are_refused_whole():
    train("run", {"env.id": env("Truncated"), "eval.every_steps": 0})
    log = Path("run/episodes.csv")
    written = log.read_bytes()
    log.write_bytes(semicolons := written.replace(b",", b";"))
    with pytest.raises(qtool.InputError, match="with commas"):
        resume(train__steps=420)
    assert log.read_bytes() == semicolons
    log.write_bytes(b"\xef\xbb\xbf" + written.replace(b"\n", b"\r\n"))
    assert resume().episodes == len(rows(log)) == 84
    assert log.read_bytes().startswith(written)


def test_a_slow_run_is_saved_by_the_clock():
    never = {"train.checkpoint_every_steps": 0, "eval.every_steps": 0}
    with broken_off(kill, 4):
        train("run", never | {"train.checkpoint_every_minutes": 1e-9})
    with broken_off(interrupt, 1):
        resume()
    assert json.loads(Path("run/run.json").read_text())["result"]["steps"] == 8


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("file", [".partial-last.keras", "state/.partial-index.json"])
def test_a_full_disk_gets_one_message_and_the_last_state_stays_whole(cli, monkeypatch, file):
    train("whole")
    with broken_off(interrupt, 105):
        train("run")
    Path("run", file).symlink_to("/dev/full")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(Path.cwd()))
        unlink = Path.unlink
        patch.setattr(Path, "unlink", lambda p, **how: p.is_symlink() or unlink(p, **how))
        result = cli("resume", "run")
    assert result.exit_code == 1
    assert result.stderr.count("cannot be written: No space left on device. Make room") == 1
    for rescued in Path().glob("qtool-*/last.keras"):
        assert f"The latest weights are in {rescued.resolve()}" in result.stderr
        assert weights(rescued).size
    assert any(Path().glob("qtool-*/last.keras")) == ("last.keras" in file)
    Path("run", file).unlink()
    resume()
    assert outcome("run") == outcome("whole")


def test_a_second_ctrl_c_leaves_at_once_with_the_earlier_state_whole():
    train("whole", {"eval.every_steps": 0})
    with broken_off(lambda: (interrupt(), interrupt()), 70):
        train("run", {"eval.every_steps": 0})
    assert "result" not in json.loads(Path("run/run.json").read_text())
    resume()
    assert outcome("run") == outcome("whole")
