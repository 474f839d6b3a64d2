import json
import math
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from qtool.experiments.executor import Executor, run_in_subprocess
from qtool.experiments.jobs import OUTCOME, Job, Outcome
from qtool.experiments.space import SearchSpace
from qtool.experiments.statistics import results_of
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.reports.logs import find_groups
from qtool.reports.page import _best_groups
from tests.experiments.kit import write_project
from tests.helpers import QUICK

RATE = "tune.optimizer.learning_rate={ low = 1e-6, high = 1, log = true }"


class Formula(Executor):
    """Replaces training with a formula, so that a search of many trials takes a moment.

    The best learning rate is 0.001, one above 0.2 diverges, and a seed adds a hundredth of itself.
    info["miss"] is the opposite of the score, and only good runs have info["rare"].
    """

    def __init__(self):
        super().__init__(1)
        self.done, self.before_each = [], lambda: None

    def _run(self, job, tell):
        self.done.append(job)
        job.folder.mkdir(parents=True, exist_ok=True)
        if error := self.before_each():
            return Outcome(error=error).write(job.folder / OUTCOME)
        rate = job.tables["optimizer"]["learning_rate"]
        miss = abs(math.log10(rate) + 3)
        solved = round(100 + 100 * miss) if miss < 1 else None
        info = {"miss": miss} | ({"rare": miss} if miss < 1.5 else {})
        found = Outcome(score=job.seed / 100 - miss, info=info, steps=10, solved_at_step=solved)
        evaluations = f"step,mean,info.miss\n200,{-miss},{miss}\n400,0,0\n"
        (job.folder / "evaluations.csv").write_text(evaluations)
        (job.folder / "episodes.csv").write_text("step,info.miss,info.rare\n")
        return (Outcome(error="It diverged.", has_diverged=True) if rate > 0.2 else found).write(
            job.folder / OUTCOME
        )


@pytest.fixture
def formula(monkeypatch):
    monkeypatch.setattr("qtool.experiments.planning.LocalExecutor", lambda size: executor)
    return (executor := Formula())


def tune(cli, trials, *words, out="out"):
    result = cli("tune", QUICK, "--set", RATE, "--trials", trials, "--out", out, "--json", *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_it_closes_in_prunes_and_confirms_on_fresh_seeds(cli, formula):
    found = tune(cli, 40)
    misses = [abs(math.log10(*t["settings"].values()) + 3) for t in found["trials"]]
    assert sum(misses[-15:]) / 15 < 1  # 1.5 for a random search
    assert found["best"]["value"] == pytest.approx(0.01 - min(misses))
    assert {"complete", "pruned", "failed"} == {trial["state"] for trial in found["trials"]}
    for trial in found["trials"]:
        seeds = [job.seed for job in formula.done if job.name == f"trial-{trial['number']}"]
        assert (seeds == [0, 1, 2]) == (trial["state"] == "complete")
    assert found["confirmation"]["seeds"] == [3, 4, 5]
    assert found["confirmation"]["mean"] == pytest.approx(0.04 - min(misses))
    best = read_recipe("out/best.toml")
    assert [best.optimizer.core.learning_rate.start] == list(found["best"]["settings"].values())
    assert "On 3 fresh: mean score" in Path("out/best.toml").read_text(encoding="utf-8")


def test_a_terminal_shows_the_running_jobs(cli, formula, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = cli("tune", QUICK, "--set", RATE, "--trials", 3, "--out", "out")
    assert (result.exit_code, "mean return" in result.stdout) == (0, True)


def test_a_study_that_is_taken_up_again_ends_as_an_unbroken_one(cli, formula):
    whole = tune(cli, 14, out="whole")
    tune(cli, 11)
    study = json.loads(Path("out/study.json").read_text())
    study["trials"][-1] |= {"state": "running", "value": None, "marks": {}}
    Path("out/study.json").write_text(json.dumps(study))
    formula.done.clear()
    assert tune(cli, 14) == whole | {"out": "out"}
    assert {job.name for job in formula.done if "trial" in job.name} == {
        "trial-11",
        "trial-12",
        "trial-13",
    }
    for words, message in [
        (["--seeds", 2], "has --seeds 3"),
        (["--set", "tune.optimizer.learning_rate.high=0.5"], "with another tune.optimizer"),
    ]:
        result = cli("tune", QUICK, "--set", RATE, "--trials", 20, "--out", "out", *words)
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_trial_whose_checkpoint_was_replaced_is_rated_anew_with_its_twins(cli, formula):
    words = "--set", "tune.optimizer.learning_rate=[0.01]", "--seeds", 1
    tune(cli, 2, *words)
    Outcome(score=9, checkpoint="old").write(Path("out/trial-0/seed-0", OUTCOME))
    Path("out/trial-0/seed-0/best.keras").write_text("new")
    study = json.loads(Path("out/study.json").read_text())
    study["trials"] = [trial | {"value": 9, "merit": 9} for trial in study["trials"]]
    Path("out/study.json").write_text(json.dumps(study))
    formula.done.clear()
    assert [trial["value"] for trial in tune(cli, 2, *words)["trials"]] == [-1, -1]
    assert [job.name for job in formula.done] == ["trial-0"]


def test_a_best_toml_that_the_user_edited_is_kept(cli, formula):
    tune(cli, 1)
    tune(cli, 2)
    assert not list(Path("out").glob("earlier-*"))
    Path("out/best.toml").write_text(edited := Path("out/best.toml").read_text() + "# mine")
    tune(cli, 2)
    assert Path("out/earlier-1/best.toml").read_text() == edited
    assert "# mine" not in Path("out/best.toml").read_text()


def test_it_can_seek_the_fewest_steps_and_leave_pruning_out(cli, formula):
    found = tune(cli, 14, "--objective", "steps", "--set", "eval.stop_at=9", "--no-pruning")
    values = [trial["value"] for trial in found["trials"] if trial["state"] == "complete"]
    assert None in values  # unsolved, after fewer steps than any solved one took
    assert found["best"]["value"] == min(filter(None, values))
    assert "pruned" not in {trial["state"] for trial in found["trials"]}


@pytest.mark.parametrize(("objective", "sign"), [("info.miss", 1), ("min:info.miss", -1)])
def test_an_info_objective_ranks_and_prunes_the_trials(cli, formula, objective, sign):
    found = tune(cli, 20, "--objective", objective)
    complete = [trial for trial in found["trials"] if trial["state"] == "complete"]
    for trial in complete:
        assert trial["value"] == pytest.approx(abs(math.log10(*trial["settings"].values()) + 3))
    assert found["best"] == max(complete, key=lambda trial: sign * trial["value"])
    assert found["confirmation"]["value"] == pytest.approx(found["best"]["value"])
    pruned = [trial for trial in found["trials"] if trial["state"] == "pruned"]
    assert pruned
    for trial in pruned:
        earlier = [sign * t["value"] for t in complete if t["number"] < trial["number"]]
        threshold = np.quantile(earlier, 0.25)
        (job,) = (job for job in formula.done if job.name == f"trial-{trial['number']}")
        assert job.prune_below == pytest.approx(threshold)
        assert job.best_by_halfway() == pytest.approx(sign * trial["value"])
        assert sign * trial["value"] < threshold


def test_a_number_that_only_some_runs_give_fails_only_the_other_trials(cli, formula):
    found = tune(cli, 12, "--objective", "info.rare", "--no-pruning")
    assert any("with `rare` in its info" in (trial["error"] or "") for trial in found["trials"])
    assert 0 < found["best"]["value"] < 1.5


def test_trials_that_all_lack_the_number_are_rated_by_another_objective(cli, formula):
    space = "tune.optimizer.learning_rate={low=0.1, high=0.15}"
    words = "tune", QUICK, "--set", space, "--trials", 2, "--out", "out", "--json", "--objective"
    assert cli(*words, "info.rare").exit_code == 1
    found = json.loads(cli(*words, "info.miss").stdout)
    assert [trial["state"] for trial in found["trials"]] == ["complete"] * 2


SHOP = '''
import gymnasium

class Shop(gymnasium.Env):
    """A larger size gives a higher return, and also a higher cost."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size=1.0):
        self.size = size

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.size, True, False, {"cost": 3 * self.size, "open": True, "note": "text"}
'''


def test_a_real_search_by_an_info_number_writes_its_best_trial_and_resumes(
    cli, write_recipe, monkeypatch
):
    Path("shop.py").write_text(SHOP)
    tables = {"env": {"id": "shop.py:Shop"}, "train": {"steps": 100}}
    space = {"env.kwargs.size": {"low": 1.5, "high": 9.5}, "network.hidden": [[8], [4, 4]]}
    recipe = write_recipe(tables | {"tune": space})
    words = "tune", recipe, "--trials", 2, "--seeds", 1, "--jobs", 1, "--out", "out", "--json"

    misspelt = cli(*words, "--objective", "min:info.cots")
    assert (misspelt.exit_code, "are: cost, open." in misspelt.stderr) == (2, True)
    assert [path.name for path in Path("out").glob("trial-*")] == ["trial-0"]

    result = cli(*words, "--objective", "min:info.cost")
    found = json.loads(result.stdout)
    small, large = sorted(trial["settings"]["env.kwargs.size"] for trial in found["trials"])
    assert small < large
    assert found["best"]["value"] == found["confirmation"]["value"] == pytest.approx(3 * small)
    assert found["confirmation"]["mean"] == pytest.approx(small)
    assert "On 1 fresh: mean info.cost" in Path("out/best.toml").read_text("utf-8")

    assert [trial["state"] for trial in found["trials"]] == ["complete"] * 2
    best = found["best"]["number"]
    trial = Path(f"out/trial-{best}/seed-0")
    assert tomllib.loads(Path("out/best.toml").read_text("utf-8")) == tomllib.loads(
        (trial / "recipe.toml").read_text("utf-8")
    )
    assert found["confirmation"]["seeds"] == [1]
    assert not (trial / "state").exists()
    seeds = {group.name: group.seeds for group in find_groups([Path("out")])}
    assert seeds == {"trial-0": {0}, "trial-1": {0}, f"confirmation-{best}": {1}}

    groups = find_groups([Path("out")])
    monkeypatch.setattr("qtool.reports.plots.COLOURS", ["red", "blue"])  # too few for all
    results = results_of({g.name: (g.tables, g.outcomes, len(g.seeds)) for g in groups})
    drawn = {group.name for group in _best_groups(groups, results, window=5)}
    assert drawn == {f"trial-{best}", f"confirmation-{best}"}  # though their score is the lowest

    assert cli(*words).stdout == result.stdout
    changed = cli(*words, "--objective", "info.cost")
    assert (changed.exit_code, "has --objective min:info.cost" in changed.stderr) == (2, True)


def test_a_fault_outside_the_settings_burns_no_trials(cli, formula):
    whole = tune(cli, 6, "--no-pruning", out="whole")
    formula.before_each = lambda: "A package is missing."
    result = cli("tune", QUICK, "--set", RATE, "--trials", 6, "--out", "out", "--no-pruning")
    assert (result.exit_code, result.stdout.count("A package is missing")) == (1, 3)
    formula.before_each = lambda: None
    assert tune(cli, 6, "--no-pruning") == whole | {"out": "out"}


def test_an_edit_during_a_search_changes_nothing_and_no_setting_is_trained_twice(
    cli, formula, write_recipe
):
    text = "extends = 'cartpole'\nagent.gamma = {}\ntune.optimizer.learning_rate = [0.1, 0.01]"
    recipe = write_recipe(text.format(0.5))
    formula.before_each = lambda: write_recipe(text.format(0.7)) and None
    assert cli("tune", recipe, "--trials", 8, "--seeds", 1, "--out", "out").exit_code == 0
    assert [job.tables["agent"]["gamma"] for job in formula.done] == [0.5] * 3
    assert read_recipe("out/best.toml").agent.core.gamma == 0.5


def test_a_run_below_its_threshold_is_pruned_halfway():
    (write_project(Path()) / "shut").touch()  # so that the run is slow once it is past halfway
    changes = from_overrides({"train.steps": 240, "eval.every_steps": 50}, "")
    tables = read_recipe("world.toml", [changes]).to_tables()
    job = Job(name="a", tables=tables, folder=Path("run"), episodes=1, prune_below=501)
    run_in_subprocess(job, lambda progress: None, must_stop=lambda: False)
    assert (job.outcome().score, job.outcome().error) == (None, None)
    assert 120 < job.outcome().steps < 240


@pytest.mark.parametrize(
    ("limits", "best"),
    [({"steps": 60}, 7), ({"steps": 90}, None), ({"episodes": 2}, 5), ({"max_minutes": 1}, None)],
)
def test_halfway_is_by_steps_or_episodes(limits, best):
    Path("evaluations.csv").write_text("step,mean\n10,5\n20,7\n30,6\n40,9\n50,1")
    Path("episodes.csv").write_text("step\n4\n12\n")
    assert (
        Job(name="", tables={"train": limits}, folder=Path(), episodes=1).best_by_halfway() == best
    )


@pytest.mark.parametrize(
    ("objective", "best"), [("info.a", 4), ("min:info.a", -2), ("info.b", None), ("steps", 7)]
)
def test_halfway_is_judged_by_the_objective(objective, best):
    Path("evaluations.csv").write_text("step,mean,info.a\n10,5,4\n20,7,\n30,6,2\n40,9,9\n")
    job = Job(name="", tables={"train": {"steps": 60}}, folder=Path(), episodes=1)
    assert replace(job, objective=objective).best_by_halfway() == best


def test_what_a_key_holds_decides_whether_its_range_is_whole():
    ranges = {"agent.gamma": {"low": 0, "high": 1}, "train.steps": {"low": 1e3, "high": 1e4}}
    ranges |= {"env.kwargs.a": {"low": 0.0, "high": 1.0}, "env.kwargs.b": {"low": 0, "high": 9}}
    overrides = from_overrides({"tune": ranges, "env.kwargs.a": 0}, "")
    space = SearchSpace(str(QUICK), [overrides])
    assert [dimension.is_whole for dimension in space.dimensions] == [False, True, False, True]
    assert space.with_settings({"train.steps": 5000}).eval.every_steps == 2500


def test_the_shipped_search_moves_alpha_the_start_of_beta_and_the_rate():
    space = SearchSpace("mountaincar-per", [])
    recipe = space.with_settings({d.key: d.extremes[0] for d in space.dimensions})
    beta, rate = recipe.replay.options.beta, recipe.optimizer.core.learning_rate
    assert (recipe.replay.options.alpha, beta.start, rate.start) == (0.3, 0.2, 1e-4)
    assert (beta.end, beta.decay_episodes) == (1, 1500)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "has nothing to search"),
        ('"agent.gamma" = { low = 0.9, high = 0.5 }', "`low` below `high`"),
        ('"agent.gamma" = { low = 0, high = 1, log = true }', "above 0 for log"),
        ('"agent.gamma" = { low = 0.5, high = 2 }', "agent.gamma = 2.0 must be at most 1"),
        ('"agent.gamma" = { low = 0.5, hihg = 1 }', "Did you mean `high`?"),
        ('"agent.gamma" = { low = 0.5 }', "high is missing"),
        ('"agent.gama" = [0.5, 0.9]', "Did you mean `gamma`?"),
        ('"agent.gamma" = []', "must be a list of values, or a range"),
        ('"agent.gamma" = 0.5', "must be a list of values, or a range"),
        ("seed = [1, 2]", "cannot be searched"),
    ],
)
def test_a_bad_range_is_one_message(cli, write_recipe, line, message):
    recipe = write_recipe(f"extends = 'cartpole'\n[tune]\n{line}")
    result = cli("tune", recipe, "--trials", 2, "--out", "out")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("objective", "message"),
    [("steps", "needs a goal"), *((text, "min:info.NAME") for text in ("cost", "info.", ""))],
)
def test_a_bad_objective_is_one_message(cli, objective, message):
    words = "--trials", 2, "--out", "out", "--objective", objective
    result = cli("tune", QUICK, "--set", RATE, *words)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not Path("out").exists()
