"""Which tables have a `kind`, and what a `kind` picks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.plugin import registry
from qtool.plugin.options import Options
from qtool.plugin.references import anchor, names_a_file
from qtool.recipe import tables
from qtool.recipe.optimizers import find_optimizer, optimizer_options
from qtool.recipe.own_kinds import load_own


@dataclass(frozen=True)
class Kind:
    """A plugin, or an optimizer, and the options that it declares."""

    name: str
    options: type[Options]
    plugin: Any
    """The plugin's class; of one of Keras's optimizers, the name of its class."""
    provider: str | None = None
    """The distribution that brought the plugin. None for a user's file, and for an optimizer."""

    @property
    def is_built_in(self) -> bool:
        return self.provider == registry.BUILT_IN


@dataclass(frozen=True)
class Slot:
    """A table of a recipe that picks its `kind`."""

    core: type[Options]
    default: str
    category: str | None
    """Of plugins. None for the optimizer."""

    def pick(self, kind: Any = None, folder: Path = Path()) -> Kind:
        """A user's file, relative to the folder, is imported."""
        kind = self.default if kind is None else kind
        if not isinstance(kind, str):
            raise InputError(f'It must be a name, such as "{self.default.rpartition(":")[2]}".')
        if kind.endswith(".py"):
            raise InputError(f'It must also name what to use from the file: "{kind}:Name".')
        if names_a_file(kind):
            reference = anchor(kind, folder)
            plugin, options = load_own(reference, self.category)
            return Kind(reference, options, plugin)
        if self.category is None:
            name = find_optimizer(kind)
            return Kind(name.lower(), optimizer_options(name), name)
        entry = registry.find(self.category, kind)
        return Kind(entry.stored_kind, entry.options, entry.plugin, entry.provider)

    def core_keys(self, kind: Kind) -> set[str]:
        """The plugin keeps a key that the core has too, so that a new core key breaks none."""
        return set(self.core.model_fields) - set(kind.options.model_fields)


def without_our_name(kind: Any) -> Any:
    """A stored `uniform` is `qtool:uniform`, which it must be called once the name is shared."""
    return kind.removeprefix(f"{registry.BUILT_IN}:") if isinstance(kind, str) else kind


SLOTS = {
    "env": Slot(tables.EnvTable, "qtool:gymnasium", "environments"),
    "network": Slot(tables.NetworkTable, "qtool:mlp", "networks"),
    "replay": Slot(tables.ReplayTable, "qtool:uniform", "replay"),
    "exploration": Slot(tables.ExplorationTable, "qtool:linear", "exploration"),
    "agent": Slot(tables.AgentTable, "qtool:dqn", "agents"),
    "optimizer": Slot(tables.OptimizerTable, "adam", None),
}
TABLES = {slot.category: name for name, slot in SLOTS.items() if slot.category}
"""By the category of their plugins."""
