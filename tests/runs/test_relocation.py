"""A project that is copied or moved with its runs, and a run that is moved without it."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.recipe.reader import read_recipe
from qtool.recipe.relocation import relocate
from qtool.recipe.sources import strings_in
from qtool.runs.checkpoint import read_description
from tests.helpers import OWN_PARTS, QUICK, rows

pytestmark = pytest.mark.filterwarnings("ignore:The run was copied or moved")

WORLD = """
import gymnasium
from qtool.plugin import Callback

def make():
    return gymnasium.make("CartPole-v1", max_episode_steps=2)

def pays(env):
    return gymnasium.wrappers.TransformReward(env, lambda _: 1)

class Idle(Callback):
    pass
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = tmp_path_factory.mktemp("project").resolve()
    (project / "envs").mkdir()
    (project / "envs/world.py").write_text(WORLD)
    shutil.copy(OWN_PARTS, project / "parts.py")
    world = project / "envs/world.py"
    recipe = {
        "extends": str(QUICK),
        "env": {"id": f"{world}:make", "wrappers": [f"{world}:pays"]},
        "network.kind": f"{project}/parts.py:with_its_own_layer",
        "callbacks.idle.kind": f"{world}:Idle",
        "train": {"steps": 80, "checkpoint_every_steps": 40, "keep_checkpoints": 1},
        "eval.env.id": f"{world}:make",
    }
    first = qtool.train(recipe, out=project / "runs/first", quiet=True)
    qtool.train(recipe, out=project / "runs/a", init_from=first.run_dir, quiet=True)
    return project


def edited_copy(original):
    copy = Path(shutil.copytree(original, "deeper/copy")).resolve()
    (copy / "envs/world.py").write_text(WORLD.replace("lambda _: 1", "lambda _: 10"))
    (copy / "parts.py").write_text(OWN_PARTS.read_text().replace("2 * inputs", "30 * inputs"))
    return copy


def paths_of(tables):
    paths = [Path(text) for text in strings_in(tables) if Path(text).is_absolute()]
    assert len(paths) == 6
    return paths


def every_path(run):
    checkpoints = run / "best.keras", *run.glob("checkpoints/*")
    stored = [read_description(path).recipe for path in checkpoints]
    assert len(stored) == 2
    return [p for t in (*stored, read_recipe(run / "recipe.toml").to_tables()) for p in paths_of(t)]


def forget_the_origin(run):
    """Make the files as the first release stored them."""
    manifest = json.loads((run / "run.json").read_bytes())
    del manifest["origin"]
    (run / "run.json").write_text(json.dumps(manifest))
    for path in run.rglob("*.keras"):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["qtool.json"] = members["qtool.json"].replace(b'"origin"', b'"unknown"')
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)


@pytest.mark.filterwarnings("ignore:.*begin a new episode")  # as its rewards have changed
def test_a_copied_project_runs_its_own_files(cli, original):
    run = edited_copy(original) / "runs/a"
    assert all(path.is_relative_to(run.parents[1]) for path in every_path(run))
    scored = cli("eval", run, "--trust", "--episodes", 1, "--json")
    assert json.loads(scored.stdout)["mean"] == 20
    values = [qtool.load(r, trust=True).q_values(np.ones(4)) for r in (run, original / "runs/a")]
    assert not np.allclose(*values)
    with pytest.warns(qtool.QtoolWarning, match=r"is used\. It differs from"):
        qtool.resume(run, overrides={"train.steps": 90}, quiet=True)
    assert rows(run / "episodes.csv")[-1]["return"] == "20.0"
    assert str(original) not in (run / "recipe.toml").read_text()


@pytest.mark.parametrize("has_an_origin", [True, False])
@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
def test_a_moved_project_finds_its_files(original, has_an_origin):
    moved = Path(shutil.copytree(original, "moved")).resolve()
    if not has_an_origin:
        forget_the_origin(moved / "runs/a")
    hidden = original.rename(original.with_name("hidden"))
    try:
        assert all(path.is_relative_to(moved) for path in every_path(moved / "runs/a"))
    finally:
        hidden.rename(original)


def test_a_copy_without_an_origin_is_known_by_the_run_that_it_was_copied_from(original):
    copy = edited_copy(original)
    forget_the_origin(copy / "runs/a")
    assert all(path.is_relative_to(copy) for path in every_path(copy / "runs/a"))
    renamed = (copy / "runs/a").rename(copy / "runs/b")
    with pytest.warns(qtool.QtoolWarning, match="If the project was copied, give"):
        assert all(path.is_relative_to(original) for path in every_path(renamed))


@pytest.mark.parametrize("has_an_origin", [True, False])
@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
def test_a_run_that_is_copied_alone_keeps_the_originals_files(original, has_an_origin):
    run = Path(shutil.copytree(original / "runs/a", "elsewhere/runs/a"))
    if not has_an_origin:
        forget_the_origin(run)
    assert all(path.is_relative_to(original) for path in every_path(run))
    alone = read_description(Path(shutil.copy(run / "best.keras", ".")))
    assert all(path.is_relative_to(original) for path in paths_of(alone.recipe))


def test_another_projects_file_or_folder_in_the_same_place_is_not_taken(tmp_path):
    for name, text in {"old/env.py": "class Mine", "old/game": "", "new/env.py": "class X"}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    tables = {"id": f"{tmp_path / 'old/env.py'}:Mine", "folder": str(tmp_path / "old")}
    found, warnings = relocate(tables, Path("new/run"), str(tmp_path / "old/run"))
    assert (found, list(warnings)) == (tables, [tables["id"]])
    shutil.copytree("old", "new", dirs_exist_ok=True)
    found, _ = relocate(tables, Path("new/run"), str(tmp_path / "old/run"))
    assert found == {"id": f"{tmp_path / 'new/env.py'}:Mine", "folder": str(tmp_path / "new")}


@pytest.mark.parametrize("origin", [r"C:\Users\me\project\runs\a", None])
def test_a_project_from_windows_finds_its_files(tmp_path, origin):
    Path("env.py").touch()
    found, _ = relocate({"id": r"C:\Users\me\project\env.py:Mine"}, Path("runs/a"), origin)
    assert found == {"id": f"{tmp_path / 'env.py'}:Mine"}
