"""All that a recipe can hold: for the schema, the shell's completion and the manual."""

from qtool.plugin import registry
from qtool.plugin.options import Options
from qtool.recipe.kinds import SLOTS
from qtool.recipe.optimizers import OPTIMIZERS, optimizer_options
from qtool.recipe.tables import EvalTable, TrainTable

CORE: dict[str, type[Options]] = {
    **{name: slot.core for name, slot in SLOTS.items()},
    "train": TrainTable,
    "eval": EvalTable,
}
"""By table, the keys that the core owns."""


def kinds_of(table: str) -> dict[str, type[Options]]:
    """The options of each `kind` that is installed."""
    if table not in SLOTS:
        return {}
    if (category := SLOTS[table].category) is None:
        return {name.lower(): optimizer_options(name) for name in OPTIMIZERS}
    return {e.kind: e.options for e in registry.installed() if e.category == category}
