"""Each mistake is answered with the file, the key and the fix."""

import pytest

from qtool import InputError
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides

MISTAKES = {
    "[agent]\ngammas = 1": ["`agent.gammas`", "Did you mean `gamma`?"],
    "[network]\nhiden = [3]": ["`network.hiden`", "Did you mean `hidden`?"],
    '[network]\nkind = "linear"\nhidden = [3]': ["`network.hidden`", 'with kind = "mlp"'],
    "[train]\ngamma = 0.9": ["`train.gamma`", "It belongs in [agent]"],
    "[train]\nseed = 1": ["`train.seed`", "at the top"],
    "[trian]\nsteps = 5": ["`trian`", "Did you mean `train`?"],
    "[optimizer]\nbeta1 = 0.5": ["`optimizer.beta1`", "Did you mean `beta_1`?"],
    "[optimizer]\nlearning_rate = { start = 1, ned = 0 }": ["learning_rate.ned", "`end`"],
    "[optimizer]\nlearning_rate = { start = 1 }": ["optimizer.learning_rate.end is missing"],
    "[optimizer]\nlearning_rate = -1": ["optimizer.learning_rate = -1", "above 0"],
    "[optimizer]\nlearning_rate = nan": ["optimizer.learning_rate", "finite"],
    '[optimizer]\nlearning_rate = "fast"': ["must be a number"],
    '[optimizer]\nlearning_rate = { start = 1, end = 0, shape = "exponential" }': ["above 0"],
    '[optimizer]\nkind = "rmsporp"': ["optimizer.kind", "Did you mean `rmsprop`?"],
    '[optimizer]\nkind = "sgd"\nmomentum = 9': ["optimizer.momentum = 9", "below 1"],
    '[replay]\nkind = "unifrom"': ["replay.kind", "Did you mean `uniform`?"],
    "[replay]\nkind = 3": ["replay.kind", "must be a name"],
    "[agent]\ngamma = 1.5": ["agent.gamma = 1.5", "at most 1"],
    "[agent]\ngamma = true": ["agent.gamma = true", "not true or false"],
    "[agent]\ngamma = false": ["agent.gamma = false", "not true or false"],
    '[agent]\nloss = "hubber"': ["agent.loss", "Did you mean `huber`?"],
    "[network]\nhidden = [64, 0]": ["network.hidden[1] = 0", "at least 1"],
    "[network]\nhidden = 64": ["network.hidden = 64", "must be a list"],
    '[network]\ninitializer = "zeros"': ["[network]", "cannot learn"],
    "[network]\ninitial_range = [0, 1]": ['initializer = "uniform"'],
    "[exploration]\ndecay_steps = 0.2": ["exploration.decay_steps = 0.2", '"20%"'],
    "[exploration]\nstart = 2": ["exploration.start = 2", "at most 1"],
    "[train]\nsteps = 2.5": ["train.steps = 2.5", "whole number"],
    "[train]\nsteps = 1e30": ["train.steps", "too large"],
    "[train]\nsteps = false": ["no limit"],
    "[train]\nsteps = 10\nwarmup_steps = 11": ["train.warmup_steps = 11", "raise train.steps"],
    "[[train]]\nsteps = 10": ["train must be one table"],
    "[eval]\nenv = { cuont = 2 }": ["[eval.env]", "Did you mean `count`?"],
    "[eval]\nenv = { history = 2 }": ["eval.env.history"],
    '[eval]\nbest_by = "score"': ["eval.best_by", '"return", "info.NAME" or "min:info.NAME"'],
    '[eval]\nbest_by = "min:info."': ["eval.best_by", "min:info.NAME"],
    "count = 4\n[replay]\ncapacity = 3": ["replay.capacity", "at least 4"],
    "reward_clip = -1": ["env.reward_clip = -1", "above 0"],
    "[agent]\nloss = mse": ["not valid TOML", "line 4", "loss = mse", "quotes"],
    "[env]": ["not valid TOML", "only once"],
    "kwargs = { day = 2026-01-01 }": ["cannot hold"],
    "kwargs.a = " + "[" * 20 + "]" * 20: ["limit of 16"],
    "kwargs.b = " + "[" * 5000 + "]" * 5000: ["limit of 16"],
    "# " + "x" * 1_000_000: ["1,000,000 bytes"],
}


def complaint(*arguments):
    with pytest.raises(InputError) as caught:
        read_recipe(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("text", MISTAKES, ids=lambda text: text[:50])
def test_a_mistake_in_a_file(text, write_recipe):
    path = write_recipe(f'[env]\nid = "CartPole-v1"\n{text}\n')
    message = complaint(path)
    assert message.startswith(str(path))
    for words in MISTAKES[text]:
        assert words in message


def test_the_source_that_wrote_the_key_is_blamed(write_recipe):
    base = write_recipe({"env": {"id": "A-v0"}, "agent": {"gamma": 2}}, "base.toml")
    child = write_recipe({"extends": "base.toml", "agent": {"double": True}})
    assert complaint(child).startswith(f"{base}: agent.gamma")
    assert complaint(child, [from_overrides({"agent.gamma": 3}, "--set")]).startswith("--set: ")


def test_an_empty_file_is_asked_for_its_environment(write_recipe):
    assert "env.id is missing" in complaint(write_recipe(""))


def test_a_missing_recipe_gets_the_nearest(write_recipe):
    write_recipe("", "mine.toml")
    assert "Did you mean `mine.toml`?" in complaint("mien.toml")
    assert "Did you mean `frozenlake`?" in complaint("frozenlak")
    assert "extends: There is no recipe" in complaint(write_recipe({"extends": "gone.toml"}))
    assert "is a folder" in complaint(".")


def test_a_circle_of_extends(write_recipe):
    write_recipe({"extends": "b.toml"}, "a.toml")
    assert "in a circle" in complaint(write_recipe({"extends": "a.toml"}, "b.toml"))


def test_a_file_that_is_not_utf8(tmp_path):
    (tmp_path / "wide.toml").write_text("[env]", encoding="utf-16")
    assert "Save the recipe as UTF-8" in complaint("wide.toml")
