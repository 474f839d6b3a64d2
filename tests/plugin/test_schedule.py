import pytest

from qtool import QtoolWarning
from qtool.plugin import Progress, Schedule
from qtool.recipe.reader import read_recipe
from tests.helpers import quick_recipe


@pytest.mark.parametrize(
    ("shape", "quarter", "half"),
    [("linear", 12.25, 8.5), ("exponential", 8, 4), ("cosine", 13.8033, 8.5)],
)
def test_goes_from_start_to_end_after_its_delay(shape, quarter, half):
    schedule = Schedule(start=16, end=1, decay_steps=100, delay_steps=50, shape=shape)
    values = [schedule.at(Progress(steps=steps)) for steps in (0, 50, 75, 100, 150, 9999)]
    assert values == pytest.approx([16, 16, quarter, half, 1, 1], abs=1e-4)


def test_a_number_is_constant():
    schedule = Schedule.model_validate(0.25)
    assert [schedule.at(Progress(steps=steps)) for steps in (0, 10**9)] == [0.25, 0.25]


def test_a_decay_of_no_steps_is_a_jump():
    schedule = Schedule(start=1, end=0, decay_steps=0, delay_steps=5)
    assert [schedule.at(Progress(steps=steps)) for steps in (4, 5)] == [1, 0]


def test_points_are_joined_by_lines_and_two_at_one_step_are_a_jump():
    schedule = Schedule.model_validate([[10, 1], [20, 3], [20, 8], [40, 0]])
    values = [schedule.at(Progress(steps=steps)) for steps in (0, 10, 15, 20, 25, 40, 99)]
    assert values == [1, 1, 2, 8, 6, 0, 0]


def test_a_decay_may_count_episodes():
    schedule = Schedule(start=0.8, end=1, decay_episodes=10)
    values = [schedule.at(Progress(steps=10**6, episodes=n)) for n in (0, 5, 20)]
    assert values == pytest.approx([0.8, 0.9, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kinds", "key"),
    [
        ({}, "optimizer.learning_rate"),
        ({}, "optimizer.learning_rate.points"),
        ({}, "exploration.points"),
        ({"exploration.kind": "ez_greedy"}, "exploration.points"),
        ({"exploration.kind": "boltzmann"}, "exploration.temperature"),
        ({"replay.kind": "prioritized"}, "replay.beta"),
        ({"replay.kind": "lambda_cache"}, "replay.priority"),
    ],
)
def test_points_work_wherever_a_schedule_is_taken_and_survive_the_resolved_recipe(
    kinds, key, write_recipe
):
    recipe = quick_recipe(kinds | {key: [[0, 0.5], ["50%", 0.1]]})
    name, option = key.split(".")[:2]
    choice = getattr(recipe, name)
    holder = choice.core if name == "optimizer" else choice.options
    schedule = holder if option == "points" else getattr(holder, option)
    assert schedule.at(Progress(steps=100)) == pytest.approx(0.3)
    assert read_recipe(write_recipe(recipe.to_toml())) == recipe


def test_keys_that_points_replace_are_named():
    with pytest.warns(QtoolWarning, match="`points` does not use start, decay_steps"):
        recipe = quick_recipe(
            {"exploration": {"start": 1, "decay_steps": 5, "points": [[0, 0.25]]}}
        )
    assert recipe.exploration.options.at(Progress()) == 0.25
