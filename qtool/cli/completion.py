"""What the shell offers at a Tab. No recipe is read, as that may run the user's code."""

import warnings
from glob import escape, glob
from os.path import expanduser

from qtool.plugin.options import Options, describe
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.inline import inline_toml
from qtool.recipe.sources import shipped_recipes
from qtool.recipe.tables import TopLevel


def recipes(incomplete: str) -> list[str]:
    start = expanduser(incomplete)
    found = glob(f"{escape(start)}*") + glob(f"{escape(start)}*/*")  # noqa: PTH207
    files = [incomplete + path[len(start) :] for path in sorted(found) if path.endswith(".toml")]
    return [*shipped_recipes(), *files]


def assignments(incomplete: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):
        values = _values_by_key()
    keys = [key for key in values if f"{key}=".startswith(incomplete)]
    if len(keys) > 1:
        return [f"{key}=" for key in keys]
    # With its values beside it, the shell puts no space after the equals sign.
    key = keys[0] if keys else incomplete.partition("=")[0]
    return [f"{key}={value}" for value in ["", *values[key]]] if key in values else []


def _values_by_key() -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    tables: dict[str, type[Options]] = {"": TopLevel, **CORE}
    for table, core in tables.items():
        prefix, kinds = f"{table}." if table else "", kinds_of(table)
        if kinds:
            values[f"{prefix}kind"] = list(kinds)
        for options in (core, *kinds.values()):
            for name, about in describe(options).items():
                values.setdefault(prefix + name, _values(about["choices"], about["default"]))
    return values


def _values(choices: list[object] | None, default: object) -> list[str]:
    if isinstance(default, bool):
        return ["true", "false"]
    is_plain = isinstance(default, int | float)
    return list(map(str, choices or [inline_toml(default) if is_plain else "VALUE"]))
