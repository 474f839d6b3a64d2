"""Vector environments in plain NumPy, as users write them."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Ladders(VectorEnv):
    """From rung 0 or 1, every step climbs a rung and pays its number. Action 1 ends on rung 2.

    Rung 3 is the top, where a step pays 3 and stays. It reuses its arrays.
    """

    single_observation_space = spaces.Discrete(4)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, mode="next_step", declared=None, max_episode_steps=4, fault=""):
        self.num_envs, self.mode, self.limit, self.fault = num_envs, mode, max_episode_steps, fault
        declared = mode if declared is None else declared
        self.metadata = {"autoreset_mode": AutoresetMode[declared.upper()]} if declared else {}
        self.rungs, self.ages = np.zeros((2, num_envs), int)
        self.ended = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        everything = np.ones(self.num_envs, bool)
        mask = (options or {}).get("reset_mask", everything)
        self._restart(everything if self.fault == "resets all" else mask)
        return self.rungs, {}

    def _restart(self, mask):
        self.rungs[mask], self.ages[mask] = self.np_random.integers(2, size=mask.sum()), 0
        self.ended[mask] = False

    def step(self, actions):
        resetting = self.ended.copy() if self.mode == "next_step" else np.zeros_like(self.ended)
        terminated = (self.rungs == 2) & (actions == 1) & ~resetting
        self.rungs[:] = np.minimum(self.rungs + 1, 3)
        self.ages += 1
        truncated = (self.ages >= self.limit) & ~resetting
        rewards = self.rungs * ~resetting
        self._restart(resetting)
        self.ended[:] = terminated | truncated
        info = {
            "age": self.ages.copy() if self.mode == "same_step" else self.ages,
            "is_success": terminated,
            "_is_success": terminated,
        }
        if self.fault == "junk at the end":
            self.rungs[terminated] = 99
        if self.mode == "same_step":
            if self.fault != "no final":
                info["final_obs"] = self.rungs.copy()
            self._restart(self.ended.copy())
        if self.fault == "beyond":
            self.rungs[-1] = 7
        observations = self.rungs[1:] if self.fault == "short" else self.rungs
        return observations, rewards, terminated, truncated, info


def fixed_size(num_envs):
    return Ladders(3)


def without_a_size():
    return Ladders(3)


def without_a_limit(num_envs):
    return Ladders(num_envs)


def in_processes(num_envs):
    options = {"vectorization_mode": "async", "vector_kwargs": {"context": "spawn"}}
    return gymnasium.make_vec("Taxi-v4", num_envs, max_episode_steps=9, **options)


def pooled(num_envs):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs)


def looped(num_envs, make, mode="next_step"):
    makers = [lambda: gymnasium.wrappers.TimeLimit(globals()[make](), 5)] * num_envs
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode.upper()])


class Parts(gymnasium.Env):
    """Shows the action that it was given. Its mask is in the observation."""

    action_space = spaces.Dict(
        gear=spaces.Discrete(2, start=-1),
        pair=spaces.Tuple([spaces.MultiDiscrete([2, 2]), spaces.Discrete(2)]),
    )
    observation_space = spaces.Dict(
        seen=spaces.Box(-1, 1, (4,)), action_mask=spaces.MultiBinary(16)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe([0] * 4), {}

    def step(self, action):
        seen = [action["gear"], *action["pair"][0], action["pair"][1]]
        return self._observe(seen), 1.0, self.np_random.random() < 0.2, False, {}

    def _observe(self, seen):
        mask = np.int8(self.np_random.permutation(16) < 9)
        return {"seen": np.float32(seen), "action_mask": mask}


class MaskByMethod(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(3), spaces.MultiDiscrete([3, 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.banned = int(self.np_random.integers(3))
        return self.banned, {}

    def step(self, action):
        assert action[0] != self.banned
        return self.reset()[0], 1.0, False, False, {}

    def action_masks(self):
        return np.append(np.arange(3) != self.banned, [True, True])


class OneByDefault(Ladders):
    observation_space, action_space = spaces.MultiDiscrete([4]), spaces.MultiDiscrete([2])

    def __init__(self, num_envs=1, seed=3):
        super().__init__(num_envs)
        self.layout = seed


class Arrives(gymnasium.Env):
    """Its dict of masks is not in the order of its actions, and `is_success` is NumPy's."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict({"move": spaces.Discrete(3), "attack": spaces.Discrete(2)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {"action_mask": {"move": np.array([0, 1, 1]), "attack": np.array([1, 0])}}

    def step(self, action):
        assert action["move"] > 0 == action["attack"]
        info = self.reset()[1] | {"is_success": np.int64(action["move"]) == 2}
        return 1, -1.0, True, False, info
