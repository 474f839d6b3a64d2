"""`set_attributes` of the `gymnasium` kind, which a curriculum uses."""

import enum
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from qtool import InputError
from qtool.plugin import EnvironmentSetup
from qtool.runs.state_store import StateStore
from qtool_plugins.environments.gymnasium import Gymnasium

pytestmark = pytest.mark.filterwarnings("error::qtool.QtoolWarning")
BOTH = np.arange(2)


class Levels(gymnasium.Env):
    """Shows its level and a random number. A step pays the level, and uses up a prize."""

    observation_space = spaces.Box(0, 100, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.level, self.prizes, self.anything, self.resets = 1, [], None, 0

    @property
    def area(self):
        return self.level**2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.resets = 0, self.resets + 1
        return self.observe(), {}

    def step(self, action):
        self.t, self.goal = self.t + 1, getattr(self, "goal", 0)
        reward = self.level + self.goal + (self.prizes.pop() if self.prizes else 0)
        return self.observe(), reward, self.t == 3 or action == 1, False, {}

    def observe(self):
        return np.float32([self.level, self.np_random.random()])


class OldLevels:
    observation_space, action_space, level = spaces.Discrete(1), spaces.Discrete(2), 1

    def reset(self):
        return 0

    def step(self, action):
        return 0, self.level, True, {}


class OldWrapper:
    """Like old Gym's wrappers, it forwards reading an attribute but not setting one."""

    def __init__(self):
        self.env = OldLevels()

    def __getattr__(self, name):
        return getattr(self.env, name)


class Bonus(gymnasium.RewardWrapper):
    bonus = 0

    def reward(self, reward):
        return reward + self.bonus


def make(name="Levels", **options):
    options = Gymnasium.Options(id=name if "-" in name else f"{__file__}:{name}", **options)
    environment = Gymnasium(options, EnvironmentSetup(count=2))
    environment.reset([1, 2])
    return environment


def bases(environment):
    return [env.env.unwrapped for env in environment._envs]


def shown(environment):
    return environment.observe(BOTH).observations.frames["observation"]


def play(environment, steps, actions=(0, 0)):
    """The rewards, and all that was seen."""
    rewards, seen = [], []
    for _ in range(steps):
        seen.append(shown(environment).tolist())
        rewards.append(environment.step(np.array(actions)).rewards.tolist())
    return rewards, seen


def restored(environment, into):
    store = StateStore(Path("state"))
    store.save(environment.get_state())
    shown(into)  # as a run does when it probes the environment
    into.set_state(store.fill(store.outline(), into.get_state()))
    return into


def test_each_environment_gets_the_values_at_its_own_next_reset():
    environment = make()
    assert "set_attributes" in environment.supported_features
    play(environment, 1, actions=(0, 1))
    environment.set_attributes({"level": 5})
    assert play(environment, 4)[0] == [[1, 5], [1, 5], [5, 5], [5, 5]]


@pytest.mark.parametrize("steps_before", [0, 3])
def test_an_episode_without_a_step_is_reset_again_with_the_same_random_numbers(steps_before):
    early, late = make(), make()
    for environment in (early, late):
        play(environment, steps_before)
    early.set_attributes({"level": 5})
    before = shown(late)
    late.set_attributes({"level": 5})
    assert shown(late).tolist() == [[5, number] for number in before[:, 1]]
    assert late.observe(BOTH).first.all()
    assert play(late, 7) == play(early, 7)


def test_values_that_are_in_force_change_nothing():
    environment, untouched = make(), make()
    for each in (environment, untouched):
        each.set_attributes({"prizes": [1.0, 2.0], "anything": np.array([np.nan])})
    for _ in range(7):
        shown(environment)
        environment.set_attributes({"level": 1, "prizes": [1.0, 2.0]})
        environment.set_attributes({"anything": np.array([np.nan])})
        assert play(environment, 1) == play(untouched, 1)
    assert [base.resets for base in bases(environment)] == [3, 3]


def test_every_episode_of_every_environment_gets_its_own_copy():
    environment, prizes = make(), [10, 20]
    environment.set_attributes({"prizes": prizes})
    prizes.append(30)
    assert play(environment, 4)[0] == [[21, 21], [11, 11], [1, 1], [21, 21]]
    assert prizes == [10, 20, 30]


@pytest.mark.parametrize("name", ["Levels", "OldLevels", "OldWrapper"])
def test_it_reaches_beneath_wrappers_and_adapters(name):
    environment = make(name, max_episode_steps=9, wrappers=[f"{__file__}:Bonus"])
    environment.set_attributes({"level": 5, "bonus": 10})
    assert play(environment, 1)[0] == [[15, 15]]


@pytest.mark.parametrize(
    ("name", "attribute", "owner"),
    [
        ("CartPole-v1", "gravity", lambda base: base),
        ("MinAtar/Breakout-v1", "sticky_action_prob", lambda base: base.game),
    ],
)
def test_it_reaches_into_registered_environments(name, attribute, owner):
    environment = make(name)
    environment.set_attributes({attribute: 0.75})
    shown(environment)
    assert [getattr(owner(base), attribute) for base in bases(environment)] == [0.75, 0.75]


def endless_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"levle": 2}, "no attribute `levle` that can be set. Did you mean `level`"),
        ({"area": 2}, "no attribute `area` that can be set"),
        ({"observe": 2}, "no attribute `observe` that can be set"),
        ({3: 2}, "no attribute `3`"),
        *(
            ({"anything": value}, "`anything` cannot be set to .* cannot be saved")
            for value in (
                {1, 2},
                {1: "a"},
                [(len,)],
                np.array([None]),
                enum.IntEnum("Mode", "easy").easy,
                endless_list(),
            )
        ),
    ],
)
def test_bad_input_is_refused_at_the_call_and_nothing_is_set(attributes, words):
    environment = make()
    with pytest.raises(InputError, match=words):
        environment.set_attributes({"level": 5} | attributes)
    assert play(environment, 4) == play(make(), 4)


def test_values_come_back_from_a_saved_state_with_their_types():
    value = {
        "plain": [1, 2.5, float("inf"), "text", True, None, 2**70],
        "$array": (1, (2, [3]), {"tuple": []}),
        "arrays": [np.int8([[1, 2]]), np.zeros(0), np.array(3.0), np.array(["a"]), np.ones(10**4)],
        "scalars": [np.float32(0.1), np.float64(0.1), np.True_],
    }
    environment = make()
    environment.set_attributes({"anything": value})
    play(environment, 1)
    resumed = restored(environment, make())
    for _ in range(2):  # the open episode's values, then those for the next
        assert [repr(base.anything) for base in bases(resumed)] == [repr(value)] * 2
        play(resumed, 3)


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("steps_after", range(5))
def test_it_resumes_exactly_after_a_change(steps_after, is_used):
    environment, into = make(), make()
    if is_used:
        into.set_attributes({"level": 9, "prizes": [50]})
        play(into, 1)
    play(environment, 1, actions=(0, 1))
    environment.set_attributes({"level": 2, "goal": 100})  # `step` creates the goal
    play(environment, 1)
    environment.set_attributes({"level": 3, "prizes": [10, 20, 30, 40]})
    play(environment, steps_after)
    resumed = restored(environment, into)
    expected = play(environment, 8)
    assert play(resumed, 8) == expected
    assert expected[0][-1][0] > 103


def test_values_that_are_set_before_the_first_episode_are_saved():
    environment = make()
    environment.set_attributes({"level": 4})
    assert play(restored(environment, make()), 1)[0] == [[4, 4]]


def test_a_run_that_sets_nothing_saves_no_attributes():
    environment = make()
    play(environment, 2)
    assert "attributes" not in repr(environment.get_state())
    assert play(restored(environment, make()), 5) == play(environment, 5)
