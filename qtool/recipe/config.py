"""Merges a recipe's sources, and remembers which source wrote each key."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS, Kind, slot_at, without_our_name
from qtool.recipe.sources import Key, Source, dotted, merge, strings_in, value_at
from qtool.recipe.tables import ENV_ALIASES

_ALIASED_KEY = re.compile(rf"(?:tune\.)?(?:eval\.)?env\.({'|'.join(ENV_ALIASES)})")


class MergedConfig:
    """The merged tables of a recipe, not yet validated. A later source overrides an earlier one."""

    def __init__(self, sources: Sequence[Source], main: Source) -> None:
        self.tables: dict[str, Any] = {}
        self.dropped: list[str] = []
        """The options that were discarded because their table's `kind` changed."""
        self._sources, self._main = list(sources), main
        self._aliases: dict[Key, Key] = {}
        for source in sources:
            callbacks = source.tables.get("callbacks")
            names = callbacks if isinstance(callbacks, dict) else ()
            for key in [*((name,) for name in SLOTS), *(("callbacks", name) for name in names)]:
                self._drop_old_options(key, source)
            merge(self.tables, source.tables)

    def with_sources(self, sources: Sequence[Source]) -> "MergedConfig":
        return MergedConfig([*self._sources, *sources], self._main)

    def with_eval_env(self) -> "MergedConfig":
        """Return a copy in which [eval.env] overrides [env]."""
        table, origin = self.table(("eval", "env")), self.source_of(("eval", "env"))
        changes = {self.as_written(("eval", "env", name))[-1]: table[name] for name in table}
        for key, alias in self._aliases.items():  # repeated, as another `kind` may drop them
            if key[:-1] == ("env",) and key[-1] not in table:
                changes.setdefault(str(alias[-1]), value_at(self.tables, key))
        label = f"{origin.label}, [eval.env]"
        return self.with_sources([Source(label, origin.folder, {"env": changes})])

    def table(self, key: Key) -> dict[str, Any]:
        """Return the table at a key, which is empty if no source wrote it."""
        table, name = value_at(self.tables, key, {}), dotted(key)
        if not isinstance(table, dict):
            example = f'kind = "{table}"' if name != "env" else f'id = "{table}"'
            hint = f", as in `{name}.{example}`" if name in SLOTS and isinstance(table, str) else ""
            raise self.error(key, f"{name} must be one table, [{name}], with keys in it{hint}.")
        return table

    def kind(self, key: Key) -> Kind:
        """Find the plugin that the table at a key picks."""
        kind, folder = self.table(key).get("kind"), self.source_of((*key, "kind")).folder
        try:
            return slot_at(key).pick(kind, folder)
        except InputError as error:
            raise self.error((*key, "kind"), f"{dotted(key)}.kind: {error}") from error

    def resolve_aliases(self, key: Key, env: Kind) -> None:
        """Rename `env.num_envs` and the like below a key, unless `env` has an option so named."""
        table = value_at(self.tables, key)
        for name in list(table) if isinstance(table, dict) else ():
            self.resolve_aliases(alias := (*key, name), env)
            match = _ALIASED_KEY.fullmatch(dotted(alias))
            if not match or match[1] in env.options.model_fields:
                continue
            canonical = (*key, name.replace(match[1], ENV_ALIASES[match[1]]))
            if both := self._writers(alias, canonical):
                raise InputError(
                    f"{both[-1].label}: {dotted(alias)} and {dotted(canonical)} are two spellings "
                    "of the same key. Keep one."
                )
            value = table.pop(name)
            if self.overrides(alias, canonical):
                table[canonical[-1]], self._aliases[canonical] = value, alias

    def as_written(self, key: Key) -> Key:
        """Return a key in the spelling that the user chose."""
        return self._aliases.get(key, key)

    def source_of(self, key: Key) -> Source:
        """Return the last source that wrote the key, or else the nearest table that encloses it."""
        for length in range(len(key), 1 if len(key) > 1 else 0, -1):
            if value_at(self.tables, key[:length]) is not None:  # else a later value replaced it
                return self._writers(self.as_written(key[:length]))[-1]
        return self._main

    def overrides(self, key: Key, other: Key) -> bool:
        """Return whether `key` was written by a later source than `other` was."""
        writers = [s for s in self._sources if s.has(key) or s.has(other)]
        return bool(writers) and not writers[-1].has(other)

    def folder_of(self, table: Key, text: str) -> Path:
        """Return the folder of the last source that wrote this text anywhere in the table."""
        writers = (s for s in self._sources[::-1] if text in strings_in(value_at(s.tables, table)))
        return next(writers, self._main).folder

    def error(self, key: Key, message: str) -> InputError:
        """Make an error whose message begins with the source that wrote the key."""
        return InputError(f"{self.source_of(key).label}: {message}")

    def tables_written_in(self, key: Key) -> set[str]:
        """Return the names of the tables that any source wrote inside this one."""
        written = (value_at(source.tables, key) for source in self._sources)
        return {n for t in written if isinstance(t, dict) for n in t if isinstance(t[n], dict)}

    def _writers(self, *keys: Key) -> list[Source]:
        return [source for source in self._sources if all(map(source.has, keys))]

    def _drop_old_options(self, key: Key, source: Source) -> None:
        """Discard the old plugin's options if the source gives the table another `kind`."""
        old, new = value_at(self.tables, key), value_at(source.tables, key)
        if not (isinstance(old, dict) and isinstance(new, dict) and "kind" in new):
            return
        slot, kinds = slot_at(key), (old.get("kind"), new["kind"])
        # No file is imported here, so the same name from another file counts as the same plugin.
        names = {str(kind).rpartition(":")[2] for kind in kinds}
        was_own = names_a_file(kinds[0]) or str(kinds[0]).startswith("__main__:")
        if was_own and names_a_file(kinds[1]) and len(names) == 1:
            return
        if without_our_name(kinds[0]) == without_our_name(kinds[1]):
            return
        kept = set(slot.core.model_fields)
        if key == ("env",) and not was_own:  # an alias may have been an option of the old plugin
            with suppress(InputError):
                kept |= ENV_ALIASES.keys() - slot.pick(kinds[0]).options.model_fields.keys()
        if not any(slot.names_code(slot.default if kind is None else kind) for kind in kinds):
            # The old plugin need not be installed, and the new one is checked later.
            with suppress(InputError):
                old_kind, new_kind = map(slot.pick, kinds)
                if old_kind == new_kind:
                    return
                kept -= set(old_kind.options.model_fields)
        for name in [name for name in old if name not in kept]:
            del old[name]
            if name not in new:
                self.dropped.append(dotted((*key, name)))
