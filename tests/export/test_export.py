"""Exported files, run by onnxruntime alone, against the agent that `qtool.load` gives."""

import json
import os
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path

import gymnasium
import keras
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import qtool
from qtool.plugin import registry
from tests.helpers import OWN_PARTS, QUICK, python

SLOW = pytest.mark.slow
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
OBSERVATIONS = {
    "number": spaces.Discrete(5, start=-2),
    "numbers": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]]),
    "bits": spaces.MultiBinary([2, 3]),
    "scalar": spaces.Box(-3, 5, ()),
    "vector": spaces.Box(np.float32([-1, -np.inf, 0]), np.float32([4, np.inf, 1])),
    "picture": PICTURE,
    "planes": spaces.Box(-1, 1, (2, 8, 8)),
    "board": spaces.Box(0, 2, (4, 4), np.int64),
    "flat board": spaces.Box(0, 2, (16,), np.int64),
    "board of categories": spaces.MultiDiscrete(np.full((4, 4), 3)),
    "remembered": spaces.Dict(hidden_state=spaces.Discrete(3), previous_reward=spaces.Discrete(2)),
    "tuple": spaces.Tuple([spaces.Discrete(k) for k in range(2, 14)]),
    "dict": spaces.Dict(
        {
            "eye": PICTURE,
            "action": spaces.Discrete(3),
            "é /x": spaces.Dict(v=spaces.Box(0, 9, (2,))),
        }
    ),
}
ACTIONS = {
    "from 3": spaces.Discrete(4, start=3),
    "pairs": spaces.MultiDiscrete([2, 3], start=[-1, 1]),
    "bits": spaces.MultiBinary(2),
    "torque": spaces.Box(-2, 2, (1,)),
    "torques": spaces.Box(np.float32([[-1, 0], [2, 5]]), np.float32([[1, 9], [3, 6]])),
    "mixed": spaces.Dict(
        gear=spaces.Discrete(3, start=1),
        rest=spaces.Tuple([spaces.Box(0, 1, (2,), np.float64), spaces.MultiDiscrete([2, 6])]),
    ),
}
NETWORKS = [e.name for e in registry.installed() if e.category == "networks"]
AGENTS = [e.name for e in registry.installed() if e.category == "agents"]
ALL_OPTIONS = {"dueling": True, "noisy": True, "layer_norm": True, "activation": "gelu"}

pytestmark = pytest.mark.filterwarnings("ignore:The discounted returns")
is_on_tensorflow = os.environ["KERAS_BACKEND"] == "tensorflow"
in_process = pytest.mark.skipif(not is_on_tensorflow, reason="TensorFlow converts")


class Anything(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return (
            self.observation_space.sample(),
            float(np.sum(keras.tree.flatten(action)[0])),
            False,
            False,
            {},
        )


def train(observations="vector", actions="from 3", **tables):
    kwargs = {"observations": observations, "actions": actions}
    overrides = {"env.id": f"{__file__}:Anything", "env.kwargs": kwargs, "eval.every_steps": 0}
    overrides |= {"train": {"steps": 40, "warmup_steps": 8, "updates": 1, "batch_size": 4}}
    qtool.train(QUICK, out="run", overrides=overrides | tables, quiet=True)


def check_against_the_agent(observations="vector", tolerance=1e-4):
    """Builds the inputs from the metadata alone, as another program would."""
    session, agent = onnxruntime.InferenceSession("agent.onnx"), qtool.load("run")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    space, rng = OBSERVATIONS[observations], np.random.default_rng(0)
    space.seed(1)
    seen = [space.sample() for _ in range(6)]
    masks = rng.permuted(np.tile(np.arange(len(about["actions"])) < 2, (6, 1)), axis=1)
    expected = [(agent.q_values(o), agent.act(o, m)) for o, m in zip(seen, masks, strict=True)]

    def frames(port, step):
        def leaf(observation):
            for key in port["path"]:
                observation = observation[key]
            return observation

        stack = [leaf(seen[max(step - back, 0)]) for back in range(about["history"])[::-1]]
        return stack if about["history"] > 1 else stack[0]

    inputs = {
        port["name"]: np.array([frames(port, step) for step in range(6)], port["dtype"])
        if "path" in port
        else masks
        for port in about["inputs"]
    }
    *chosen, q_values = session.run([port["name"] for port in about["outputs"]], inputs)
    right = np.array([values for values, _ in expected])
    assert np.ptp(right) > 0
    assert np.abs(q_values - right).max() <= tolerance * np.abs(right).max()
    for actions in chosen:
        assert actions.tolist() == np.array([action for _, action in expected]).tolist()
    return about


def export(cli, *flags):
    result = cli("export", "run", "-o", "agent.onnx", *flags)
    assert result.exit_code == 0, result.stderr
    return result


@in_process
@pytest.mark.parametrize(
    ("observations", "actions", "tables"),
    [
        ("vector", "pairs", {"env.factored": True, "network.memory": "lstm"}),
        pytest.param("number", "from 3", {"network.memory_inputs": []}, marks=SLOW),
        pytest.param("picture", "torque", {"network.noisy": True, "agent.kind": "iqn"}, marks=SLOW),
        pytest.param("remembered", "bits", {}, marks=SLOW),
    ],
    ids=str,
)
def test_an_agent_with_memory(cli, observations, actions, tables):
    network = {"memory": "gru", "memory_units": 8, "memory_inputs": ["action", "reward"]}
    train(observations, actions, **{"network": network, "replay.sequence_steps": 4} | tables)
    export(cli, "--policy")
    session, agent = onnxruntime.InferenceSession("agent.onnx"), qtool.load("run")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert about["format"] == 2
    seen = [port for port in about["inputs"] if "path" in port]
    inputs = {
        port["name"]: np.full(
            [1, *port["shape"][1:]],
            {"previous_action": -1, "action_mask": True}.get(port["name"], 0),
            port["dtype"],
        )
        for port in about["inputs"]
    }
    for time, observation in enumerate(OBSERVATIONS[observations].sample() for _ in range(6)):
        for port in seen:
            inputs[port["name"]][0] = reduce(getitem, port["path"], observation)
        names = [port["name"] for port in about["outputs"]]
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        expected = agent.q_values(observation, reward=-time)
        assert outputs["q_values"][0] == pytest.approx(expected, abs=1e-4)
        assert outputs["action"][0] == pytest.approx(agent.act(observation, reward=-time))
        for name in inputs.keys() - [port["name"] for port in seen] - {"action_mask"}:
            rewards = np.float32([-time - 1])
            inputs[name] = rewards if "reward" in name else outputs[f"next_{name.rstrip('_')}"]


@in_process
@pytest.mark.parametrize(
    ("observations", "history"),
    [
        pytest.param(*case, marks=() if case in [("dict", 2), ("numbers", 1)] else SLOW)
        for case in product(OBSERVATIONS, (1, 2))
    ],
)
def test_every_kind_of_observation(cli, observations, history):
    train(
        observations, "pairs", **{"env.history": history, "network.normalize_inputs": history > 1}
    )
    export(cli, "--policy")
    about = check_against_the_agent(observations)
    action = "action_" if observations == "dict" else "action"  # that Dict has a key "action"
    assert [port["name"] for port in about["outputs"]] == [action, "q_values"]
    assert about["actions"] == [[-1, 1], [-1, 2], [-1, 3], [0, 1], [0, 2], [0, 3]]


@SLOW
@in_process
@pytest.mark.parametrize("board", [name for name in OBSERVATIONS if "board" in name])
@pytest.mark.parametrize(("kind", "history"), [("board", 1), ("board", 2), ("mlp", 1)])
def test_a_board_of_codes(cli, board, kind, history):
    network = {"kind": kind, "codes": {"observation": [0, 1, 2]}, "normalize_values": True}
    train(board, network=network, **{"env.history": history})
    export(cli, "--policy")
    check_against_the_agent(board)


@in_process
@pytest.mark.parametrize(
    ("network", "agent", "with_options"),
    [
        pytest.param(*case, marks=() if case in [("cnn", "iqn", 1), ("mlp", "c51", 1)] else SLOW)
        for case in product(NETWORKS, AGENTS, (0, 1))
    ],
)
def test_every_network_and_head(cli, network, agent, with_options):
    known = registry.find("networks", network).options.model_fields
    options = {key: value for key, value in ALL_OPTIONS.items() if key in known and with_options}
    options["center_pictures"] = bool(with_options)
    train("picture", network={"kind": network, **options}, agent={"kind": agent})
    export(cli)
    about = check_against_the_agent("picture", tolerance=1e-3)
    assert (about["actions"], about["history"]) == ([3, 4, 5, 6], 1)
    assert about["outputs"] == [{"name": "q_values", "dtype": "float32", "shape": ["batch", 4]}]


@in_process
@SLOW
@pytest.mark.parametrize(
    "activation", ["leaky_relu", "elu", "selu", "silu", "tanh", "sigmoid", "softplus", "linear"]
)
def test_every_activation(cli, activation):
    train(actions="bits", network={"activation": activation})
    export(cli, "--policy")
    about = check_against_the_agent()
    assert [port["name"] for port in about["outputs"]] == ["action", "q_values"]


@in_process
@pytest.mark.parametrize(
    ("actions", "factored", "names"),
    [
        ("mixed", True, ["action.gear", "action.rest.0", "action.rest.1"]),
        pytest.param("mixed", False, ["action.gear", "action.rest.0", "action.rest.1"], marks=SLOW),
        pytest.param("torque", False, ["action"], marks=SLOW),
        pytest.param("torques", True, ["action"], marks=SLOW),
    ],
)
def test_actions_come_in_the_environments_units(cli, actions, factored, names):
    train(actions=actions, **{"env.factored": factored, "network.active_bins": 4})
    export(cli, "--policy")
    session, agent = onnxruntime.InferenceSession("agent.onnx"), qtool.load("run")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert [port["name"] for port in about["outputs"]] == [*names, "q_values"]
    assert (about["format"], about["factored"]) == (2, factored)
    rng = np.random.default_rng(0)
    inputs = {"observation": rng.uniform(-4, 4, (30, 3)).astype(np.float32)}
    if actions == "mixed":
        assert about["action_parts"][0] == {"path": ["gear"], "shape": [], "choices": [[1, 2, 3]]}
        inputs["action_mask"] = rng.random((30, about["outputs"][-1]["shape"][1])) < 0.7
        inputs["action_mask"][:, [0, 3, 8, 13, 15]] = True
    expected = keras.tree.flatten(agent.act(*inputs.values()))
    for given, right in zip(session.run(names, inputs), expected, strict=True):
        assert (given.dtype, given.tolist()) == (right.dtype, right.tolist())


@in_process
def test_mixed_precision_is_exported_in_float32(cli):
    train(network={"mixed_precision": True})
    export(cli)
    check_against_the_agent(tolerance=0.05)


@in_process
def test_own_layers_need_trust_and_wrappers_a_warning(cli):
    wrappers = [{"id": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": 0}}]
    train(network={"kind": f"{OWN_PARTS}:with_its_own_layer"}, **{"env.wrappers": wrappers})
    refused = python("-m", "qtool", "export", "run", "-o", "agent.onnx")
    assert (refused.returncode, "--trust" in refused.stderr) == (2, True)
    assert "the wrapper ClipReward" in export(cli, "--trust").stderr
    assert check_against_the_agent()["preprocessing"] == ["the wrapper ClipReward"]


@in_process
def test_what_cannot_be_converted_leaves_the_old_file(cli):
    Path("net.py").write_text(
        "import keras\ndef build(x): return keras.ops.arctan(keras.ops.erfinv(x / 99))"
    )
    Path("agent.onnx").write_text("old")
    train(network={"kind": f"{Path('net.py').resolve()}:build"})
    result = cli("export", "run", "-o", "agent.onnx")
    assert (result.exit_code, "cannot be converted" in result.stderr) == (2, True)
    assert Path("agent.onnx").read_text() == "old"


@pytest.mark.skipif(is_on_tensorflow, reason="of a checkpoint from another backend")
def test_a_checkpoint_from_another_backend_is_converted_quietly():
    train()
    result = python("-m", "qtool", "export", "run", "-o", "agent.onnx", "--policy", "--json")
    assert [port["name"] for port in json.loads(result.stdout)["outputs"]] == ["action", "q_values"]
    assert result.stderr.startswith("Wrote agent.onnx")
    check_against_the_agent()


@pytest.mark.parametrize(
    ("out", "message"), [("best.keras", "must end in .onnx"), ("no/a.onnx", "folder that exists")]
)
def test_a_wrong_place_is_refused(cli, out, message):
    result = cli("export", Path(__file__).parents[1] / "promises/format-1/run", "-o", out)
    assert (result.exit_code, message in result.stderr) == (2, True)
