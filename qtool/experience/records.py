"""The records that the parts of a run pass to one another.

They take keywords only, so that adding a field with a default breaks no plugin. Treat the arrays
of a record that you receive as read-only.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

State: TypeAlias = dict[str, Any]
"""What `get_state` returns: nested dicts and lists of JSON values and NumPy arrays."""

IMITATION_WEIGHT, RETURN_SPREAD = "imitation_weight", "return_spread"
"""The extras of a batch that has demonstrations to imitate."""
SHIFT = "qtool/shift"
"""The extra that moves a sample's images: [K, B, 3], for rightwards, downwards and the stretch."""


@dataclass(slots=True, kw_only=True)
class Observations:
    """Observations with any leading axes, such as [n] or [K, B]."""

    frames: dict[str, Array]
    """One array per leaf of the observation space, by the leaf's name."""
    masks: Array | None = None
    """[..., A] bool: the legal actions. None if the environment has no action masks."""
    memory: dict[str, Array] | None = None
    """With `network.memory`, the network's other inputs by name: the hidden state from before the
    observation, and any previous action and reward."""

    def take(self, rows: Array) -> "Observations":
        """Select the given rows of the first axis."""
        return Observations(
            frames={name: array[rows] for name, array in self.frames.items()},
            masks=None if self.masks is None else self.masks[rows],
            memory=self.memory and {name: array[rows] for name, array in self.memory.items()},
        )


@dataclass(slots=True, kw_only=True)
class View:
    """The observations of the n parallel environments that are waiting for an action."""

    copies: Array
    """[n] int: the index of each of these environments. None comes twice."""
    observations: Observations
    first: Array
    """[n] bool: the observation is the first of an episode."""


@dataclass(slots=True, kw_only=True)
class Steps:
    """One transition from each of n parallel environments."""

    copies: Array
    """[n] int: the index of each of these environments. None comes twice."""
    first: Array
    """[n] bool: the step is the first of an episode, even if the previous one was abandoned."""
    observations: Observations
    actions: Array
    """[n] int, from 0 to A - 1. With factored heads [n, D]: the choice in each dimension."""
    rewards: Array
    """[n] float: the environment's own rewards, which are reported."""
    learning_rewards: Array
    """[n] float: the rewards that the agent learns from, after any scaling, clipping or bonus."""
    next_observations: Observations
    """At the end of an episode this is its final observation, never the next episode's first."""
    terminal: Array
    """[n] bool: terminated, so the next observation's value is 0. False at a time limit."""
    episode_over: Array
    """[n] bool: terminated or truncated."""
    infos: Sequence[dict[str, Any]]
    """Each step's `info`: a list, or `VectorInfos`."""
    successes: Array | None = None
    """[n] bool: the step ends a successful episode. The loop fills it in; None if none does."""
    extras: dict[str, Array] | None = None
    """Further [n, ...] arrays for the replay buffer to store, with the same names at every step."""
    changes_player: Array | None = None
    """[n] bool, in self-play: the next observation is the other player's, so its value counts
    against the player who moved. `learning_rewards` are that player's."""


@dataclass(slots=True, kw_only=True)
class Batch:
    """Samples to learn from: [K, B, ...] NumPy arrays, of which an agent sees [B, ...] tensors.

    It holds either transitions (`rewards`, `discounts` and `successors`) or precomputed `targets`.

    With `network.memory` each sample is a sequence, as `Ring.sequences` builds it. The agent still
    sees single steps: those of all the sequences together.
    """

    observations: Observations
    actions: Array
    """[K, B] int, or with factored heads [K, B, D]."""
    weights: Array | None = None
    """What each sample's loss is multiplied by; 0 for an unused row. None stands for all 1."""
    rewards: Array | None = None
    """The discounted sum of the rewards between the observation and its successor."""
    discounts: Array | None = None
    """What the successor's value is multiplied by. Where it is 0, the successor is arbitrary.
    In self-play it is negative where the successor is the other player's."""
    successors: Observations | None = None
    """The observations to bootstrap from: the next ones, or those n steps later."""
    targets: Array | None = None
    """The value that Q(observation, action) should have."""
    extras: dict[str, Array] | None = None
    """Further arrays for the agent's loss: the sampled steps' `extras`, or the replay's own."""
    first: Array | None = None
    """In sequences: whether each observation is the first of an episode."""
    lookahead: Array | None = None
    """In sequences, instead of `successors`: how many steps later each step's successor comes."""


@dataclass(slots=True, kw_only=True)
class Progress:
    """The counters of a run. Steps and episodes are summed over the parallel environments."""

    steps: int = 0
    episodes: int = 0
    successes: int = 0
    """Successful episodes."""
    failures: int = 0
    """Terminal steps other than those that end a successful episode."""
    updates: int = 0
    """Gradient updates."""
    seconds: float = field(default=0.0, compare=False)
    """The time that `train.max_minutes` counts."""


@dataclass(slots=True, kw_only=True)
class Episode:
    """A finished episode."""

    copy: int
    """The index of the parallel environment that played it."""
    total_reward: float
    """The undiscounted return, in the environment's own rewards."""
    length: int
    success: bool
    info: dict[str, Any] = field(default_factory=dict)
    """The `info` of its last step."""


@dataclass(frozen=True, kw_only=True)
class Score:
    """The results of some evaluation episodes."""

    returns: list[float]
    lengths: list[int]
    success_rate: float | None
    """None if no success is defined."""
    info: dict[str, float]
    """The mean of each number in the episodes' last `info`."""
    capped: int
    """How many of the episodes were cut off at `eval.cap_steps`."""
    cut_off: int = 0
    """How many of the episodes were cut off at `step_limit`, the `capped` ones included."""
    step_limit: int | None = None
    """The environment's time limit, or else `eval.cap_steps`."""
    games: dict[str, Any] | None = None
    """In a game of two players: the `opponent`, and the numbers of `wins`, `draws` and `losses`."""

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean(self) -> float:
        """The mean return."""
        return fmean(self.returns)

    @property
    def std(self) -> float:
        """The standard deviation of the returns, as `numpy.std` computes it."""
        return float(np.std(self.returns))

    @property
    def standard_error(self) -> float:
        """The standard error of the mean return. It is 0 for a single episode."""
        return self.std / math.sqrt(max(self.episodes - 1, 1))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval of the mean return. None for a single episode."""
        from scipy.special import stdtrit

        if self.episodes < 2:
            return None
        half_width = float(stdtrit(self.episodes - 1, 0.975)) * self.standard_error
        return self.mean - half_width, self.mean + half_width


@dataclass(frozen=True, kw_only=True)
class Evaluation(Score):
    """An evaluation during a run: one row of evaluations.csv."""

    step: int
    purpose: str
    """One of "evaluation", "confirmation" (of `eval.stop_at`) and "final"."""
    is_best: bool = False
    """The evaluated weights were saved as best.keras."""


def concatenate(parts: list[Any], axis: int = 0) -> Any:
    """Join records of one type along an axis of their arrays."""
    match first := parts[0]:
        case None:
            return None
        case np.ndarray():
            return np.concatenate(parts, axis)
        case list():
            return [item for part in parts for item in part]
        case dict():
            return {key: concatenate([part[key] for part in parts], axis) for key in first}
    names = [own.name for own in fields(first)]
    return type(first)(
        **{n: concatenate([getattr(part, n) for part in parts], axis) for n in names}
    )
