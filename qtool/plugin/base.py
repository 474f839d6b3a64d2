"""The base classes of all plugins, and what a plugin is told about its run."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

from qtool.experience.records import Array, Observations, Progress, State
from qtool.experience.recurrence import MemoryInputs
from qtool.experience.spaces import Spaces

Tensor: TypeAlias = Any
"""A Keras tensor: symbolic while a model is built, the backend's own in a loss."""

QFunction: TypeAlias = Callable[[Observations], Array]
"""Maps n observations to their unmasked Q-values [n, A], in NumPy."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The recipe's settings that matter to every plugin."""

    count: int = 1
    """The number of parallel environments."""
    history: int = 1
    """The number of stacked frames."""
    gamma: float = 0.99
    capacity: int = 100_000
    """The size of the replay buffer, in steps."""
    batch_size: int = 64
    warmup_steps: int = 1000
    every_steps: int = 16
    updates: int = 8
    """After the warm-up, this many gradient updates are made for every `every_steps` steps."""
    batches_hold: str = "transitions"
    """What the replay buffer gives: "transitions" or precomputed "targets"."""
    sequence_steps: int = 0
    """With `network.memory`, the steps that are learned from in each sample. Otherwise 0."""
    burn_in_steps: int = 0
    """The steps before those, which only bring the hidden state up to date."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    """What a metric means, and how the live table shows it."""

    help: str
    label: str = ""
    """Its label, by default its name. With `beside`, a phrase that has {} for the value."""
    format: str = ""
    """A specification for Python's `format`. The default shows about three digits."""
    beside: str = ""
    """Show it in the row of this other metric, instead of in a row of its own."""
    is_headline: bool = False
    """Also show it in the plain lines that are printed when there is no terminal."""


class Plugin:
    """A part of a run that a recipe picks by `kind`. Its docstring's first line is its help."""

    Options: ClassVar[Any] = None
    """The subclass of `qtool.plugin.Options` that declares its options, if it has any."""
    glossary: ClassVar[Mapping[str, Metric]] = {}
    """Describes its metrics, in addition to its base classes'. Others are shown by their name."""
    examples: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """Sets of options for the conformance kit to try. A dotted key sets one of another table."""
    supported_features: ClassVar[Collection[str]] = ()
    """The optional features that it has: "extras", "factored_actions", "memory",
    "two_players", "offline", "set_attributes" or "watching"."""
    required_features: ClassVar[Mapping[str, Collection[str]]] = {}
    """By table, the features that it needs from other plugins, as in {"replay": ["extras"]}.
    A recipe whose plugins do not support them is refused."""

    @classmethod
    def conflicts(cls, options: Any, plan: Plan) -> Iterable[str]:
        """Return reasons, with their fixes, to refuse a recipe with these options and this plan."""
        return ()

    def metrics(self, progress: Progress) -> dict[str, float]:
        """Return metrics to show and log. It is called at irregular times, so change nothing."""
        return {}

    def get_state(self) -> State:
        """Return everything that changes during a run. Arrays need not be copied."""
        return {}

    def set_state(self, state: State) -> None:
        """Restore what `get_state` returned, in a new object with the same options."""


def glossary_of(plugin: type[Plugin]) -> dict[str, Metric]:
    own = (vars(base).get("glossary", {}) for base in reversed(plugin.__mro__))
    return {name: metric for glossary in own for name, metric in glossary.items()}


@dataclass(frozen=True, kw_only=True)
class Setup(Plan):
    """What a network, replay, exploration or agent is told about its run."""

    spaces: Spaces
    rng: np.random.Generator
    """This plugin's own random number generator. qtool seeds, saves and restores it."""
    masked: bool = False
    """Whether observations come with masks of the legal actions."""
    memory: MemoryInputs | None = None
    """With `network.memory`, describes the arrays of `Observations.memory`."""


class Part(Plugin):
    """A plugin that is made once the environment's spaces are known."""

    def __init__(self, options: Any, setup: Setup) -> None:
        self.options = options
        self.setup = setup


@dataclass(frozen=True)
class NoiseInput:
    tensor: Tensor
    per_sample: bool


class Layered(Part):
    @classmethod
    def layer_classes(cls) -> Sequence[type]:
        """Return the plugin's subclasses of `keras.Layer`, which loading a checkpoint needs.

        Import them inside this method, so that importing the plugin does not import Keras.
        """
        return ()

    def noise(self, size: int, *, per_sample: bool = False) -> Tensor:
        """Return a model input of standard normal noise: [1, size], or per sample [B, size].

        It is drawn anew for each call in an update and for each exploring step. In evaluation
        and in the checkpoint it is 0.
        """
        import keras

        name = f"{type(self).__name__}_noise_{len(self._noise_inputs)}"
        tensor = keras.Input((size,), dtype="float32", name=name)
        self._noise_inputs.append(NoiseInput(tensor, per_sample))
        return tensor

    @cached_property
    def _noise_inputs(self) -> list[NoiseInput]:
        return []


def noise_inputs(*parts: Layered) -> list[NoiseInput]:
    return [noise for part in parts for noise in part._noise_inputs]


def overrides(plugin: Any, base: type, method: str) -> bool:
    """Return whether a plugin has its own form of a method that does nothing in its base class."""
    own, usual = (
        getattr(m, "__func__", m) for m in (getattr(plugin, method), getattr(base, method))
    )
    return own is not usual
