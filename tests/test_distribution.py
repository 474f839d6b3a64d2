"""What a user gets who installs qtool."""

import tomllib
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

import qtool
from qtool.backend import choose_backend
from qtool.recipe.sources import shipped_recipes
from tests.helpers import REPOSITORY


def test_the_wheel_has_every_file_of_the_source_and_the_recipes(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = {
        path.relative_to(root.parent).as_posix()
        for root in (REPOSITORY / "qtool", REPOSITORY / "plugins/qtool_plugins")
        for path in root.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert packed == sources | {f"qtool/shipped_recipes/{name}.toml" for name in shipped_recipes()}


def test_all_has_every_extra_but_pytorch():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    features = {need for name in extras.keys() - {"all", "dev", "torch"} for need in extras[name]}
    assert features == {need.partition(";")[0] for need in extras["all"]} <= set(extras["dev"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::qtool.QtoolWarning")
@pytest.mark.parametrize("name", sorted(shipped_recipes().keys() - {"dino"}))  # it has its own test
def test_a_shipped_recipe_starts_and_updates(name):
    brief = {"steps": 384, "episodes": False, "warmup_steps": 128, "every_steps": 128, "updates": 8}
    changes = {"train": brief, "replay.capacity": 2000, "eval.every_steps": 0}
    run = qtool.train(name, overrides=changes, backend=choose_backend(None), quiet=True)
    assert run.updates > 0
