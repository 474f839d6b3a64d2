import numpy as np
import pytest
from gymnasium import spaces

from qtool.plugin import Observations, Progress, Setup, Spaces, View
from tests.helpers import quick_recipe


@pytest.mark.parametrize(
    ("table", "epsilon"),
    [
        ({"kind": "greedy"}, 0),
        ({"kind": "constant", "epsilon": 0.3}, 0.3),
        ({"kind": "linear", "start": 1, "end": 0.2, "decay_steps": 200}, 0.6),
        ({"kind": "linear", "delay_steps": 100}, 1),
    ],
)
@pytest.mark.parametrize("rows", [1, 8])
def test_actions_are_drawn_as_epsilon_says(table, epsilon, rows):
    found = Spaces.from_gymnasium(spaces.Discrete(1), spaces.Discrete(4))
    setup = Setup(spaces=found, rng=np.random.default_rng(0))
    exploration = quick_recipe({"exploration": table}).exploration.create(setup)
    seen = Observations(frames={}, masks=np.tile([True, True, True, False], (rows, 1)))
    view = View(copies=np.arange(rows), observations=seen, first=np.zeros(rows, bool))
    q_values, progress = np.tile([0.0, 1, 0, 9], (rows, 1)), Progress(steps=100)
    actions = np.ravel([exploration.act(view, lambda _: q_values, progress) for _ in range(4000)])
    expected = np.array([1, 1, 1, 0]) * epsilon / 3 + np.array([0, 1, 0, 0]) * (1 - epsilon)
    assert np.bincount(actions, minlength=4) / len(actions) == pytest.approx(expected, abs=0.025)
    assert exploration.metrics(progress) == pytest.approx({"epsilon": epsilon})
