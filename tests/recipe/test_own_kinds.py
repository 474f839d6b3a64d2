"""A user's own files, with no packaging."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.plugin import references
from tests.helpers import ENVS, OWN_PARTS, QUICK, env, rows

WORLD = """
import gymnasium
{}
def make():
    return gymnasium.wrappers.TransformReward(gymnasium.make("MountainCar-v0"), lambda _: PAY)
"""


@pytest.fixture
def mine(tmp_path):
    """A copy of the file of parts, which no other test has imported."""
    shutil.copy(OWN_PARTS, tmp_path / "mine.py")
    return tmp_path / "mine.py"


def forget_the_users_files():
    references.imported.clear()


def test_every_table_takes_a_kind_from_a_file_beside_the_recipe(cli, write_recipe, tmp_path):
    recipe = write_recipe(
        {
            "extends": str(QUICK),
            "env": {"kind": "parts.py:MyEnvironment", "id": "world.py:make"},
            "network": {"kind": "parts.py:plain", "width": 5},
            "replay": {"kind": "parts.py:AnyStep"},
            "exploration": {"kind": "parts.py:Fixed", "chance": 0.25},
            "agent": {"kind": "parts.py:MyAgent", "double": True},
            "optimizer": {"kind": "parts.py:MyOptimizer", "momentum": 0.9},
        },
        "my projéct/recipe.toml",
    )
    shutil.copy(OWN_PARTS, recipe.with_name("parts.py"))
    shutil.copy(ENVS, recipe.with_name("its_neighbour.py"))
    recipe.with_name("world.py").write_text("from its_neighbour import Truncated as make")
    assert cli("train", recipe, "--out", "run").exit_code == 0
    last = rows("run/progress.csv")[-1]
    assert [last[name] for name in ("epsilon", "my_agent", "my_environment")] == ["0.25", "1", "2"]
    assert cli("resume", "run", "--set", "train.steps=450").exit_code == 0

    forget_the_users_files()
    with recipe.with_name("parts.py").open("a") as file:
        file.write("open('it_ran', 'w').close()")
    refused = cli("eval", "run")
    assert refused.exit_code == 2
    assert "parts.py:MyEnvironment" in refused.stderr
    assert qtool.load("run").q_values(0).shape == (2,)
    assert not Path("it_ran").exists()
    assert json.loads(cli("eval", "run", "--trust", "--json").stdout)["mean"] == 5
    assert Path("it_ran").exists()


def test_a_users_own_layer_is_imported_only_with_trust_and_may_move(cli, mine):
    cli("train", QUICK, "--out", "run", "--set", "network.kind=mine.py:with_its_own_layer")
    values = qtool.load("run").q_values(np.ones(4))
    forget_the_users_files()
    assert "--trust" in cli("eval", "run").stderr
    with pytest.raises(qtool.InputError, match="trust=True"):
        qtool.load("run")
    assert (qtool.load("run", trust=True).q_values(np.ones(4)) == values).all()
    forget_the_users_files()
    mine.rename("moved.py")
    moved = ["--set", "network.kind=moved.py:with_its_own_layer", "--episodes", 1]
    assert cli("eval", "run", *moved).exit_code == 0


def test_a_layer_of_the_same_name_in_another_file_is_not_taken(mine):
    def train(file):
        return qtool.train(
            QUICK, overrides={"network.kind": f"{file}:with_its_own_layer"}, quiet=True
        )

    first = train("mine.py").run_dir
    values = qtool.load(first).q_values(np.ones(4))
    Path("other.py").write_text(mine.read_text().replace("2 * inputs", "3 * inputs"))
    train("other.py")
    assert (qtool.load(first).q_values(np.ones(4)) == values).all()


WITH_A_HEAD = """
class WithAHead(Dqn):
    def head(self, features, output):
        return super().head(Doubling()(features), output)
"""


@pytest.mark.parametrize(("agents_file", "status"), [("mine.py", 0), ("other.py", 2)])
def test_two_layer_classes_of_one_name_are_refused_before_training(cli, mine, agents_file, status):
    mine.write_text(mine.read_text() + WITH_A_HEAD)
    Path("other.py").write_text(mine.read_text().replace("2 * inputs", "3 * inputs"))
    kinds = ["network.kind=mine.py:with_its_own_layer", f"agent.kind={agents_file}:WithAHead"]
    result = cli("train", QUICK, "--out", "run", "--set", kinds[0], "--set", kinds[1])
    assert result.exit_code == status
    assert ("called `Doubling`" in result.stderr) == (status == 2)
    assert Path("run/best.keras").exists() == (status == 0)


def test_dropout_and_batch_norm_leave_greedy_play_repeatable():
    overrides = {"network.kind": f"{OWN_PARTS}:with_dropout_and_batch_norm"}
    agent = qtool.load(qtool.train(QUICK, overrides=overrides, quiet=True).run_dir)
    assert len({agent.q_values(np.ones(4)).tobytes() for _ in range(5)}) == 1


def test_a_function_gets_a_picture_with_its_channels_last():
    overrides = {
        "env": {"id": env("Spot"), "kwargs": {"shape": [3, 8, 8], "height_axis": 1}},
        "network.kind": f"{OWN_PARTS}:convolutional",
    }
    assert qtool.train(QUICK, overrides=overrides, quiet=True).best_return == 1


def test_wrappers_apply_in_order_and_only_the_users_need_trust(cli, write_recipe, mine):
    timed = {"id": "gymnasium.wrappers:TimeAwareObservation"}
    clipped = {"id": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 2}}
    paying = {"id": "mine.py:pays", "kwargs": {"reward": 7}}
    for name, wrappers, status in [("stock", [timed], 0), ("own", [timed, paying, clipped], 2)]:
        tables = {"extends": str(QUICK), "env": {"wrappers": wrappers, "max_episode_steps": 3}}
        cli("train", write_recipe(tables), "--out", name)
        assert cli("eval", name).exit_code == status
    assert qtool.load("own").q_values(np.zeros(5)).shape == (2,)
    assert {row["return"] for row in rows("own/episodes.csv")} == {"6.0"}


@pytest.mark.parametrize(
    ("env_id", "importing", "is_a_package"),
    [
        ("lands/world.py:make", "from pay import PAY", False),
        ("lands/world.py:make", "from .pay import PAY", True),
        ("lands/world.py:make", "from lands.pay import PAY", True),
        ("lands.world:make", "from lands.pay import PAY", True),
    ],
)
def test_two_projects_each_get_their_own_neighbours(
    cli, monkeypatch, env_id, importing, is_a_package
):
    for pay in (3, 4):
        monkeypatch.setattr(sys, "path", [place for place in sys.path if "project" not in place])
        (lands := Path(f"project{pay}/lands")).mkdir(parents=True)
        (lands / "pay.py").write_text(f"PAY = {pay}")
        (lands / "world.py").write_text(WORLD.format(importing))
        if is_a_package:
            (lands / "__init__.py").touch()
        (recipe := lands.with_name("recipe.toml")).write_text(f'env.id = "{env_id}"')
        report = json.loads(cli("check", recipe, "--json").stdout)
        assert report["random_return"] == 200 * pay


def test_a_wrapper_with_statistics_gets_a_warning(cli):
    result = cli(
        "check", QUICK, "--set", "env.wrappers=['gymnasium.wrappers:NormalizeObservation']"
    )
    assert "Use network.normalize_inputs" in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["network.kind=mine.py:plane"], "Did you mean `plain`?"),
        (["network.kind=mine.py"], "mine.py:Name"),
        (["network.kind=yours.py:plain"], "There is no file"),
        (["network.kind=mine.py:plain", "network.widht=3"], "Did you mean `width`?"),
        (["network.kind=mine.py:with_a_lambda"], "`Lambda` layer"),
        (["network.kind=mine.py:returns_a_layer"], "Dense(64)(inputs)"),
        (["network.kind=mine.py:with_a_rigid_layer"], "pass `**kwargs`"),
        (["replay.kind=mine.py:Fixed"], "subclass of `qtool.plugin.Replay`"),
        (["optimizer.kind=mine.py:plain"], "keras.optimizers.Optimizer"),
        (["exploration.kind=mine.py:Fixed", "exploration.chance=2"], "at most 1"),
        ([f"env.kind={env('Truncated')}"], "named by env.id"),
        ([f"env.id={env('Faulty')}"], "needs the argument `fault`"),
        (["env.wrappers=['gymnasium.wrappers.ClipReward']"], "gymnasium.wrappers:ClipReward"),
        (["env.wrappers=['gymnasium.wrappers:ClipRewards']"], "Did you mean `ClipReward`?"),
        (["env.wrappers=['gymnasium.wrappers:GrayscaleObservation']"], "does not fit"),
    ],
)
def test_a_mistake_in_naming_them_gets_one_message(cli, mine, settings, words):
    result = cli("train", QUICK, *(word for text in settings for word in ("--set", text)))
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
    assert words in result.stderr
    assert not Path("runs").exists()
