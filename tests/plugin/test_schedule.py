import pytest

from qtool.plugin import Progress, Schedule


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
