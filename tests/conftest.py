import gc
import importlib
import os
import re
import sys
import textwrap
import zlib

import pytest
import tomli_w
from typer.testing import CliRunner

from qtool.backend import BACKENDS, choose_backend, prepare_for_keras, start_keras
from qtool.cli import app
from qtool.plugin import registry
from tests.helpers import REPOSITORY, python

# Folders and files that the quick suite runs on every backend. Single tests have the marker
# `every_backend`. All other tests are quick on JAX, and in the slow suite on the others.
ON_EVERY_BACKEND = (
    "tests/export",
    "tests/learner",
    "tests/plugins/test_agents.py",
    "tests/plugins/test_convolutional.py",
    "tests/plugins/test_dense.py",
    "tests/promises",
    "tests/recipe/test_optimizers.py",
    "tests/training/test_overlap.py",
)
# Those that touch processes, signals, locks, files, paths, the console or the desktop.
SYSTEM = (
    *(f"tests/runs/test_{name}.py" for name in ("atomic", "kill", "logs", "mishaps", "trust")),
    *(f"tests/runs/test_{name}.py" for name in ("relocation", "state_store")),
    *(f"tests/experiments/test_{name}.py" for name in ("experiment", "shares", "stopping")),
    "tests/cli/test_output.py",
    "tests/cli/test_process.py",
    "tests/screen/test_any_desktop.py",
    "tests/training/test_workers.py",
)
SLOW_PARTS = 80


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BACKENDS, help="default: KERAS_BACKEND, else tensorflow")
    parser.addoption("--system", action="store_true", help="run only the files in SYSTEM")
    parser.addoption(
        "--slow-sample",
        metavar="COMMIT",
        help=f"also run the one in {SLOW_PARTS} slow tests that this commit hash selects",
    )


def pytest_configure(config):
    # Most tests compile the same few small programs. Child processes inherit the cache.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(REPOSITORY / ".jax_cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if config.getoption("--system"):  # other files may import what is not installed
        config.args[:] = [str(REPOSITORY / path) for path in SYSTEM]
    backend = choose_backend(config.getoption("--backend"))
    if config.getoption("numprocesses"):  # this process only hands tests to its workers
        prepare_for_keras(backend)
    else:
        start_keras(backend)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    is_chosen = config.getoption("file_or_dir") or config.getoption("--system")
    if os.environ["KERAS_BACKEND"] != "jax" and not is_chosen:
        for item in items:
            is_listed = any(item.path.is_relative_to(REPOSITORY / p) for p in ON_EVERY_BACKEND)
            if not (is_listed or item.get_closest_marker("every_backend")):
                item.add_marker(pytest.mark.slow)
    if (commit := config.getoption("--slow-sample")) is not None:
        slow = [item for item in items if item.get_closest_marker("slow")]
        for item in sample_of(slow, commit):
            if not item.get_closest_marker("timeout"):  # such a test is too long for CI
                item.add_marker(pytest.mark.sampled)


def sample_of(tests, commit):
    """Return every SLOW_PARTS-th test, from an offset that the commit hash decides."""
    return tests[zlib.crc32(commit.encode()) % SLOW_PARTS :: SLOW_PARTS]


def pytest_collection_finish():
    gc.freeze()  # so that no garbage collection searches all the imported modules again


def pytest_report_header(config):
    commit = config.getoption("--slow-sample")
    return f"backend: {os.environ['KERAS_BACKEND']}" + f", --slow-sample={commit}" * bool(commit)


@pytest.fixture(autouse=True, scope="session")
def _with_a_key_for_the_tests(tmp_path_factory):
    """Keep the key that signs runs out of the real home folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("QTOOL_TRACEBACK", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def write_recipe(tmp_path):
    """Return a function that writes a recipe (a dict or TOML text) and returns its path."""

    def write(content, name="recipe.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(content) if isinstance(content, str) else tomli_w.dumps(content)
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def cli():
    """Return a function that runs the real command line in this process."""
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
    """Install a folder with pip. There is no index, so a package with dependencies fails."""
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
