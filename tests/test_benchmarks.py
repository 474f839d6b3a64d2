import pytest

from benchmarks.frozenlake_value import exact_value
from benchmarks.speed import HERE, peer_settings
from qtool.recipe.reader import read_recipe


def test_the_exact_value_of_the_optimal_policy_and_of_a_hopeless_one():
    optimal = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    assert exact_value(optimal) == pytest.approx(0.7402, abs=1e-4)
    assert exact_value([3] * 16) == 0


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        ("small", ([64, 64], 32, 4, 1, 500)),
        ("online", ([], 16, 1, 1, 125)),
        ("zoo", ([256, 256], 64, 256, 128, 256)),
    ],
)
def test_the_peer_gets_the_workloads_settings(workload, expected):
    tables = read_recipe(HERE / "workloads" / f"{workload}.toml").to_tables()
    settings = peer_settings(tables, seed=0)
    keys = ("batch_size", "train_freq", "gradient_steps", "target_update_interval")
    assert (settings["policy_kwargs"]["net_arch"], *map(settings.get, keys)) == expected
