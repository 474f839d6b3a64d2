"""Actions of many dimensions, and continuous ones, through the whole loop. γ is 0.9."""

import json
import tomllib
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qtool
from qtool.plugin import registry
from tests.envs import Scripted
from tests.helpers import QUICK, outcome, sets

SLOW = pytest.mark.slow
PRICES = ([0, 0.5], [0.25, -0.5, 1], [0, -0.25, 0.5, 0.25])
EVERY_ORDER = list(product(range(2), range(3), range(4)))
TABULAR = {
    "env": {"factored": True, "count": 4},
    "network": {"kind": "linear", "bias": False},
    "agent.loss": "mse",
    "exploration": {"kind": "constant", "epsilon": 1},
    "optimizer": {"kind": "sgd", "learning_rate": {"start": 0.5, "end": 0}, "clip_norm": False},
    "replay.capacity": 4000,
    "train": {"steps": 4000, "warmup_steps": 48, "updates": 16, "batch_size": 64},
}


def price(order):
    return sum(prices[choice] for prices, choice in zip(PRICES, order, strict=True))


class Orders(Scripted):
    """Two steps, each paid by the sum of its choices. A mask forbids the best one in the second."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.MultiDiscrete([2, 3, 4])

    def __init__(self, masked=False, stuck=False):
        self.masked, self.stuck = masked, stuck

    def observe(self):
        return self.t

    def info(self):
        middle = [0, 0, 0] if self.stuck and self.t else [1, 1, not self.t]
        return {"action_mask": ([1, 1], middle, [1, 1, 1, 1])} if self.masked else {}

    def outcome(self, action):
        assert self.stuck or not (self.masked and self.t == 2 and action[1] == 2)
        return price(action), self.t == 2, False


class Climbing(Scripted):
    """The climbing game (Claus and Boutilier 1998): the best pair lies between two penalties."""

    action_space = spaces.MultiDiscrete([3, 3])

    def outcome(self, action):
        return [[11, -30, 0], [-30, 7, 6], [0, 0, 5]][action[0]][action[1]] / 10, True, False


class Dials(Scripted):
    """Pays most at 2.5, −1 and gear 2. Gear 3 would pay more, and is masked."""

    action_space = spaces.Dict(
        dials=spaces.Box(np.float32([0, -4]), np.float32([10, 4])), gear=spaces.Discrete(3, start=1)
    )

    def action_masks(self):
        return {"gear": [1, 1, 0]}

    def outcome(self, action):
        assert self.action_space.contains(action)
        assert action["gear"] != 3
        return action["gear"] - np.abs(action["dials"] - [2.5, -1]).sum() / 5, self.t == 3, False


class Many(Scripted):
    """Pays 1 for each part that is set to its own number, modulo the size."""

    def __init__(self, parts, size, over_combinations=False, as_a_tuple=False):
        self.action_space, self.size = spaces.MultiDiscrete([size] * parts), size
        if as_a_tuple:
            self.action_space = spaces.Tuple([spaces.Discrete(size)] * parts)
        if over_combinations:
            self.action_masks = lambda: np.ones([size] * parts, bool)

    def outcome(self, action):
        return np.sum(action == np.arange(len(action)) % self.size), True, False


def train(name, changes=None, out=None):
    overrides = {**TABULAR, "env.id": f"{__file__}:{name}", **(changes or {})}
    if "agent.kind" in overrides:
        del overrides["agent.loss"]
    return qtool.train(QUICK, out=out, overrides=overrides, quiet=True)


def last(run):
    return qtool.load(run.run_dir / "last.keras")


def values_of(agent, state):
    return agent.q_values(state)[np.add(EVERY_ORDER, [0, 2, 5])].mean(axis=1)


BEST, AT_RANDOM, BEST_IF_MASKED = 2, 0.625, 1.25
WATKINS = {"kind": "lambda_cache", "trace": "watkins", "trace_lambda": 1}
MASKED = {"env.kwargs.masked": True}


@pytest.mark.parametrize(
    ("changes", "following"),
    [
        pytest.param(MASKED | {"agent.double": True}, 1.25, marks=pytest.mark.every_backend),
        (MASKED | {"replay": WATKINS}, BEST_IF_MASKED),
        *(
            pytest.param(*case, marks=SLOW)
            for case in [
                ({}, BEST),
                ({"network.dueling": True}, BEST),
                ({"network.normalize_values": True}, BEST),
                ({"replay.kind": "prioritized"}, BEST),
                ({"replay.kind": "episodes"}, BEST),
                ({"replay.n_step": 2}, AT_RANDOM),
                ({"replay": {"kind": "rollout", "trace_lambda": 0.5}}, (BEST + AT_RANDOM) / 2),
                ({"agent.kind": "quantile", "agent.quantiles": 2, "train.updates": 64}, BEST),
            ]
        ),
    ],
)
def test_the_value_of_every_combination(changes, following):
    agent, prices = last(train("Orders", changes)), np.array(list(map(price, EVERY_ORDER)))
    tolerance = 0.02 if following in (BEST, BEST_IF_MASKED) else 0.15  # others sum random rewards
    assert values_of(agent, 0) == pytest.approx(prices + 0.9 * following, abs=tolerance)
    assert agent.act(1, mask=([1, 1], [1, 1, 0], [1, 1, 1, 1])).tolist() == [1, 0, 2]


@SLOW
def test_advantage_learning_doubles_every_gap():
    gaps = np.array([BEST - price(order) for order in EVERY_ORDER])
    agent = last(train("Orders", {"agent.advantage": 0.5, "train.target_sync_updates": 10}))
    assert values_of(agent, 1) == pytest.approx(BEST - 2 * gaps, abs=0.02)


@pytest.mark.parametrize(("factored", "score"), [(True, 0.5), pytest.param(False, 1.1, marks=SLOW)])
def test_only_a_single_head_finds_the_best_of_coupled_choices(factored, score):
    run = train("Climbing", {"env.factored": factored})
    assert run.best_return == pytest.approx(score)


def test_twenty_parts_of_ten_values():
    changes = {"env.kwargs": {"parts": 20, "size": 10}, "optimizer.learning_rate": 0.9}
    agent = last(train("Many", changes))
    assert agent.q_values(0).shape == (200,)
    assert agent.act(0).tolist() == [*range(10)] * 2


def test_bins_grow_finer_and_the_checkpoint_acts_in_the_environments_units(cli):
    growing = {"env.bins": 9, "network.active_bins": [[1000, 3], [1500, 9]], "train.steps": 1000}
    coarse = last(
        train("Dials", growing | {"optimizer.learning_rate": 0.5, "agent.gamma": 0}, "run")
    )
    assert set(coarse.act(0, {"gear": [1, 1, 0]})["dials"]) <= {0, 5}
    qtool.resume("run", overrides={"train.steps": 4000}, quiet=True)
    agent, masks = qtool.load("run/last.keras"), np.array([[1, 1, 0], [1, 0, 0]])
    batch = agent.act(np.zeros(2, int), {"gear": masks, "_gear": np.ones(2, bool)})
    assert (batch["dials"].tolist(), batch["gear"].tolist()) == ([[2.5, -1]] * 2, [2, 1])
    assert batch in gymnasium.vector.utils.batch_space(Dials.action_space, 2)
    assert "other bins" in cli("eval", "run", "--trust", *sets("env.action_range=[0, 3]")).stderr
    for epsilon, mean in ((0, 6), (1, 1.08)):
        result = cli("eval", "run/last.keras", "--epsilon", epsilon, "--trust", "--json")
        assert json.loads(result.stdout)["mean"] == pytest.approx(mean, abs=0.4 * epsilon)


def kinds(category):
    entries = (entry for entry in registry.installed() if entry.category == category)
    return [e.name for e in entries if "factored_actions" in e.plugin.supported_features]


@pytest.mark.parametrize(
    "changes",
    [
        {"exploration.kind": "novelty", "replay.kind": "prioritized"},
        *(
            pytest.param({f"{table}.kind": kind}, marks=SLOW)
            for table in ("exploration", "replay", "agent")
            for kind in kinds("agents" if table == "agent" else table)
        ),
        pytest.param({"env.workers": 2}, marks=SLOW),
        pytest.param({"env.factored": False, "agent.kind": "quantile"}, marks=SLOW),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(changes):
    base = {"env": {"id": f"{__file__}:Dials", "count": 4}, "eval.every_steps": 100}
    base |= {"network": {"dueling": True, "active_bins": [[0, 2], [300, 5]]}}
    base |= {"train.report_every_steps": 100} | changes
    # By default, these schedules depend on train.steps.
    if changes.get("exploration.kind", "linear") in ("linear", "ez_greedy", "novelty"):
        base["exploration.decay_steps"] = 100
    if changes.get("replay.kind") == "prioritized":
        base["replay.beta"] = 0.5
    if changes.get("exploration.kind") == "boltzmann":
        base["exploration.temperature"] = 1
    qtool.train(QUICK, out="whole", overrides=base, quiet=True)
    qtool.train(QUICK, out="broken", overrides=base | {"train.steps": 200}, quiet=True)
    qtool.resume("broken", overrides={"train.steps": 400}, quiet=True)
    assert outcome("broken") == outcome("whole")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("agent.kind=c51", '"quantile", or set env.factored = false'),
        ("replay.kind=sweep", "`factored_actions`, which replay.kind = `sweep`"),
        ("exploration.kind=old.py:Old", "`factored_actions`, which exploration.kind"),
        ("env.mask_no_ops=true", "rules out env.mask_no_ops"),
        ("env.action_cost=0.1", "rules out env.action_cost"),
        ("network.active_bins=3", "is for Box actions"),
        ("network.active_bins=1", "at least 2"),
        ("env.bins=1", "from 2 to 1,024"),
        ("env.bins=[]", "from 2 to 1,024"),
        ("env.action_range=[1, -1]", "[low, high]"),
        ("env.action_range=[0, inf]", "[low, high]"),
    ],
)
def test_what_has_no_meaning_is_refused(cli, setting, words):
    Path("old.py").write_text(
        "from qtool.plugin import Exploration\n"
        "class Old(Exploration):\n"
        "    def act(self, view, q, progress): return q(view.observations).argmax(1)"
    )
    result = cli("train", QUICK, *sets(f"env.id={__file__}:Orders", "env.factored=true", setting))
    assert (result.exit_code, words in " ".join(result.stderr.split())) == (2, True), result.stderr


def test_a_dimension_without_a_legal_choice_is_opened_with_a_warning(cli):
    kwargs = "env.kwargs={ masked = true, stuck = true }"
    settings = sets(f"env.id={__file__}:Orders", "env.factored=true", kwargs)
    result = cli("check", QUICK, "--no-timing", "--json", *settings)
    assert any("in a dimension" in f["message"] for f in json.loads(result.stdout)["findings"])


@pytest.mark.parametrize(
    ("kwargs", "factored"),
    [
        pytest.param("parts = 2, size = 8", None, marks=SLOW),
        ("parts = 3, size = 8", True),
        ("parts = 3, size = 8, over_combinations = true", None),
        ("parts = 3, size = 8, over_combinations = true, as_a_tuple = true", None),
        pytest.param("parts = 3, size = 8, as_a_tuple = true", True, marks=SLOW),
        pytest.param("parts = 20, size = 10", True, marks=SLOW),
    ],
)
def test_init_chooses_factored_heads_for_many_combinations(cli, kwargs, factored):
    cli("init", f"{__file__}:Many", "-o", "many.toml", *sets(f"env.kwargs={{ {kwargs} }}"))
    assert tomllib.loads(Path("many.toml").read_text("utf-8"))["env"].get("factored") == factored
    assert cli("check", "many.toml", "--no-timing").exit_code == 0
    forced = cli("check", "many.toml", "--no-timing", *sets("env.factored=true"))
    assert forced.exit_code == (2 if "over_combinations" in kwargs else 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["eval.env.action_range=[0, 1]"], "eval.env have other bins"),
        (["network.active_bins=5"], "never below env.bins = 5"),
        (["env.id=CartPole-v1", "env.bins=false", "env.action_range=false"], "2 actions"),
    ],
)
def test_what_check_says_of_bins(cli, settings, words):
    result = cli("check", "pendulum", "--no-timing", "--json", *sets(*settings))
    assert (result.exit_code, words in result.stdout) == (0, True)
