from itertools import product

import keras
import numpy as np
import pytest
from gymnasium import spaces

import qtool
from qtool.experience.spaces import board_of
from qtool.plugin import Spaces
from qtool_plugins.networks import _pairs, _places
from tests.helpers import QUICK, env


def features(build, boards):
    image = keras.Input(boards.shape[1:])
    return keras.Model(image, build(image)).predict_on_batch(np.float32(boards))


@pytest.mark.parametrize("reach", [1, 3])
def test_a_pair_is_flagged_exactly_if_it_occurs_somewhere(reach):
    boards = np.random.default_rng(0).random((20, 4, 5, 3)) < 0.1
    near = product(range(-reach, reach + 1), repeat=2)
    offsets = [step for step in near if step >= (0, 0) and sum(map(abs, step)) <= reach]
    expected = np.zeros((20, 3, len(offsets), 3))
    for number, board in enumerate(boards):
        for (*here, kind), (*there, other) in product(np.argwhere(board), repeat=2):
            if (step := tuple(np.subtract(there, here))) in offsets:
                expected[number, kind, offsets.index(step), other] = 1
    found = features(lambda image: _pairs(image, reach), boards)
    np.testing.assert_array_equal(found.reshape(expected.shape), expected)


def test_the_places_of_two_kinds_and_of_a_missing_one():
    board = np.zeros((1, 5, 9, 3))
    board[0, 0, [2, 4], 0] = board[0, 3, 8, 1] = 1
    centres, edges, is_beyond = (found[0] for found in features(_places, board))
    assert centres.tolist() == [[-2, -0.5], [1, 2], [0, 0]]
    assert edges.tolist() == [[1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]
    assert np.argwhere(is_beyond).tolist() == [[1, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("shape", "board"),
    [
        ((4, 4), ((4, 4), 0)),
        ((25,), ((5, 5), 0)),
        ((2, 6, 7), ((2, 6, 7), 1)),
        ((4, 4, 16), ((4, 4, 16), 0)),
        ((3, 3), None),
        ((24,), None),
    ],
)
def test_what_counts_as_a_board(shape, board):
    found = Spaces.from_gymnasium(spaces.Box(0, 1, shape), spaces.Discrete(2))
    assert board_of(found.leaves[0]) == board


@pytest.mark.parametrize(
    ("form", "history"),
    [("box", 2), ("flat", 1), pytest.param("categories", 2, marks=pytest.mark.slow)],
)
def test_what_is_learned_in_the_top_rows_holds_in_the_bottom_ones(form, history):
    overrides = {
        "env": {"id": env("Neighbours"), "kwargs": {"form": form}, "history": history},
        "network": {"kind": "board", "codes": {"observation": [0, 1, 2]}, "hidden": [32]},
        "optimizer.learning_rate": 3e-3,
        "train.steps": 1000,
    }
    agent = qtool.load(qtool.train(QUICK, overrides=overrides, quiet=True).run_dir / "last.keras")
    for row, column, action in product((3, 4), (1, 2, 3, 4), (0, 1)):
        board = np.zeros((6, 6), np.int64)
        board[row, column], board[row, column + 2 * action - 1] = 1, 2
        agent.reset()
        assert agent.act(board.ravel() if form == "flat" else board) == action
