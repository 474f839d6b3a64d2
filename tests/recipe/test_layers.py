"""What a later source means for the keys of an earlier one."""

import pytest

import qtool
from qtool.cli.flags import assignments
from qtool.recipe.reader import read_recipe
from tests.helpers import QUICK, env


def read(*settings, recipe="cartpole"):
    return read_recipe(recipe, [assignments(list(settings))])


def test_polyak_moves_the_target_after_every_update_unless_told_otherwise(write_recipe):
    assert read("train.target_tau=.005").train.target_sync_updates == 1
    both = read("train.target_tau=0.5", "train.target_sync_updates=7")
    assert read_recipe(write_recipe(both.to_toml())).train.target_sync_updates == 7


def test_no_set_is_swallowed_by_another():
    with pytest.raises(qtool.InputError, match=r"`optimizer\.kind`"):
        read("optimizer=sgd", "optimizer.learning_rate=0.1")
    train = read("train.updates=3", "train={batch_size=5}").train
    assert (train.updates, train.batch_size) == (3, 5)


def test_the_source_that_replaced_a_table_gets_the_blame():
    with pytest.raises(qtool.InputError, match=r"^--set: replay\.beta"):
        read("replay.beta=1.5", recipe="mountaincar-per")


def test_one_key_of_a_default_schedule_can_be_changed():
    beta = read(
        "replay.kind=prioritized", "replay.beta.start=0.5", recipe=QUICK
    ).replay.options.beta
    assert (beta.start, beta.end, beta.decay_steps) == (0.5, 1, 400)


def test_an_inherited_range_can_be_turned_off():
    changes = ["network.initializer=zeros", "network.initial_range=false"]
    assert read(*changes, recipe="frozenlake-traces").network.options.initial_range is None


def test_without_a_step_limit_a_share_is_of_the_episodes_or_gets_a_warning(write_recipe):
    falling = ["train.steps=false", "optimizer.learning_rate={start=1, end=0}"]
    recipe = read(*falling, "train.episodes=50", recipe=QUICK)
    assert recipe.optimizer.core.learning_rate.decay_episodes == 50
    assert recipe.exploration.options.decay_episodes == 10
    assert read_recipe(write_recipe(recipe.to_toml())).to_tables() == recipe.to_tables()
    with pytest.warns(qtool.QtoolWarning, match="own `decay_steps`"):
        read(*falling, "train.max_minutes=60", recipe=QUICK)


def test_a_run_without_updates_says_so_and_random_play_does_not_stop_the_learning(cli):
    brief = ["--set", "train.steps=60"]
    assert "nothing is learned" in cli("check", QUICK, *brief).stdout
    assert "nothing is learned" in cli("train", QUICK, *brief).stderr
    goal = {"env.id": env("Truncated"), "train.stop_learning_at": 5, "train.window_episodes": 2}
    assert qtool.train(QUICK, overrides=goal, quiet=True).updates == 8
