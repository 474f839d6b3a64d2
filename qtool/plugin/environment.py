"""The base class of environment plugins."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from qtool.errors import InputError
from qtool.experience.records import Array, Steps, View
from qtool.experience.spaces import Spaces
from qtool.plugin.base import Plugin


@dataclass(frozen=True, kw_only=True)
class EnvironmentSetup:
    """What an environment is told about its run."""

    count: int = 1
    """The number of parallel environments to make."""
    render_mode: str | None = None
    """How to render the first environment: "human" in a window, "rgb_array" through `render`."""
    purpose: str = "training"
    """What it is for: "training", "evaluation", or "play", where a person takes one side of a game
    and the environment must leave both sides' moves to its caller. With the feature "watching"
    it may also be "watching": a person plays directly, so `step` ignores the actions that it is
    given, and returns the person's in `Steps.actions`."""


class OtherKind(InputError):
    """An environment plugin was given another kind's environment. `qtool init` takes that kind."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class Environment(Plugin, ABC):
    """N parallel environments ("copies") of one task, stepped together.

    environment.reset(seeds)
    while playing:
        view = environment.observe(copies)
        steps = environment.step(actions_for(view))
    environment.close()
    """

    is_real_time: ClassVar[bool] = False
    """Whether it keeps running between steps, as a desktop game does. qtool then learns and saves
    in the background, and evaluates only after training. Such a plugin has no action masks, starts
    nothing until `observe`, and must answer `close`, `get_state` and `metrics` after `close`."""
    spaces: Spaces
    """Set by the constructor."""
    max_episode_steps: int | None = None
    """The longest that an episode can be, if that is known. Otherwise evaluations set a cap."""
    solved_return: float | None = None
    """The mean return at which the task counts as solved, if it has one."""
    grid_shape: tuple[int, int] | None = None
    """Rows and columns, if a Discrete observation numbers the cells of a grid row by row."""
    frames_per_second: float = 30
    """The frame rate of a video, which has one frame per step."""
    opponent_description: str | None = None
    """In a game of two players, who plays the other side, in words. An evaluation then gives its
    seeds in pairs, 2k and 2k + 1, which should mean the same opening from the two seats."""
    faster_kind: str | None = None
    """Another kind that may run the same task faster from the same options. `qtool init` takes it
    if its spaces are the same, and if it is faster."""

    @classmethod
    def task_name(cls, table: Mapping[str, Any]) -> str:
        """Name the task of a stored [env] table. Only runs of the same name are compared."""
        return str(table.get("id", table.get("kind")))

    @classmethod
    def most_copies(cls, options: Any) -> int | None:
        """Return the most parallel environments that can run. A higher `env.count` is lowered."""
        return None

    @classmethod
    def may_share_state(cls, options: Any) -> bool:
        """Return whether qtool should test that two instances can exist and are independent."""
        return False

    @classmethod
    def risks(cls, options: Any) -> list[str]:
        """List what these options would import, start or press, so that `eval` can ask first."""
        return []

    @classmethod
    def preprocessing(cls, options: Any) -> list[str]:
        """List the preprocessing that happens outside the network, such as "turning grey".

        A program that uses the network must do it too, and `qtool export` says so.
        """
        return []

    def __init__(self, options: Any, setup: EnvironmentSetup) -> None:
        self.options = options
        self.setup = setup

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> None:
        """Abandon unfinished episodes. Each environment's next episode begins from its seed."""

    @abstractmethod
    def observe(self, copies: Array) -> View:
        """Observe those of these environments that await an action. Only in real time can none.

        One whose episode is over begins the next one here. Observing twice changes nothing.
        """

    @abstractmethod
    def step(self, actions: Array) -> Steps:
        """Apply an action to each environment of the last view, and return the finished steps.

        One that is busy, such as a game that is restarting, is left out until it is ready. In real
        time, return as soon as any step is finished, and within a second even if none is.
        """

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set attributes of each parallel environment, from its next episode on.

        Called only if `supported_features` has "set_attributes". The values belong in `get_state`.
        """
        raise NotImplementedError

    def suggested_options(self) -> dict[str, Any]:
        """Return options for `qtool init` to write. It asks after the first `observe`."""
        return {}

    def render(self) -> Array | None:
        """Return the first environment's image as [height, width, 3] uint8, if it has one."""
        return None

    def as_text(self) -> str:
        """Return the first environment's position, for a person who plays a game of two players."""
        raise NotImplementedError

    def as_gymnasium(self) -> Any:
        """Return the first environment, if it is Gymnasium's, with any mask in `info`.

        `qtool record` then stores its own observations and actions, and not qtool's form of them.
        """
        return None

    def close(self) -> None:
        """Release windows, processes and files."""
