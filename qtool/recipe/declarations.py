"""Lists the keys that a recipe can have, for the schema, shell completion and the manual."""

from qtool.plugin import Options, registry
from qtool.recipe.kinds import OPTIMIZERS, SLOTS, TABLES, optimizer_options
from qtool.recipe.tables import EvalTable, TrainTable

CORE: dict[str, type[Options]] = {
    **{name: slot.core for name, slot in SLOTS.items()},
    "train": TrainTable,
    "eval": EvalTable,
}
"""The keys that qtool itself declares, by table."""


def kinds_of(table: str) -> dict[str, type[Options]]:
    """Return the options of each installed `kind` of a table."""
    if table == "optimizer":
        return {name.lower(): optimizer_options(name) for name in OPTIMIZERS}
    return {e.kind: e.options for e in registry.installed() if TABLES[e.category] == table}
