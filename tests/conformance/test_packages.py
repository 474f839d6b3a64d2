"""A scaffolded package and the example, really built and installed."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

import qtool
from qtool.plugin import import_reference, registry
from qtool.runs.checkpoint import read_description
from qtool.testing import checks
from tests.helpers import OWN_PARTS, QUICK, REPOSITORY, python, rows

EXAMPLE = REPOSITORY / "plugins/example"


@pytest.mark.parametrize("category", ["replay", pytest.param("all", marks=pytest.mark.slow)])
def test_a_new_package_installs_passes_its_tests_and_trains(cli, pip_install, category):
    assert (
        "plugins test my-plugin"
        in cli("plugins", "new", "my-plugin", "--category", category).stdout
    )
    pip_install("./my-plugin")
    tested = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "my-plugin")
    assert (tested.returncode, "skipped" in tested.stdout) == (0, False), tested.stdout
    listed = {(e["name"], e["category"]) for e in json.loads(cli("plugins", "--json").stdout)}
    assert ("my_plugin", "replay") in listed
    run = qtool.train("my-plugin/recipe.toml", overrides={"train.steps": 500}, quiet=True)
    assert run.updates > 0


def test_a_new_package_can_be_tested_before_it_is_installed(cli):
    cli("plugins", "new", "random")
    result = python("-m", "qtool", "plugins", "test", "random")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "10 passed")


def test_every_category_is_scaffolded_without_asking_for_qtool(cli):
    cli("plugins", "new", "Qtool_Five", "--category", "env,network", "--category", "Agents")
    project = tomllib.loads(Path("Qtool_Five/pyproject.toml").read_text("utf-8"))["project"]
    assert (project["dependencies"], project["entry-points"]) == (
        [],
        {"qtool": {"five": "qtool_five"}},
    )
    files = {path.stem for path in Path("Qtool_Five/src/qtool_five").iterdir()}
    assert files == {"__init__", "environments", "networks", "agents"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["../up"], "cannot name a package"),
        (["my plugin"], "cannot name a package"),
        (["numpy"], "is an installed package"),
        (["qtool"], "is an installed package"),
        (["plugins"], "is an installed package"),
        (["greedy"], "would become ambiguous"),
        (["taken"], "never overwritten"),
        (["mine", "--category", "replai"], "Did you mean `replay`?"),
    ],
)
def test_a_wrong_name_writes_nothing(cli, words, message):
    Path("taken").mkdir()
    result = cli("plugins", "new", *words)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert list(Path().rglob("*")) == [Path("taken")]


def test_the_example_learns_and_is_named_once_it_is_gone(cli, pip_install):
    site = pip_install(EXAMPLE)
    changes = {"exploration.kind": "count_bonus", "exploration.bonus": 0.01}
    run = qtool.train(EXAMPLE / "catch.toml", out="catch", overrides=changes, quiet=True)
    assert (run.stop_reason, run.best_return) == ("stop_at", 1)
    losses = [float(loss) for r in rows("catch/progress.csv") if (loss := r["prediction_loss"])]
    assert losses[-1] < losses[0] / 2
    qtool.train(EXAMPLE / "mountaincar.toml", out="car", overrides={"train.steps": 400}, quiet=True)

    shutil.rmtree(site)
    registry.installed.cache_clear()
    for words in (["eval", "catch"], ["resume", "car"], ["train", "car/recipe.toml"]):
        result = cli(*words)
        assert result.exit_code == 2
        assert "the package `qtool-example`, which is not installed" in result.stderr
    assert cli("eval", "car", "--episodes", 1).exit_code == 0  # its network is of stock layers


@pytest.mark.parametrize(
    "kind",
    ["catch", "rank", "count_bonus"]
    + [pytest.param(kind, marks=pytest.mark.slow) for kind in ("fourier", "predictive")],
)
def test_the_example_package_passes_the_conformance_checks(pip_install, kind):
    pip_install(EXAMPLE)
    found = checks(f"qtool-example:{kind}")
    assert {check.name for check in found} >= {"options", "shapes", "seeding", "resume"}
    for check in found:
        check.run()


WITH_A_LAYER = """
    from qtool.plugin import Network, hookimpl

    class Doubled(Network):
        @classmethod
        def layer_classes(cls):
            from its_layers import Doubling
            return [Doubling][:%d]

        def body(self, encoded):
            from its_layers import Doubling
            return Doubling()(encoded)

    @hookimpl
    def qtool_networks():
        return {"doubled": Doubled}
"""
LAYERS = """
    import keras

    class Doubling(keras.Layer):
        def call(self, inputs):
            return 2 * inputs
"""


@pytest.fixture
def _a_users_layer_of_the_same_name():
    import_reference(f"{OWN_PARTS}:Doubling")


@pytest.mark.every_backend
@pytest.mark.usefixtures("_a_users_layer_of_the_same_name")
def test_a_checkpoint_with_a_plugins_layer_needs_and_names_its_provider(cli, install, tmp_path):
    install("its_layers", LAYERS)
    install("stranger", WITH_A_LAYER % 1)
    qtool.train(QUICK, out="run", overrides={"network.kind": "doubled"}, quiet=True)
    assert read_description(Path("run/best.keras")).providers["network"] == {
        "name": "stranger",
        "version": "1.0",
    }
    values = qtool.load("run").q_values([1, 0, 0, 0]).tolist()
    install("other_layers", LAYERS.replace("2 *", "3 *"))
    install("third", (WITH_A_LAYER % 1).replace("its_", "other_").replace("doubled", "tripled"))
    assert qtool.load("run").q_values([1, 0, 0, 0]).tolist() == values
    shutil.rmtree(tmp_path / "site/stranger-1.0.dist-info")
    registry.installed.cache_clear()
    with pytest.raises(qtool.InputError, match="package `stranger`, which is not installed"):
        qtool.load("run")


@pytest.mark.usefixtures("_a_users_layer_of_the_same_name")
def test_a_layer_that_is_not_listed_is_found_before_training(install):
    install("its_layers", LAYERS)
    install("stranger", WITH_A_LAYER % 0)
    with pytest.raises(qtool.InputError, match="`layer_classes`"):
        qtool.train(QUICK, overrides={"network.kind": "doubled"}, quiet=True)
