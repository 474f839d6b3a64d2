import keras
import numpy as np
import pytest

import qtool
from qtool.learner.encoder import _one_hot_codes
from tests.helpers import QUICK, env

SNAKE = f"{QUICK.parents[1]}/benchmarks/untuned/environments.py:Snake"


def test_each_code_but_the_first_has_a_flag_and_other_numbers_are_mixed():
    numbers = keras.Input((6,))
    model = keras.Model(numbers, _one_hot_codes(numbers, [2, -1, 8]))
    flags = model.predict_on_batch(np.float32([[2, -1, 8, 5, -9, 99]]))
    assert model.output.shape[1:] == (6, 2)
    assert flags[0] == pytest.approx(np.array([[0, 0], [1, 0], [0, 1], [0, 0.5], [1, 0], [0, 1]]))


@pytest.mark.parametrize(("convolve", "history"), [(False, 1), (True, 1), (True, 2)])
def test_the_checkpoint_takes_the_raw_board(convolve, history):
    network = {
        "codes": {"observation": [0, 1, 2, 3]},
        "convolve": convolve,
        "normalize_values": True,
    }
    overrides = {"env": {"id": SNAKE, "history": history}, "network": network}
    run = qtool.train(QUICK, overrides=overrides, quiet=True)
    board = np.random.default_rng(0).integers(4, size=(6, 6))
    stack = np.float32([[board] * history if history > 1 else board])
    expected = keras.saving.load_model(run.run_dir / "best.keras").predict_on_batch(stack)[0]
    assert qtool.load(run.run_dir).q_values(board) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("env_id", "codes", "words"),
    [
        (SNAKE, {"observaton": [0, 1]}, "Did you mean `observation`"),
        (SNAKE, {"observation": [0, 1, 0]}, "List each code once"),
        (env("Truncated"), {"observation": [0, 1]}, "need no codes"),
    ],
)
def test_wrong_codes_are_refused(env_id, codes, words):
    with pytest.raises(qtool.InputError, match=words):
        qtool.train(QUICK, overrides={"env.id": env_id, "network.codes": codes})


def test_chosen_codes_can_be_turned_off():
    overrides = {"network.codes": False, "train.steps": 100, "eval.every_steps": 0}
    run = qtool.train(SNAKE, overrides=overrides, quiet=True)
    model = keras.saving.load_model(run.run_dir / "last.keras")
    assert not any(type(operation).__name__ == "Repeat" for operation in model.operations)


def test_convolutions_that_are_too_large_for_a_board_are_refused():
    overrides = {"env": {"id": env("Neighbours"), "kwargs": {"form": "flat"}}}
    overrides["network"] = {"kind": "cnn", "codes": {"observation": [0, 1, 2]}}
    with pytest.raises(qtool.InputError, match=r"6 wide and 6 high.*at least 10 pixels"):
        qtool.train(QUICK, overrides=overrides, quiet=True)
