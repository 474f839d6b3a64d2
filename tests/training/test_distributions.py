"""The agents that learn distributions, and Munchausen, through the whole loop. γ is 0.9."""

import json
from math import log

import keras
import numpy as np
import pytest

import qtool
from qtool import InputError
from qtool.experience.returns import discounted_returns
from tests.helpers import OWN_PARTS, QUICK, advance, env, make_loop, python, quick_recipe, weights

SLOW = pytest.mark.slow
AGENTS = {
    "c51": {"kind": "c51", "atoms": 29, "v_min": -3, "v_max": 11},
    "quantile": {"kind": "quantile", "quantiles": 4},
    "iqn": {"kind": "iqn", "quantiles": 4, "cosines": 4},
}
SETTLING = {
    "network": {"hidden": [24], "activation": "tanh"},
    "exploration": {"kind": "constant", "epsilon": 0.5},
    "optimizer.learning_rate": {"start": 1e-2, "end": 1e-5, "shape": "cosine"},
    "replay.capacity": 101,
    "train": {"steps": 3000, "every_steps": 64, "updates": 128, "target_sync_updates": 20},
    "eval.every_steps": "100%",
}
CASES = {
    "Truncated": ({"env.count": 4, "replay.n_step": 3}, {0: [10, 10]}),
    "TerminatedAndTruncated": ({"replay.n_step": 2}, {0: [1, 1]}),
    "MutatingChain": (
        {},
        {(1, 0, 0, 0): [0.81] * 2, (0, 1, 0, 0): [0.9] * 2, (0, 0, 1, 0): [1, 1]},
    ),
    "Alternating": (
        {"env.count": 3, "env.history": 2, "replay.n_step": 3},
        {0: [10, 10], 1: [0, 0]},
    ),
    "Masked": ({"env.count": 2, "agent.double": True}, {0: [np.nan, -1.9, np.nan]}),
    "TenThrice": ({"env.kind": f"{OWN_PARTS}:ALifeEachStep", "env.reward_clip": True}, {0: [1, 1]}),
}
QUICK_CASES = {
    ("c51", "uniform", "Masked"),
    ("quantile", "episodes", "Alternating"),
    ("iqn", "prioritized", "Truncated"),
}


def train(name, agent, **overrides):
    overrides = {"env.id": env(name), "agent": agent} | overrides
    return qtool.train(QUICK, overrides=SETTLING | overrides, quiet=True)


@pytest.mark.every_backend
@pytest.mark.filterwarnings("ignore:A new `kind`")
@pytest.mark.parametrize(
    ("agent", "replay", "name"),
    [
        pytest.param(*case, marks=() if case in QUICK_CASES else SLOW)
        for agent in AGENTS
        for replay in ("uniform", "prioritized", "episodes")
        for name in CASES
        for case in [(agent, replay, name)]
    ],
)
def test_every_agent_reaches_the_known_values_with_every_replay_it_accepts(agent, replay, name):
    changes, values = CASES[name]
    run = train(name, AGENTS[agent], **changes, **{"replay.kind": replay})
    trained = qtool.load(run.run_dir / "last.keras")
    for state, expected in values.items():
        is_legal = ~np.isnan(expected)
        assert trained.q_values(state)[is_legal] == pytest.approx(
            np.array(expected)[is_legal], abs=0.05
        )


def learned(name, agent, output):
    """What the head gives for the first action of the only state."""
    overrides = SETTLING | {"env.id": env(name), "agent": agent, "replay.capacity": 3000}
    advance(loop := make_loop(overrides), 3000)
    loop.learner.q_model()
    update, state = loop.learner._update, {"observation": np.zeros(1, np.int32)}
    silence = {noise.tensor.name: np.zeros((1, noise.tensor.shape[1])) for noise in update._noise}
    outputs = keras.tree.map_structure(keras.ops.convert_to_numpy, update._model(state | silence))
    return np.array(outputs[output])[0, 0], float(outputs["q"][0, 0])


def test_c51_puts_all_its_mass_on_a_reward_that_is_an_atom():
    logits, q_value = learned("TerminatedAndTruncated", {"kind": "c51", "atoms": 21}, "logits")
    masses = np.exp(logits) / np.exp(logits).sum()
    assert (masses[11], q_value) == pytest.approx((1, 1), abs=0.01)


@pytest.mark.parametrize("agent", [AGENTS["quantile"], pytest.param(AGENTS["iqn"], marks=SLOW)])
def test_the_quantiles_of_a_uniform_reward_are_learned(agent):
    found, q_value = learned("Lottery", agent | {"kappa": 0}, "quantiles")
    assert [*found, q_value] == pytest.approx([1, 3, 5, 7, 4], abs=0.35)


@pytest.mark.parametrize(
    "agent", [{"loss": "mse"}, *(pytest.param(AGENTS[n], marks=SLOW) for n in ("quantile", "iqn"))]
)
@pytest.mark.parametrize(
    "replay", ["uniform", *(pytest.param(n, marks=SLOW) for n in ("prioritized", "episodes"))]
)
def test_munchausen_reaches_its_own_fixed_point(agent, replay):
    """Its soft value V is that of entropy-regularised Q-learning at the temperature (1 − α)τ,
    and Q = V + τ · ln π, with π the softmax of the rewards at that temperature."""
    options = {"munchausen": True, "munchausen_tau": 0.5, "munchausen_alpha": 0.5}
    run = train("Truncated", agent | options, **{"env.action_cost": 0.2, "replay.kind": replay})
    odds = np.exp(np.array([1, 0.8]) / 0.25)
    value = 0.25 * log(odds.sum()) / (1 - 0.9)
    expected = value + 0.5 * np.log(odds / odds.sum())
    assert qtool.load(run.run_dir / "last.keras").q_values(0) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"agent.kind": "c51", "agent.munchausen": True}, "munchausen"),
        ({"agent.kind": "c51", "agent.v_min": 10}, "`v_min` below its `v_max`"),
        ({"agent.kind": "iqn", "replay.kind": "rollout"}, "learns from transitions"),
        ({"agent.munchausen": True, "replay.kind": "rollout"}, "computes the targets itself"),
        ({"agent.munchausen_tau": 0.1}, "needs munchausen = true"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(overrides, reason):
    with pytest.raises(InputError, match=reason):
        quick_recipe(overrides)


def test_discounted_returns_by_a_worked_example():
    terminal, continues = np.array([[0, 1, 0, 0], [1, 0, 1, 0]], bool)
    known, discounts = discounted_returns(np.array([1, 2, 4, 8]), terminal, continues, 0.5)
    assert (known.tolist(), discounts.tolist()) == ([2, 2, 8, 8], [0, 0, 0.25, 0.5])


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(("v_max", "warnings"), [(20, 1), (28, 0)])
def test_c51_warns_once_if_its_range_misses_the_returns(cli, command, v_max, warnings):
    settings = [f"env.id={env('TenThrice')}", "agent.kind=c51", f"agent.v_max={v_max}"]
    result = cli(command, QUICK, *(f"--set={setting}" for setting in settings))
    output = result.output
    assert result.exit_code == 0, output
    assert output.count("returns run from 10 to 27.1") == output.count("Widen that") == warnings


PLAIN_KERAS = """
import json, sys
sys.modules["qtool"] = sys.modules["qtool_plugins"] = None
import keras, numpy as np
models = [keras.saving.load_model(path, safe_mode=True) for path in sys.argv[1:]]
print(json.dumps([m.predict(np.full((3, 4), 0.1), verbose=0)[2].tolist() for m in models]))
"""
SHORT = {"train.steps": 100, "eval.every_steps": 0, "network.hidden": [8]}


@pytest.fixture(scope="module")
def noisy_runs(tmp_path_factory):
    def run(agent):
        overrides = SHORT | {"agent": agent, "network": {"noisy": True, "dueling": True}}
        return qtool.train(
            QUICK, out=tmp_path_factory.mktemp("run"), overrides=overrides, quiet=True
        )

    return {name: run(agent).run_dir for name, agent in AGENTS.items()}


@pytest.mark.slow
def test_distributional_checkpoints_open_in_plain_keras_on_the_other_backend(noisy_runs):
    paths = [run / "last.keras" for run in noisy_runs.values()]
    other = "jax" if keras.backend.backend() == "tensorflow" else "tensorflow"
    result = python("-c", PLAIN_KERAS, *paths, KERAS_BACKEND=other)
    assert result.returncode == 0, result.stderr
    expected = [qtool.load(path).q_values(np.full(4, 0.1)) for path in paths]
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The run ends before")
def test_a_warm_start_keeps_the_atoms_and_the_noise_weights(cli, noisy_runs):
    def start(*settings):
        sets = (f"--set={s}" for s in ("train.steps=50", *settings))
        return cli("train", parent / "recipe.toml", "--init-from", parent, *sets)

    parent = noisy_runs["c51"]
    same_network = start("agent.double=true", "seed=4")
    assert (same_network.exit_code, "differs from" in same_network.stderr) == (0, False)
    np.testing.assert_array_equal(weights("runs/recipe/last.keras"), weights(parent / "last.keras"))
    assert "in agent.v_max. The weights fit" in start("agent.v_max=50").stderr
    assert "differs in agent.atoms" in start("agent.atoms=5").stderr
