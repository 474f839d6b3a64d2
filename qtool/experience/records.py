"""The records that the parts of a run hand to one another.

They take keywords only, so that a later field with a default breaks no plugin. Whoever
receives one reads its arrays and does not write to them.
"""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

State: TypeAlias = dict[str, Any]
"""What `get_state` returns: nested dicts and lists of JSON values and NumPy arrays."""


@dataclass(slots=True, kw_only=True)
class Observations:
    """Observations with any leading axes, such as [n] or [K, B]."""

    frames: dict[str, Array]
    """One array per leaf of the observation space, by the leaf's name."""
    masks: Array | None = None
    """[..., A] bool: the legal actions. None if the environment has no masks."""

    def take(self, rows: Array) -> "Observations":
        """The given rows of the first axis."""
        return Observations(
            frames={name: array[rows] for name, array in self.frames.items()},
            masks=None if self.masks is None else self.masks[rows],
        )


@dataclass(slots=True, kw_only=True)
class View:
    """The copies of an environment that are waiting for an action."""

    copies: Array
    """[n] int: which copies, each at most once."""
    observations: Observations
    first: Array
    """[n] bool: the observation begins an episode."""


@dataclass(slots=True, kw_only=True)
class Steps:
    """One step of each of n copies."""

    copies: Array
    """[n] int: which copies, each at most once."""
    first: Array
    """[n] bool: the step begins an episode, whether or not the last one was finished."""
    observations: Observations
    actions: Array
    """[n] int, from 0 to A - 1."""
    rewards: Array
    """[n] float: the true rewards, which are reported."""
    learning_rewards: Array
    """[n] float: the rewards that are learned from."""
    next_observations: Observations
    """What truly came next. At the end of an episode its final observation, never a reset's."""
    terminal: Array
    """[n] bool: nothing follows, for learning. False at a time limit."""
    episode_over: Array
    """[n] bool: the episode has ended, for whatever reason."""
    infos: list[dict[str, Any]]
    successes: Array | None = None
    """[n] bool: the step ends a successful episode. The loop fills it in; None if none does."""


@dataclass(slots=True, kw_only=True)
class Batch:
    """Samples to learn from: [K, B, ...] NumPy arrays, of which an agent sees [B, ...] tensors.

    It holds either transitions (rewards, discounts and successors) or finished targets.
    """

    observations: Observations
    actions: Array
    weights: Array | None = None
    """What each sample's loss is multiplied by; 0 for an unused row. None stands for all 1."""
    rewards: Array | None = None
    """The discounted sum of the rewards on the way to the successor."""
    discounts: Array | None = None
    """What the successor's value is multiplied by. Where it is 0, the successor is arbitrary."""
    successors: Observations | None = None
    targets: Array | None = None
    """The value that Q(observation, action) should have."""


@dataclass(slots=True, kw_only=True)
class Progress:
    """How far a run has come. Steps and episodes are summed over the copies."""

    steps: int = 0
    episodes: int = 0
    successes: int = 0
    """Successful episodes."""
    failures: int = 0
    """Terminal steps other than those that end a successful episode."""
    updates: int = 0


@dataclass(slots=True, kw_only=True)
class Episode:
    """A finished episode."""

    copy: int
    total_reward: float
    length: int
    success: bool
    info: dict[str, Any] = field(default_factory=dict)
    """The `info` of its last step."""
