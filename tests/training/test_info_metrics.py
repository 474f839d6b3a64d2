"""The numbers in an episode's last `info`: in the logs, and as the measure for best.keras."""

from fractions import Fraction

import numpy as np
import pytest

import qtool
from qtool.experience.episodes import info_numbers
from tests.envs import Scripted
from tests.helpers import QUICK, outcome, rows

pytestmark = pytest.mark.filterwarnings("error::qtool.QtoolWarning")


class Counting(Scripted):
    """Episodes of two steps. Every third one also has a bonus."""

    def outcome(self, action):
        return 1.0, self.t == 2, False

    def info(self):
        bonus = {"bonus": np.float32(self.episodes)} if self.episodes % 3 == 0 else {}
        return {"number": self.episodes * (self.t == 2), "name": "text", **bonus}


class Declining(Scripted):
    """The return rises from one evaluation to the next, and `lines` falls."""

    def outcome(self, action):
        return float(self.episodes), True, False

    def info(self):
        return {"lines": -self.episodes, "cost": abs(self.episodes - 3)}


class Talkative(Counting):
    def info(self):
        return {"=a,\n\x1b[31m": 1} | {f"key {self.episodes}": 1}


def train(name, overrides=None, out="run"):
    base = {"env.id": f"{__file__}:{name}", "network.kind": "linear", "eval.baseline": False}
    return qtool.train(QUICK, out=out, overrides=base | (overrides or {}), quiet=True)


def test_only_finite_numbers_and_booleans_count():
    numbers = {"a": 1, 2: np.float32(0.5), "c": np.True_, "d": np.array(4), "e": Fraction(1, 4)}
    others = [None, "1", np.nan, np.inf, 10**400, 1j, np.zeros(1), {"r": 1}, [1], np.str_("1")]
    found = info_numbers(numbers | {f"other {i}": value for i, value in enumerate(others)})
    assert str(found) == "{'a': 1, '2': 0.5, 'c': 1, 'd': 4, 'e': 0.25}"


def test_they_reach_every_log_and_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"window_episodes": 6, "report_every_steps": 200, "tensorboard": True}
    train("Counting", {"train": settings})
    episodes = [(row["info.number"], row["info.bonus"]) for row in rows("run/episodes.csv")]
    assert episodes == [(str(n), "" if n % 3 else f"{n}.0") for n in range(1, 201)]
    progress = [(row["info.number"], row["info.bonus"]) for row in rows("run/progress.csv")]
    assert progress == [("97.5", "97.5"), ("197.5", "196.5")]
    evaluations = [(row["info.number"], row["info.bonus"]) for row in rows("run/evaluations.csv")]
    assert evaluations == [("2.0", "3.0"), ("5.0", "6.0")]
    events = EventAccumulator("run/tensorboard").Reload()
    assert [point.value for point in events.Scalars("progress/info.bonus")] == [97.5, 196.5]
    assert [point.value for point in events.Scalars("evaluation/info.number")] == [2, 5]
    assert len(events.Scalars("episode/info.bonus")) == 66


def test_their_moving_means_survive_a_resume():
    lake = {"env.id": "FrozenLake-v1", "train.report_every_steps": 20, "eval.every_steps": 0}
    train("", lake | {"train.steps": 200})
    qtool.train("run/recipe.toml", out="whole", overrides={"train.steps": 400}, quiet=True)
    qtool.resume("run", overrides={"train.steps": 400}, quiet=True)
    assert float(rows("run/progress.csv")[-1]["info.prob"]) == pytest.approx(1 / 3)
    assert outcome("run") == outcome("whole")


def test_the_number_of_columns_is_limited_and_a_key_stays_one_line_of_text():
    with pytest.warns(qtool.QtoolWarning, match="first 64 numbers .* 'key 64'") as caught:
        train("Talkative")
    columns = [name for name in rows("run/episodes.csv")[0] if name.startswith("info.")]
    ours = [warning for warning in caught if warning.category is qtool.QtoolWarning]
    assert (len(columns), columns[0], len(ours)) == (64, "info.=a,??[31m", 1)


@pytest.mark.parametrize(
    ("best_by", "step", "its_return"),
    [
        ("return", 400, 4),
        ("info.lines", 100, 1),
        ("min:info.lines", 400, 4),
        ("min:info.cost", 300, 3),
    ],
)
def test_one_of_them_can_choose_the_best_checkpoint(best_by, step, its_return):
    run = train("Declining", {"eval": {"every_steps": 100, "episodes": 1, "best_by": best_by}})
    assert (run.best_step, run.best_return) == (step, its_return)


def test_a_misspelt_one_is_named_and_the_last_weights_are_kept():
    with pytest.warns(qtool.QtoolWarning, match="`line` .* Did you mean `lines`"):
        run = train("Declining", {"eval.best_by": "info.line"})
    assert (run.best_step, run.best_return) == (400, None)
    changes = {"eval.best_by": "info.lines", "train.steps": 500}
    with pytest.warns(qtool.QtoolWarning, match="begin a new episode"):  # it counts its episodes
        assert qtool.resume("run", overrides=changes, quiet=True).best_return is not None
