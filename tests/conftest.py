import importlib
import os
import re
import sys
import textwrap

import pytest
import tomli_w
from typer.testing import CliRunner

from qtool.backend import BACKENDS, choose_backend, start_keras
from qtool.cli import app
from qtool.plugin import registry
from tests.helpers import python

BACKEND_NEUTRAL = {"experiments", "reports", "advice", "conformance", "test_atari.py"}
BACKEND_NEUTRAL |= {"test_docs.py", "test_conveniences.py", "test_schema.py", "screen"}


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BACKENDS, help="default: KERAS_BACKEND, else tensorflow")


def pytest_configure(config):
    start_keras(choose_backend(config.getoption("--backend")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """What hardly touches a backend is quick on the first one only."""
    if os.environ["KERAS_BACKEND"] != BACKENDS[0]:
        for item in items:
            if BACKEND_NEUTRAL & set(item.path.parts[-2:]):
                item.add_marker(pytest.mark.slow)


def pytest_report_header():
    return f"backend: {os.environ['KERAS_BACKEND']}"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("QTOOL_TRACEBACK", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def write_recipe(tmp_path):
    """Write tables, or text, to a file, and give its path."""

    def write(content, name="recipe.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(content) if isinstance(content, str) else tomli_w.dumps(content)
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def cli():
    """The real command line, in this process."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a distribution of one module, with an entry point, as pip would lay it out."""
    site = tmp_path / "site"
    site.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(site)
    names = []

    def install(name, source, requires=()):
        names.append(name)
        (site / f"{name}.py").write_text(textwrap.dedent(source), encoding="utf-8")
        info = site / f"{name}-1.0.dist-info"
        info.mkdir()
        lines = [f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {r}" for r in requires)]
        (info / "METADATA").write_text("\n".join(lines))
        (info / "entry_points.txt").write_text(f"[qtool]\n{name} = {name}\n")
        importlib.invalidate_caches()
        os.utime(site, ns=(len(names), len(names)))  # importlib.metadata caches by this time
        registry.installed.cache_clear()

    yield install
    registry.installed.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def pip_install(tmp_path, monkeypatch):
    """Without an index, so it fails if the package asks for anything by name."""
    site = tmp_path / "site-packages"

    def forget():
        registry.installed.cache_clear()
        for name in [name for name in sys.modules if re.match("qtool_(?!plugins)", name)]:
            del sys.modules[name]

    def pip_install(folder):
        flags = "--upgrade", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
        result = python("-m", "pip", "install", *flags, "--target", site, folder)
        assert result.returncode == 0, result.stderr
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        forget()
        return site

    yield pip_install
    forget()
