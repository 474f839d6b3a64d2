"""Resolves a table's `kind` to an installed plugin, an optimizer or the user's own code."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from qtool.errors import InputError, suggest
from qtool.plugin import Network, Options, Tensor, registry
from qtool.plugin.references import anchor, import_reference, is_installed, names_a_file
from qtool.recipe import tables
from qtool.recipe.sources import Key

_MOMENTS = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}

# Listed here so that a typo is found without importing Keras. A test compares this with Keras.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "Adadelta": {"rho": 0.95, "epsilon": 1e-7},
    "Adafactor": {
        "beta_2_decay": -0.8,
        "epsilon_1": 1e-30,
        "epsilon_2": 1e-3,
        "clip_threshold": 1.0,
        "relative_step": True,
    },
    "Adagrad": {"initial_accumulator_value": 0.1, "epsilon": 1e-7},
    "Adam": {**_MOMENTS, "amsgrad": False},
    "Adamax": _MOMENTS,
    "AdamW": {**_MOMENTS, "amsgrad": False, "weight_decay": 0.004},
    "Ftrl": {
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "l1_regularization_strength": 0.0,
        "l2_regularization_strength": 0.0,
        "l2_shrinkage_regularization_strength": 0.0,
        "beta": 0.0,
    },
    "Lamb": _MOMENTS,
    "Lion": {"beta_1": 0.9, "beta_2": 0.99},
    "Muon": {
        "adam_beta_1": 0.9,
        "adam_beta_2": 0.999,
        "adam_weight_decay": 0.004,
        "adam_lr_ratio": 1.0,
        "epsilon": 1e-7,
        "weight_decay": 0.004,
        "muon_a": 3.4445,
        "muon_b": -4.775,
        "muon_c": 2.0315,
        "momentum": 0.95,
        "ns_steps": 5,
        "nesterov": True,
        "rms_rate": 0.2,
    },
    "Nadam": _MOMENTS,
    "RMSprop": {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "centered": False},
    "ScheduleFreeAdamW": {**_MOMENTS, "epsilon": 1e-8, "warmup_steps": 0},
    "SGD": {"momentum": 0.0, "nesterov": False},
}

_DECAY_RATES = {"beta_1", "beta_2", "adam_beta_1", "adam_beta_2", "rho", "momentum"}


@cache
def optimizer_options(name: str) -> type[Options]:
    fields: dict[str, Any] = {"weight_decay": (float, Field(default=0.0, ge=0))}
    for key, default in OPTIMIZERS[name].items():
        limits: dict[str, Any] = {"le": 0} if default < 0 else {"ge": 0}
        if key in _DECAY_RATES:
            limits["lt"] = 1
        fields[key] = (type(default), Field(default, **({} if type(default) is bool else limits)))
    return create_model(f"{name}Options", __base__=Options, **fields)


_OTHER_FORMS = {
    "networks": ", or a function from a Keras tensor to features",
    "environments": ". A Gymnasium environment is named by env.id instead",
}


@dataclass(frozen=True)
class Kind:
    """A plugin or an optimizer, and the options that it declares."""

    name: str
    options: type[Options]
    plugin: Any
    """The plugin's class. For one of Keras's optimizers, the name of its class."""
    provider: str | None = None
    """The package that provides the plugin. None for the user's own code and for an optimizer."""

    @property
    def is_built_in(self) -> bool:
        return self.provider == registry.BUILT_IN


@dataclass(frozen=True)
class Slot:
    """Describes a table that has a `kind`: qtool's own keys in it, and its default `kind`."""

    core: type[Options]
    default: str
    category: str | None
    """The category of plugins that the table picks from. None for the optimizer."""

    def names_code(self, kind: Any) -> bool:
        """Return whether `pick` would import a file or a module for this `kind`."""
        if self.category != "callbacks" or not isinstance(kind, str) or names_a_file(kind):
            return names_a_file(kind)
        try:
            registry.find(self.category, kind)
        except InputError:
            return _names_a_module(kind)
        return False

    def pick(self, kind: Any = None, folder: Path = Path()) -> Kind:
        """Resolve a `kind`. A "file.py:Name", which is relative to the folder, is imported."""
        kind = self.default if kind is None else kind
        if not isinstance(kind, str):
            raise InputError(f'It must be a name, such as "{self.default.rpartition(":")[2]}".')
        if kind.endswith(".py"):
            raise InputError(f'It must also name what to use from the file: "{kind}:Name".')
        if self.names_code(kind):
            return _import_kind(anchor(kind, folder), self.category)
        if self.category is None:
            names = {name.lower(): name for name in OPTIMIZERS}
            if (name := names.get(kind.lower().replace("_", ""))) is None:
                raise InputError(f"Keras has no optimizer `{kind}`. {suggest(kind, names)}")
            return Kind(name.lower(), optimizer_options(name), name)
        entry = registry.find(self.category, kind)
        return Kind(entry.stored_kind, entry.options, entry.plugin, entry.provider)


SLOTS = {
    "env": Slot(tables.EnvTable, "qtool:gymnasium", "environments"),
    "network": Slot(tables.NetworkTable, "qtool:mlp", "networks"),
    "replay": Slot(tables.ReplayTable, "qtool:uniform", "replay"),
    "exploration": Slot(Options, "qtool:linear", "exploration"),
    "agent": Slot(tables.AgentTable, "qtool:dqn", "agents"),
    "optimizer": Slot(tables.OptimizerTable, "adam", None),
}
TABLES = {s.category: name for name, s in SLOTS.items() if s.category} | {"callbacks": "callbacks"}
"""The name of the table for each category of plugins."""


def slot_at(key: Key) -> Slot:
    """Describe the table at a key such as ("agent",). A callback's name is its default `kind`."""
    return Slot(Options, str(key[-1]), "callbacks") if key[0] == "callbacks" else SLOTS[str(key[0])]


def without_our_name(kind: Any) -> Any:
    """Remove the prefix "qtool:", which a `kind` needs only if another package shares its name."""
    return kind.removeprefix(f"{registry.BUILT_IN}:") if isinstance(kind, str) else kind


def _names_a_module(kind: str) -> bool:
    """Return whether `kind` is a "module:Name", which a class becomes in a recipe from Python."""
    module = kind.rpartition(":")[0]
    package = module.partition(".")[0]
    return package in sys.modules or (package.isidentifier() and is_installed(package))


def _import_kind(reference: str, category: str | None) -> Kind:
    """Import the user's own plugin or optimizer, and check that it has the right base class."""
    found = import_reference(reference)
    if category is None:
        keras = sys.modules.get("keras")  # an optimizer's file has imported it
        if not (keras and inspect.isclass(found) and issubclass(found, keras.optimizers.Optimizer)):
            raise InputError("It must name a subclass of `keras.optimizers.Optimizer`.")
        options = registry.options_from_signature(found, without=("learning_rate", "name"))
        return Kind(reference, options, found)
    contract: Any = registry.CONTRACTS[category]
    if contract is Network and inspect.isfunction(found):
        found = _network_from_function(found)
    if not (isinstance(found, type) and issubclass(found, contract)):
        base, others = f"qtool.plugin.{contract.__name__}", _OTHER_FORMS.get(category, "")
        raise InputError(f"It must name a subclass of `{base}`{others}.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"`{found.__name__}` must define {' and '.join(missing)}.")
    options = registry.options_of(found)
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise InputError("Its `Options` must be a subclass of `qtool.plugin.Options`.")
    return Kind(reference, options, found)


def _network_from_function(build: Callable[..., Tensor]) -> type[Network]:
    first, *_ = [*inspect.signature(build).parameters, None]
    if first is None:
        raise InputError("The function must take a Keras tensor, and return features made of it.")

    class FromFunction(Network):
        Options = registry.options_from_signature(build, without=(first,))

        def picture(self, image: Tensor) -> Tensor:
            is_alone = len(self.setup.spaces.leaves) == 1
            return image if is_alone else super().picture(image)

        def body(self, encoded: Tensor) -> Tensor:
            return build(encoded, **dict(self.options))

    return FromFunction
