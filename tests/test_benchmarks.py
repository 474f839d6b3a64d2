import pytest

from benchmarks import peers
from benchmarks.commands import WORKLOADS
from benchmarks.frozenlake_value import exact_value
from qtool.recipe.reader import read_recipe


def test_the_exact_value_of_the_optimal_policy_and_of_a_hopeless_one():
    optimal = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    assert exact_value(optimal) == pytest.approx(0.7402, abs=1e-4)
    assert exact_value([3] * 16) == 0


@pytest.mark.parametrize("peer", peers.PEERS)
@pytest.mark.parametrize(
    ("recipe", "hidden", "expected"),
    [
        (WORKLOADS / "small.toml", [64, 64], (32, 4, 1, 500, 0.1)),
        (WORKLOADS / "online.toml", [], (16, 1, 1, 125, 0.1)),
        (WORKLOADS / "pong.toml", [512], (32, 4, 1, 1000, 0.1)),
        (peers.HERE / "zoo" / "cartpole.toml", [256, 256], (64, 256, 128, 256, 0.16)),
        (peers.HERE / "zoo" / "mountaincar.toml", [256, 256], (128, 16, 8, 600, 0.2)),
    ],
)
def test_the_peers_get_the_recipes_settings(peer, recipe, hidden, expected):
    settings = peers.settings(peer, read_recipe(recipe), seed=0)
    keys = ["batch_size", "train_freq", "gradient_steps", "target_update_interval"]
    assert tuple(map(settings.get, [*keys, "exploration_fraction"])) == expected
    if (peer, hidden) == (peers.SBX, []):
        hidden = [16, 16]
    if (peer, recipe.stem) == (peers.SB3, "pong"):
        hidden = None
    assert settings.get("policy_kwargs", {}).get("net_arch") == hidden
