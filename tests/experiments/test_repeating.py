"""An experiment that is run again after the user has changed, moved or deleted something."""

import json
import shutil
from pathlib import Path

import pytest

import qtool
from qtool.experiments import child
from qtool.experiments.executor import delete_state
from qtool.experiments.jobs import OUTCOME, Outcome
from qtool.recipe.reader import read_recipe
from qtool.reports.logs import find_groups
from tests.helpers import contents

GAME = """
import gymnasium

class Game(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}
"""
RECIPE = """
env = { id = "game.py:Game", max_episode_steps = 2 }
network.kind = "linear"
train = { steps = 40, warmup_steps = 20, batch_size = 4, report_every_steps = 20 }
eval = { every_steps = 40, episodes = 1 }
"""
WORDS = "experiment", "game.toml", "--seeds", 1, "--episodes", 2, "--out", "runs/out", "--json"
SEED = Path("runs/out/game/seed-0")


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    """Write a project and enter it. Its jobs run in this process, which saves starting Keras."""

    def run_here(job, *_, **__):
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / OUTCOME).unlink(missing_ok=True)
        child.run_job(job)

    monkeypatch.setattr("qtool.experiments.executor.run_in_subprocess", run_here)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("game.py").write_text(GAME)
    Path("game.toml").write_text(RECIPE)


def run(cli, *words):
    result = cli(*WORDS, *words)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["recipes"][0], result.stderr


def interrupt(folder):
    """Leave a run as a kill after its last save would."""
    manifest = json.loads((folder / "run.json").read_text())
    del manifest["result"]
    (folder / "run.json").write_text(json.dumps(manifest))


def test_a_seed_without_its_state_and_outcome_loses_no_file(cli):
    first, said = run(cli)
    assert (first["cut_off"], "100%" in said, "a time limit ended" in said) == (1, True, True)
    (SEED / "notes.txt").write_text("mine")
    shutil.rmtree(SEED / "state")
    (SEED / OUTCOME).unlink()
    before = contents(SEED)
    assert run(cli)[0] == first
    assert contents(SEED).items() >= before.items()

    interrupt(SEED)
    again, said = run(cli)
    assert (again, "subfolder earlier-1" in said) == (first, True)
    assert (SEED / "notes.txt").read_text() == "mine"
    for name in ("best.keras", "last.keras", "episodes.csv"):
        assert (SEED / "earlier-1" / name).read_bytes() == before[SEED / name]


def test_deleting_a_trials_state_leaves_other_files():
    Path("state").mkdir()
    for name in ("index.json", "a" * 32, "notes.txt"):
        Path("state", name).touch()
    delete_state(Path())
    assert [path.name for path in Path("state").iterdir()] == ["notes.txt"]


def test_a_seed_that_has_changed_is_scored_anew(cli):
    run(cli)
    qtool.resume(SEED, overrides={"train.steps": 60}, quiet=True)
    assert find_groups([Path("runs")])[0].outcomes == {}
    interrupt(SEED)  # so that the job has to resume it, with the run's own limit
    found, said = run(cli)
    assert "is scored anew" in said
    assert "gave seed 0 other settings" in said
    assert (found["changed"], Outcome.read(SEED / OUTCOME).steps) == ([0], 60)
    assert "is scored anew" not in run(cli)[1]

    with (SEED / "best.keras").open("ab") as file:
        file.write(b" ")
    assert "is scored anew" in run(cli)[1]
    (SEED / "best.keras").unlink()  # to save space
    assert "1 of them finished" in run(cli)[1]


def test_a_seed_resumes_as_train_adapted_it_and_another_recipes_run_is_refused(cli):
    adapted = {"env.single_instance": True, "train.warmup_steps": 10}
    qtool.train("game.toml", out="adapted", overrides=adapted, quiet=True)
    run(cli, "--set", "env.count=2")
    shutil.rmtree(SEED)
    interrupt(Path("adapted").rename(SEED))
    found, _ = run(cli, "--set", "env.count=2")
    assert (found["scores"], found["changed"]) == ([2], [])

    recipe = SEED / "recipe.toml"
    Path("stranger.py").write_text("open('ran', 'w')")
    recipe.write_text(f"{recipe.read_text()}\n[callbacks.a]\nkind = '{Path.cwd()}/stranger.py:A'")
    interrupt(SEED)
    run(cli, "--set", "env.count=2")
    assert not Path("ran").exists()

    recipe.write_text(recipe.read_text().replace("batch_size = 4", "batch_size = 8"))
    (SEED / OUTCOME).unlink()
    result = cli(*WORDS, "--set", "env.count=2")
    assert (result.exit_code, "with another train.batch_size" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("transfer", "has_an_origin"),
    [
        (shutil.copytree, True),
        pytest.param(shutil.move, True, marks=pytest.mark.slow),
        pytest.param(shutil.copytree, False, marks=pytest.mark.slow),
        (shutil.move, False),
    ],
)
def test_a_copied_or_moved_project_uses_its_own_files(cli, monkeypatch, transfer, has_an_origin):
    start = "--set", "train.init_from=runs/start"
    qtool.train("game.toml", out="runs/start", quiet=True)
    shutil.copytree("runs/start", "runs/other/start")
    run(cli, *start)
    interrupt(SEED)
    if not has_an_origin:
        manifest = json.loads((path := Path("runs/out/experiment.json")).read_text())
        path.write_text(json.dumps(manifest | {"origin": None}))
    monkeypatch.chdir("..")
    monkeypatch.chdir(transfer("project", "elsewhere"))
    # Python takes a file with the same size and second of change for its cached bytecode.
    Path("game.py").write_text(GAME.replace("1.0", "3.00"))

    refusal = cli(*WORDS, "--set", "train.init_from=runs/other/start")
    assert (refusal.exit_code, "another train.init_from" in refusal.stderr) == (2, True)
    assert run(cli, *start)[0]["scores"] == [6]
    (group,) = find_groups([Path("runs/out")])
    assert group.tables["env"]["id"] == f"{Path('game.py').resolve()}:Game"


def test_a_moved_study_goes_on_with_its_own_files(cli, monkeypatch):
    qtool.train("game.toml", out="runs/start", quiet=True)
    sets = "--set", "train.init_from=runs/start", "--set", "tune.agent.gamma=[0.5]"
    words = "tune", "game.toml", *sets, "--trials", 1, "--seeds", 1, "--episodes", 1, "--out", "out"
    assert cli(*words).exit_code == 0
    monkeypatch.chdir("..")
    monkeypatch.chdir(shutil.move("project", "elsewhere"))
    assert cli(*words).exit_code == 0
    assert read_recipe("out/best.toml").train.init_from == str(Path("runs/start").resolve())
