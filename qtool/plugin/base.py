"""What all plugins share."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from qtool.experience.records import Array, Observations, Progress, State
from qtool.experience.spaces import Spaces

Tensor: TypeAlias = Any
"""A Keras tensor: symbolic while a model is built, the backend's own in a loss."""

QFunction: TypeAlias = Callable[[Observations], Array]
"""[n] observations to their unmasked Q-values [n, A], in NumPy."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the recipe alone says of a run."""

    count: int = 1
    history: int = 1
    gamma: float = 0.99
    capacity: int = 100_000
    batch_size: int = 64
    warmup_steps: int = 1000
    every_steps: int = 16
    updates: int = 8
    batches_hold: str = "transitions"
    """What the replay gives: "transitions" or finished "targets"."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    """What a figure means, and how the live table shows it."""

    help: str
    label: str = ""
    """Left out: its name. With `beside`, a phrase that has {} for the value."""
    format: str = ""
    """As for Python's `format`. Left out: about three digits."""
    beside: str = ""
    """The figure in whose row it stands, if it has none of its own."""
    is_headline: bool = False
    """It is also in the plain lines that a log file gets."""


class Plugin:
    """A part of a run that a recipe picks by `kind`. Its docstring's first line is its help."""

    Options: ClassVar[Any] = None
    """The subclass of `qtool.plugin.Options` that declares its options, if it has any."""
    glossary: ClassVar[Mapping[str, Metric]] = {}
    """Of its metrics, beside those of its base classes. One that is left out is shown by name."""
    examples: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """Options for the conformance kit to try, in turn. A dotted key is one of another table."""
    supported_features: ClassVar[Collection[str]] = ()
    """The optional features that it provides, such as "extras" or "set_attributes"."""
    required_features: ClassVar[Mapping[str, Collection[str]]] = {}
    """By table, the features that it needs from other plugins, as in {"replay": ["extras"]}.
    A recipe whose plugins do not support them is refused."""

    @classmethod
    def conflicts(cls, options: Any, plan: Plan) -> Iterable[str]:
        """Why these options have no meaning in such a run, and the fix. The recipe is refused."""
        return ()

    def metrics(self, progress: Progress) -> dict[str, float]:
        """Current figures to show and log. The names are the same every time."""
        return {}

    def get_state(self) -> State:
        """All that changes during a run. Its arrays may be live ones: save or copy them at once."""
        return {}

    def set_state(self, state: State) -> None:
        """Continue from what `get_state` gave, in an object that was made in the same way."""


def glossary_of(plugin: type[Plugin]) -> dict[str, Metric]:
    own = (vars(base).get("glossary", {}) for base in reversed(plugin.__mro__))
    return {name: metric for glossary in own for name, metric in glossary.items()}


@dataclass(frozen=True, kw_only=True)
class Setup(Plan):
    """What a network, replay, exploration or agent is told about its run."""

    spaces: Spaces
    rng: np.random.Generator
    """This plugin's own stream. The core seeds it, saves it and restores it."""
    masked: bool = False
    """Observations come with masks of the legal actions."""


class Part(Plugin):
    """A plugin that is made once the environment's spaces are known."""

    def __init__(self, options: Any, setup: Setup) -> None:
        self.options = options
        self.setup = setup
