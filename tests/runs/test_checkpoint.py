import json
import re
import zipfile

import keras
import numpy as np
import pytest

import qtool
from qtool.backend import BACKENDS, is_installed
from qtool.runs.atomic import replacing
from tests.envs import Composed
from tests.helpers import QUICK, env, python

WITHOUT_QTOOL = """
import json, sys
sys.modules["qtool"] = sys.modules["qtool_plugins"] = None
import keras, numpy as np
def q_values(path, inputs):
    return keras.saving.load_model(path, safe_mode=True).predict(inputs, verbose=0).tolist()
named = {name: np.array(value) for name, value in json.loads(sys.argv[3]).items()}
values = q_values(sys.argv[1], np.arange(16)), q_values(sys.argv[2], named)
print(json.dumps([keras.backend.backend(), *values]))
"""


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    overrides = {"env.id": "FrozenLake-v1"}
    run = qtool.train(QUICK, overrides=overrides, out=tmp_path_factory.mktemp("lake"), quiet=True)
    return run.run_dir / "best.keras"


@pytest.mark.every_backend
@pytest.mark.parametrize("places_on", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_checkpoint_opens_in_plain_keras_on_another_backend_without_qtool(lake, places_on):
    installed = list(filter(is_installed, BACKENDS))
    other = installed[(installed.index(keras.backend.backend()) + places_on) % len(installed)]
    network = {"layer_norm": True, "dueling": True}
    overrides = {"env.id": env("Composed"), "env.history": 2, "network": network}
    composed = qtool.train(QUICK, overrides=overrides, quiet=True).run_dir / "best.keras"
    Composed.observation_space.seed(0)
    frames = [Composed.observation_space.sample() for _ in range(2)]
    named = {key: [[frame[key] for frame in frames]] for key in ("where", "picture", "dials")}
    named |= {f"inner.{i}": [[frame["inner"][i] for frame in frames]] for i in (0, 1)}

    text = json.dumps(named, default=lambda array: array.tolist())
    result = python("-c", WITHOUT_QTOOL, lake, composed, text, KERAS_BACKEND=other)

    assert result.returncode == 0, result.stderr
    backend, lake_values, composed_values = json.loads(result.stdout)
    assert backend == other
    agent = qtool.load(lake)
    np.testing.assert_allclose(lake_values, [agent.q_values(s) for s in range(16)], atol=1e-5)
    agent = qtool.load(composed)
    assert Composed.action_space.contains(agent.act(frames[0]))
    np.testing.assert_allclose(composed_values[0], agent.q_values(frames[1]), atol=1e-4)


def test_a_checkpoint_describes_itself_and_holds_no_pickle(lake):
    with zipfile.ZipFile(lake) as archive:
        assert set(archive.namelist()) == {
            "metadata.json",
            "config.json",
            "model.weights.h5",
            "qtool.json",
        }
        stored = json.loads(archive.read("qtool.json"))
    assert stored["format"] == 1
    assert stored["recipe"]["env"]["id"] == "FrozenLake-v1"
    assert stored["versions"]["qtool"] == qtool.__version__


@pytest.mark.every_backend
def test_a_loaded_agent_gives_plain_actions_and_explains_a_wrong_observation(lake):
    agent = qtool.load(lake.parent)
    assert type(agent.act(np.int64(3))) is int
    worst = int(agent.q_values(3).argmin())
    assert agent.act(3, mask=np.arange(4) == worst) == worst
    with pytest.raises(qtool.InputError, match="from 0 to 15"):
        agent.act(16)
    with pytest.raises(qtool.InputError, match="allows no action"):
        agent.act(3, mask=[0, 0, 0, 0])


def rewritten(source, destination, **members):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for name in old.namelist():
            if (content := members.get(name.partition(".")[0], old.read(name))) is not None:
                new.writestr(name, content)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"qtool": None}, "not saved by qtool"),
        ({"qtool": '{"format": 3}'}, "newer qtool"),
        ({"qtool": "[]"}, "damaged"),
        ({"model": b"junk"}, "Keras cannot open"),
    ],
)
def test_a_file_that_is_not_right_is_explained(lake, members, words):
    rewritten(lake, "odd.keras", **members)
    with pytest.raises(qtool.InputError, match=words):
        qtool.load("odd.keras")


def test_a_file_that_is_missing_or_cut_short_is_explained(lake, tmp_path):
    with pytest.raises(qtool.InputError, match="There is no checkpoint"):
        qtool.load("cut.keras")
    (tmp_path / "cut.keras").write_bytes(lake.read_bytes()[:5000])
    with pytest.raises(qtool.InputError, match="cut short"):
        qtool.load("cut.keras")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail_halfway():
        with replacing(path) as partial:
            partial.write_text("half")
            raise OSError("disk full")

    path = tmp_path / "best.keras"
    path.write_text("old")
    with pytest.raises(qtool.RunError, match="keras cannot be written: disk full"):
        fail_halfway()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("best.keras", "old")]


@pytest.mark.parametrize(("setting", "opens"), [(False, True), (True, False)])
def test_a_setting_of_a_newer_keras_is_left_out_only_if_it_is_off(lake, setting, opens):
    newer = rf'\g<0>, "magic": {json.dumps(setting)}, "magic_rate": 0.5'.encode()
    with zipfile.ZipFile(lake) as old, zipfile.ZipFile("newer.keras", "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(b'"keras_version": "3.', b'"keras_version": "4.')
            new.writestr(
                name, re.sub(rb'"use_bias": \w+', newer, content) if "json" in name else content
            )
    if opens:
        assert (qtool.load("newer.keras").q_values(3) == qtool.load(lake).q_values(3)).all()
    else:
        with pytest.raises(qtool.InputError, match="magic"):
            qtool.load("newer.keras")
