from pathlib import Path

import pytest

import qtool
from tests.helpers import QUICK, rows, weights


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return qtool.train(QUICK, out=tmp_path_factory.mktemp("parent"), quiet=True).run_dir


@pytest.mark.every_backend
def test_the_network_and_its_target_begin_with_the_checkpoints_weights(parent):
    frozen = {"optimizer": {"kind": "sgd", "learning_rate": 1e-30}, "train.steps": 100}
    losses = []
    for sync in (0, 1000):
        overrides = frozen | {"train.target_sync_updates": sync}
        run = qtool.train(QUICK, overrides=overrides, init_from=parent, seed=5, quiet=True)
        moved = weights(run.run_dir / "last.keras") - weights(parent / "best.keras")
        assert abs(moved).max() < 1e-20
        logged = (row["loss"] for row in rows(run.run_dir / "progress.csv"))
        losses.append(float(next(filter(None, logged))))
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("env.id=Acrobot-v1", "same spaces"),
        ("env.history=2", "same spaces"),
        ("network.hidden=[64]", "differs in network.hidden"),
        ("network.layer_norm=true", "differs in network.layer_norm"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(cli, parent, setting, words):
    result = cli("train", QUICK, "--init-from", parent, "--set", setting)
    assert result.exit_code == 2
    assert words in result.stderr
    assert not Path("runs").exists()


def test_weights_that_fit_but_mean_something_else_get_a_warning(cli, parent):
    result = cli("train", QUICK, "--init-from", parent, "--set", "network.activation=tanh")
    assert result.exit_code == 0
    assert "network.activation" in result.stderr
