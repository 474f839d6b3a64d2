"""Users' callbacks: their events, what they can do, resuming, and mistakes."""

import json
import signal
import sys
import warnings
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import qtool
from qtool.plugin import Callback
from qtool.runs.checkpoint import read_description
from qtool.runs.state_store import StateStore
from tests.envs import Scripted
from tests.helpers import QUICK, env, outcome, rows

pytestmark = pytest.mark.filterwarnings("error::qtool.QtoolWarning")

BASE = {
    "network.hidden": [8],
    "train": {"steps": 400, "checkpoint_every_steps": 100, "report_every_steps": 50},
    "eval": {"every_steps": 100, "episodes": 2},
}
FIVE_STEPS = {"env.id": env("Truncated")}


def train(callbacks, overrides=None, out="run"):
    overrides = BASE | (overrides or {})
    return qtool.train(QUICK, out=out, overrides=overrides, callbacks=callbacks, quiet=True)


def resume(callbacks, overrides=None):
    return qtool.resume("run", overrides=overrides, callbacks=callbacks, quiet=True)


class Killed(BaseException):
    """Nothing is saved on its way out."""


class Recorder(Callback):
    def __init__(self, **intervals):
        vars(self).update(intervals)
        self.events = []

    def note(self, name, value=None):
        self.events.append((name, self.run.progress.steps, value))

    def named(self, name):
        return [(step, value) for own, step, value in self.events if own == name]

    def on_start(self):
        self.note("start")

    def on_episode(self, episode):
        self.note("episode", episode)
        episode.info.clear()  # which must not reach the log

    def on_interval(self):
        self.note("interval")

    def on_report(self, metrics):
        self.note("report", dict(metrics))
        metrics.clear()  # which must not reach the log

    def on_save(self):
        self.note("save", read_description(self.run.run_dir / "last.keras").steps)

    def on_evaluation(self, evaluation):
        self.note("evaluation", evaluation)

    def on_training_end(self):
        self.note("training_end")

    def on_end(self, result):
        self.note("end", result)

    def close(self):
        self.note("close")


def test_each_event_comes_once_in_the_documented_order_with_what_the_logs_hold():
    recorder = Recorder(every_steps=200)
    run = train([recorder], FIVE_STEPS)
    at = {n: [name for name, step, _ in recorder.events if step == n] for n in (0, 200, 400)}
    assert at[0] == ["start"]
    assert at[200] == ["episode", "interval", "report", "save", "evaluation"]
    assert at[400] == [*at[200], "training_end", "save", "end", "close"]
    episodes = [(step, e.total_reward, e.length) for step, e in recorder.named("episode")]
    assert episodes == [(step, 5, 5) for step in range(5, 401, 5)]
    reports = [{k: str(v) for k, v in row.items()} for _, row in recorder.named("report")]
    assert reports == [{k: v for k, v in row.items() if v} for row in rows("run/progress.csv")]
    evaluations = [(e.step, e.returns, e.is_best) for _, e in recorder.named("evaluation")]
    assert evaluations == [(step, [5, 5], True) for step in (100, 200, 300, 400)]
    assert recorder.named("save") == [(step, step) for step in (100, 200, 300, 400, 400)]
    assert recorder.named("end") == [(400, run)]


def test_intervals_in_steps_episodes_and_seconds():
    by = [Recorder(every_steps=70), Recorder(every_episodes=25), Recorder(every_seconds=1e-9)]
    train(by, FIVE_STEPS | {"env.count": 4, "eval.every_steps": 0})
    steps, episodes, seconds = ([step for step, _ in own.named("interval")] for own in by)
    assert steps == [72, 140, 212, 280, 352]
    assert episodes == [140, 260, 380]
    assert seconds == list(range(4, 401, 4))


class Player(Callback):
    """Plays an episode of its own with the current agent."""

    every_steps = 100
    length = None

    def on_interval(self):
        self.agent, game = self.run.agent(), gymnasium.make("CartPole-v1")
        observation, self.length, is_over = game.reset(seed=0)[0], 0, False
        while not is_over:
            observation, _, is_over, _, _ = game.step(self.agent.act(observation))
            self.length += 1

    def metrics(self, progress):
        return {"played": self.length, "loss": -1, "step": np.float32(2)}


@pytest.mark.every_backend
def test_a_callback_acts_with_the_current_weights_and_adds_metrics_and_changes_nothing_else():
    overrides = {"env.history": 2, "network.noisy": True}
    train([player := Player()], overrides), train([], overrides, out="plain")
    logs, plain = outcome("run"), outcome("plain")
    added = [
        [row.pop(k) for k in ("played", "plugin_loss", "plugin_step")] for row in logs["progress"]
    ]
    assert logs == plain
    assert (added[0], added[-1]) == (["", "-1", "2.0"], [str(player.length), "-1", "2.0"])
    player.agent.reset()
    seen = [0.1, -0.5, 0.05, 1]
    expected = qtool.load("run/last.keras").q_values(seen)
    np.testing.assert_allclose(player.agent.q_values(seen), expected, atol=1e-5)


class StopAfter(Callback):
    def __init__(self, episodes=30):
        self.left = episodes

    def on_episode(self, episode):
        self.left -= 1
        if self.left == 0:
            self.run.stop()

    def metrics(self, progress):
        return {"episodes_left": self.left}

    def get_state(self):
        return {"left": self.left}

    def set_state(self, state):
        self.left = state["left"]


def test_a_stopped_run_is_evaluated_and_saved_and_goes_on_only_when_asked():
    run = train([StopAfter()], FIVE_STEPS)
    assert (run.stop_reason, run.steps, run.best_step, run.final_return) == (
        "callback",
        150,
        150,
        5,
    )
    with pytest.warns(qtool.QtoolWarning, match="stopped by a callback"):
        assert resume([StopAfter()]).steps == 150
    assert resume([StopAfter()], {"train.steps": 300}).stop_reason == "steps"


class Levels(Scripted):
    """An episode lasts as many steps as the level, and starts in a random state."""

    observation_space = gymnasium.spaces.Discrete(3)
    level = 1

    def observe(self):
        return int(self.np_random.integers(3))

    def outcome(self, action):
        return float(action), self.t == self.level, False

    def info(self):
        return {"level": self.level}


class Curriculum(Callback):
    every_episodes = 6
    level = 2

    def on_start(self):
        self.run.set_env_attributes(level=self.level)

    def on_interval(self):
        self.level += 1
        self.run.set_env_attributes(level=self.level)

    def on_evaluation(self, evaluation):
        self.level += 1

    def get_state(self):
        return {"level": self.level}

    def set_state(self, state):
        self.level = state["level"]


class BreakOff(Callback):
    every_steps = 1

    def __init__(self, step=None, how=None):
        self.step, self.how = step, how

    def on_interval(self):
        if self.run.progress.steps == self.step:
            self.how()


def kill():
    raise Killed


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_curriculum_resumes_exactly_after_a_kill_and_after_a_signal(workers):
    world = {"env": {"id": f"{__file__}:Levels", "count": 2, "workers": workers}}
    train([Curriculum(), BreakOff()], world, out="whole")
    episodes = rows("whole/episodes.csv")
    assert [row["length"] for row in episodes] == [row["info.level"] for row in episodes]
    assert [row["length"] for row in episodes[:13]] == ["2"] * 6 + ["3"] * 6 + ["4"]
    assert {row["info.level"] for row in rows("whole/evaluations.csv")} == {"1.0"}
    with pytest.raises(Killed):
        train([Curriculum(), BreakOff(134, kill)], world)
    with pytest.raises(KeyboardInterrupt):  # the evaluation of this step is cut short
        resume([Curriculum(), BreakOff(200, interrupt)])
    resume([Curriculum(), BreakOff()])
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("fail", "error"), [(lambda: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit)]
)
def test_an_exception_in_a_callback_loses_nothing(fail, error):
    train([BreakOff(), StopAfter(99)], FIVE_STEPS, out="whole")
    recorder = Recorder(every_steps=999)
    with pytest.raises(error) as raised:
        train([BreakOff(235, fail), StopAfter(99), recorder], FIVE_STEPS)
    assert "continues run from step 235" in raised.value.__notes__[0]
    assert [name for name, *_ in recorder.events[-3:]] == ["episode", "save", "close"]
    calls = []
    resume([BreakOff(235, lambda: calls.append("again")), StopAfter(99), Recorder(every_steps=9)])
    assert calls == ["again"]
    assert outcome("run") == outcome("whole")


class FailsLate(StopAfter):
    """From step 200 on, one of its methods raises, or gives what qtool cannot store."""

    def __init__(self, method=None, how=None):
        super().__init__(999)
        if method:
            sound = getattr(self, method)
            setattr(self, method, lambda *a: how() if self.run.progress.steps >= 200 else sound(*a))


@pytest.mark.parametrize(
    ("method", "how", "message", "steps"),
    [
        ("get_state", lambda: 1 / 0, "division", 400),
        ("get_state", lambda: {"seen": deque()}, "FailsLate gave deque", 400),
        ("metrics", lambda: {"mood": "good"}, "FailsLate gave 'good'", 400),
        ("get_state", lambda: 1 / 0, "division", 230),
        ("on_save", lambda: 1 / 0, "division", 230),
    ],
)
def test_a_late_fault_in_a_state_or_a_metric_loses_nothing(method, how, message, steps):
    changes = FIVE_STEPS | {"train.steps": steps, "train.report_every_steps": 100}
    changes |= {"train.checkpoint_every_steps": 100 if steps == 400 else 150}
    train([FailsLate()], changes, out="whole")
    with pytest.raises(Exception, match=message):
        train([FailsLate(method, how), recorder := Recorder(every_steps=999)], changes)
    assert recorder.named("save")[-1][1] == (200 if steps == 400 else 230)
    assert not recorder.named("end")
    with warnings.catch_warnings(action="ignore"):  # that the shorter run has finished
        resume([FailsLate()])
    resumed, whole = outcome("run"), outcome("whole")
    for row in resumed["progress"] + whole["progress"]:
        del row["episodes_left"]
    assert resumed == whole


def test_an_exception_in_close_is_raised_but_hides_no_earlier_one():
    with pytest.raises(ZeroDivisionError):
        train([callback(on_start=lambda self: 1 / 0, close=lambda self: self.connection)])
    with pytest.raises(AttributeError, match="connection"):
        train([callback(close=lambda self: self.connection)], out="other")


def test_a_callback_changes_neither_the_logged_info_nor_a_column_that_is_still_empty():
    named_alike = callback(metrics=lambda self, progress: {"mean_q": -7})
    changes = {"env.id": f"{__file__}:Levels", "train.warmup_steps": 120}
    train([Recorder(every_steps=999), named_alike], changes)
    assert {row["info.level"] for row in rows("run/episodes.csv")} == {"1"}
    progress = rows("run/progress.csv")
    assert ({row["plugin_mean_q"] for row in progress}, progress[0]["mean_q"]) == ({"-7"}, "")


def test_a_signal_before_the_last_evaluation_leaves_the_run_unfinished():
    with pytest.raises(KeyboardInterrupt):
        train([BreakOff(400, interrupt)], FIVE_STEPS)
    assert resume([BreakOff()]).final_return == 5  # and no warning that it had finished


def test_the_time_limit_counts_the_baseline(monkeypatch):
    clock = [0.0]

    def step(self, action):
        clock[0] += 1
        return real_step(self, action)

    real_step = FrozenLakeEnv.step
    monkeypatch.setattr(FrozenLakeEnv, "step", step)
    monkeypatch.setattr("qtool.training.timing.perf_counter", lambda: clock[0])
    short = {"train.warmup_steps": 10, "exploration.decay_steps": 20}
    run = train([], {"env.id": "FrozenLake-v1", "train.max_minutes": 1.5, **short})
    assert (run.stop_reason, run.seconds) == ("max_minutes", 90)


def test_a_callback_that_is_not_passed_again_is_named_and_keeps_its_state():
    train([StopAfter(100)], FIVE_STEPS)
    with pytest.warns(qtool.QtoolWarning, match="callback StopAfter from Python"):
        resume([], {"train.steps": 450})
    assert resume([StopAfter()], {"train.steps": 900}).steps == 550


def test_a_recipes_callback_trains_and_resumes_through_the_command_line(cli, write_recipe):
    recipe = write_recipe(
        {
            "extends": str(QUICK),
            "env": {"id": env("Truncated")},
            "callbacks": {"early": {"kind": f"{__file__}:StopAfter", "episodes": 30}},
        }
    )
    assert cli("train", recipe, "--out", "run", "--set", "train.steps=100").exit_code == 0
    resumed = cli("resume", "run", "--set", "train.steps=900")
    assert "Stopped by a callback after 150 steps" in resumed.stdout
    assert rows("run/progress.csv")[-1]["episodes_left"] == "0"
    without = cli("resume", "run", "--set", "callbacks.early=false", "--json")
    assert (json.loads(without.stdout)["steps"], "warning" in without.stderr) == (900, False)


@pytest.mark.parametrize("given", [[StopAfter], StopAfter(), [print], "StopAfter"])
def test_anything_but_a_list_of_instances_is_refused_before_the_run(given):
    with pytest.raises(qtool.InputError, match=r"callbacks=\[MyCallback\(\)\]"):
        train(given)
    assert not Path("run").exists()


def callback(**members):
    return type("Mine", (Callback,), members)()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"on_episode_end": print}, "never calls `Mine.on_episode_end`. Did you mean `on_episode`"),
        ({"_on_step": print}, "Call it `on_interval`, and set `every_steps = 1`"),
        ({"on_interval": print}, "`on_interval` of Mine is never called"),
        ({"every_steps": "10%"}, "every_steps = '10%'. Give a number above 0"),
        ({"get_state": lambda self: {"seen": deque()}}, r"Mine gave deque\(\[\]\) from"),
        ({"metrics": lambda self, progress: {"mood": "good"}}, "'good' as its metric 'mood'"),
        ({"metrics": lambda self, progress: 3}, "Let `metrics` return a dict"),
        ({"on_start": lambda self: self.run.set_env_attributes(gravty=1)}, "`gravity`"),
        ({"required_features": {"replay": ["sequences"]}}, "needs support for `sequences`"),
    ],
)
def test_a_mistake_in_a_callback_is_named_with_its_fix(members, message):
    with pytest.raises((qtool.QtoolError, qtool.QtoolWarning), match=message):
        train([callback(**members)])


def test_attributes_are_refused_by_an_environment_plugin_that_does_not_declare_them():
    own = Path(qtool.__file__).parent / "scaffold/templates/environments.py"
    recipe = {"env": {"kind": f"{own}:MyEnvironment"}, "train": {"steps": 100}}
    with pytest.raises(qtool.InputError, match="does not support"):
        qtool.train(recipe, callbacks=[Curriculum()], quiet=True)


def test_in_real_time_every_event_comes_on_the_main_thread(install):
    install(
        "stranger",
        """
        from qtool.plugin import hookimpl
        from qtool_plugins.environments.gymnasium import Gymnasium

        class ByTheClock(Gymnasium):
            is_real_time = True

        @hookimpl
        def qtool_environments():
            return {"clock": ByTheClock}
        """,
    )

    class OnMain(Recorder):
        def note(self, name, value=None):
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # raises on any other thread
            super().note(name, value)

    recorder = OnMain(every_steps=999)
    with warnings.catch_warnings(action="ignore"):
        train([recorder], {"env": {"kind": "clock", "id": env("Truncated")}})
    assert len(recorder.named("save")) == 6
    assert [evaluation.step for _, evaluation in recorder.named("evaluation")] == [400]

    # A state of format 1 has an evaluation due if it was saved at a multiple of eval.every_steps.
    store = StateStore(Path("run/state"))
    saved = store.fill(store.outline(), None)
    saved["session"]["due"] = ["qtool/evaluation"]
    saved["session"]["callbacks"]["qtool/evaluation"]["latest"] = None
    store.save(saved)
    with warnings.catch_warnings(action="ignore"):
        resume([recorder := OnMain(every_steps=999)], {"train.steps": 450})
    assert [evaluation.step for _, evaluation in recorder.named("evaluation")] == [450]
