"""Laying a recipe's sources over one another, while remembering who wrote what."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS, Kind, without_our_name
from qtool.recipe.sources import Source, merge

Key = tuple[str | int, ...]


class Draft:
    """The merged tables of a recipe, not yet validated."""

    def __init__(self, sources: Sequence[Source], main: Source) -> None:
        self.tables: dict[str, Any] = {}
        self.dropped: list[str] = []
        """The options that a change of `kind` left behind."""
        self._sources = list(sources)
        self._main = main
        for source in sources:
            self._drop_old_options(source)
            merge(self.tables, source.tables)

    def source_of(self, key: Key) -> Source:
        """The last source that wrote the key, or else the nearest table around it."""
        for length in range(len(key), 1 if len(key) > 1 else 0, -1):
            if _has(self.tables, key[:length]):  # and so no later value has replaced it
                return next(s for s in self._sources[::-1] if _has(s.tables, key[:length]))
        return self._main

    def overrules(self, key: Key, other: Key) -> bool:
        """Whether a source wrote the key after the last that wrote the other."""
        writers = [s for s in self._sources if _has(s.tables, key) or _has(s.tables, other)]
        return bool(writers) and not _has(writers[-1].tables, other)

    def folder_of(self, table: Key, text: str) -> Path:
        """The folder of the last source that wrote this text anywhere in the table."""
        writers = (
            s for s in self._sources[::-1] if table and _holds(s.tables.get(str(table[0])), text)
        )
        return next(writers, self._main).folder

    def error(self, key: Key, message: str) -> InputError:
        """A complaint that begins with the place that wrote the key."""
        return InputError(f"{self.source_of(key).label}: {message}")

    def table(self, name: str) -> dict[str, Any]:
        table = self.tables.get(name, {})
        if not isinstance(table, dict):
            example = f'kind = "{table}"' if name != "env" else f'id = "{table}"'
            hint = f", as in `{name}.{example}`" if name in SLOTS and isinstance(table, str) else ""
            raise self.error((name,), f"{name} must be one table, [{name}], with keys in it{hint}.")
        return table

    def kind(self, name: str) -> Kind:
        table = self.table(name)
        try:
            return SLOTS[name].pick(table.get("kind"), self.source_of((name, "kind")).folder)
        except InputError as error:
            raise self.error((name, "kind"), f"{name}.kind: {error}") from error

    def with_env(self, changes: dict[str, Any]) -> "Draft":
        """This draft with [eval.env] laid over [env]."""
        origin = self.source_of(("eval", "env"))
        layer = Source(f"{origin.label}, [eval.env]", origin.folder, {"env": changes})
        return self.with_sources([layer])

    def with_sources(self, sources: Sequence[Source]) -> "Draft":
        return Draft([*self._sources, *sources], self._main)

    def _drop_old_options(self, source: Source) -> None:
        for name, slot in SLOTS.items():
            old, new = self.tables.get(name), source.tables.get(name)
            if not (isinstance(old, dict) and isinstance(new, dict) and "kind" in new):
                continue
            kinds, kept = (old.get("kind"), new["kind"]), set(slot.core.model_fields)
            # No file is imported here. The same name from another file is taken to have moved.
            names = {str(kind).rpartition(":")[2] for kind in kinds}
            if all(map(names_a_file, kinds)) and len(names) == 1:
                continue
            if without_our_name(kinds[0]) == without_our_name(kinds[1]):
                continue
            if not any(map(names_a_file, kinds)):
                # The old need not be installed, and the new is checked later.
                with suppress(InputError):
                    old_kind, new_kind = map(slot.pick, kinds)
                    if old_kind == new_kind:
                        continue
                    kept = slot.core_keys(old_kind)
            self.dropped += [f"{name}.{key}" for key in old if key not in {*kept, *new}]
            self.tables[name] = {key: value for key, value in old.items() if key in kept}


def _holds(value: Any, text: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(_holds(item, text) for item in value) if isinstance(value, list) else value == text


def _has(tables: Any, key: Key) -> bool:
    for part in key:
        if not (isinstance(tables, dict) and part in tables):
            return False
        tables = tables[part]
    return True
