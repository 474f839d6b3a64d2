"""Installing on Colab, and the notebook for it."""

import tomllib
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
from packaging.requirements import Requirement

from tests.helpers import REPOSITORY

# What Colab came with in December 2026.
COLAB = """
ale-py 0.12.1, dask 2026.8.0, gymnasium 1.4.0, jax 0.11.1, keras 3.13.2, matplotlib 3.10.0,
numpy 2.1.3, pandas 2.2.3, pillow 11.3.0, psutil 5.9.5, pydantic 2.14.1, rich 13.9.4, scipy 1.16.3,
tensorflow 2.21.0, torch 2.11.0, typer 0.27.3
"""


def test_no_floor_is_above_what_colab_has():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    needs = map(Requirement, [*project["dependencies"], *extras["all"], *extras["torch"]])
    allowed = {need.name: need.specifier for need in needs}
    versions = dict(map(str.split, COLAB.split(",")))
    assert [name for name in versions if versions[name] not in allowed[name]] == []


@pytest.mark.slow
def test_the_notebook_installs_qtool_and_learns(monkeypatch, tmp_path):
    with zipfile.ZipFile("qtool.zip", "w") as archive:
        for pattern in ("*.*", "qtool/**/*", "plugins/qtool_plugins/**/*", "recipes/*"):
            for path in REPOSITORY.glob(pattern):
                archive.write(path, path.relative_to(REPOSITORY))
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    # pip installs into a folder here, and fetches nothing. It reads the last option inverted.
    settings = {"TARGET": tmp_path / "site", "NO_INDEX": 1, "NO_DEPS": 1, "NO_BUILD_ISOLATION": 0}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))

    notebook = nbclient.execute(nbformat.read(REPOSITORY / "docs/colab.ipynb", 4))

    assert Path("site/qtool/shipped_recipes/cartpole.toml").exists()
    _, pole, curve, _, used = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert float(pole[-1].data["text/plain"]) >= 475
    assert "image/png" in curve[0].data
    action, _, right = used[0].text.replace("[", " ").replace("]", " ").split()
    assert (action, float(right)) == ("1", pytest.approx(0.9**4, abs=0.03))
