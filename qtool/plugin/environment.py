"""The contract of an environment."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from qtool.experience.records import Array, Steps, View
from qtool.experience.spaces import Spaces
from qtool.plugin.base import Plugin


@dataclass(frozen=True, kw_only=True)
class EnvironmentSetup:
    """What an environment is told about its run."""

    count: int = 1
    """How many copies to make."""
    render_mode: str | None = None
    """For the first copy. "human": show it as it plays. "rgb_array": `render` will be called."""


class Environment(Plugin, ABC):
    """Copies of a task, stepped together.

    environment.reset(seeds)
    while playing:
        view = environment.observe(copies)
        steps = environment.step(actions_for(view))
    environment.close()
    """

    is_real_time: ClassVar[bool] = False
    """It goes on whether or not it is stepped. Then learning and saving are in the background,
    it is evaluated only after training, it has no masks, and it starts nothing until observed.
    It may be closed twice, and is asked for its state and its metrics after that."""
    spaces: Spaces
    """Set by the constructor."""
    max_episode_steps: int | None = None
    """The longest that an episode can be, if that is known. Else evaluation sets a cap."""
    solved_return: float | None = None
    """The mean return at which the task counts as solved, if it has one."""
    grid_shape: tuple[int, int] | None = None
    """Rows and columns, if a Discrete observation numbers the cells of a grid row by row."""
    frames_per_second: float = 30
    """Of a video, with a frame per step."""

    @classmethod
    def most_copies(cls, options: Any) -> int | None:
        """How many can run at once, if there is a limit. A higher `env.count` is lowered to it."""
        return None

    @classmethod
    def risks(cls, options: Any) -> list[str]:
        """What these options would import, start or press: a stranger's need the user's consent."""
        return []

    @classmethod
    def preprocessing(cls, options: Any) -> list[str]:
        """What is done between the task itself and the network, such as "turning grey".

        A program that uses the network must do it too, and `qtool export` says so.
        """
        return []

    def __init__(self, options: Any, setup: EnvironmentSetup) -> None:
        self.options = options
        self.setup = setup

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> None:
        """Drop any open episodes. Each copy's next one begins from its seed."""

    @abstractmethod
    def observe(self, copies: Array) -> View:
        """Those of the copies that wait for an action: at least one, unless in real time.

        A copy whose episode is over begins the next one here. Observing twice changes nothing.
        """

    @abstractmethod
    def step(self, actions: Array) -> Steps:
        """Give the copies of the last view their actions; return the steps that are finished.

        A copy that is busy, such as a game that is restarting, is left out until it is ready. In
        real time this returns as soon as any copy has news, and within a second even with none.
        """

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set attributes of each parallel environment, from its next episode on.

        Called only if `supported_features` has "set_attributes". The values belong in `get_state`.
        """
        raise NotImplementedError

    def render(self) -> Array | None:
        """The first copy's picture, [height, width, 3] uint8, if it has one."""
        return None

    def close(self) -> None:
        """Let go of windows, processes and files."""
