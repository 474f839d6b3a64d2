"""Listing the code that a recipe would run, without importing any of it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from qtool.errors import InputError
from qtool.plugin.references import anchor, names_a_file
from qtool.recipe.config import MergedConfig
from qtool.recipe.kinds import SLOTS, slot_at
from qtool.recipe.reader import read_env
from qtool.recipe.relocation import relocate_source
from qtool.recipe.sources import Key, Source, strings_in

IMPORT = "import and run "
"""How a risk that names a file or a module begins."""


def risks_of(files: Sequence[Source], overrides: Sequence[Source] = ()) -> list[str]:
    """List what a recipe's files would import, start or press, but for what `overrides` name."""
    files = [relocate_source(file)[0] for file in files]
    config = MergedConfig([*files, *overrides], main=files[-1])
    callbacks = config.tables.get("callbacks")
    named = callbacks.items() if isinstance(callbacks, dict) else ()
    names = [name for name, table in named if isinstance(table, dict)]
    keys: list[Key] = [*((name,) for name in SLOTS), *(("callbacks", name) for name in names)]
    risks = [risk for key in keys for risk in _risks_in(config, key)]
    if config.table(("eval",)).get("env"):
        risks += _risks_in(config.with_eval_env(), ("env",))
    texts = ((text, source.folder) for source in overrides for text in strings_in(source.tables))
    typed = {_anchored(text, folder) for text, folder in texts if _is_a_reference(text)}
    return [risk for risk in dict.fromkeys(risks) if risk not in typed]


def _risks_in(config: MergedConfig, key: Key) -> Iterator[str]:
    slot, options = slot_at(key), dict(config.table(key))
    kind = options.pop("kind", slot.default)
    # Any plugin may import what one of its options names.
    references = [text for text in strings_in(options) if _is_a_reference(text)]
    if slot.names_code(kind):
        yield _anchored(kind, config.source_of((*key, "kind")).folder)
    elif key == ("env",):
        with suppress(InputError):  # reading the recipe will report it
            choice = read_env(config)
            yield from choice.kind.plugin.risks(choice.options)
            references = list(filter(names_a_file, references))
    for text in references:
        yield _anchored(text, config.folder_of(key, text))


def _anchored(reference: str, folder: Path) -> str:
    with suppress(OSError, ValueError):  # reading the recipe will report it
        reference = anchor(reference, folder)
    return IMPORT + reference


def _is_a_reference(text: str) -> bool:
    return names_a_file(text) or re.fullmatch(r"[^\W\d][\w.]*:\w[\w./-]*", text) is not None
