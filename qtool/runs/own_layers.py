"""Opening a checkpoint that has layers from the user's own file."""

import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qtool.plugin.references import anchor, import_reference, is_imported, names_a_file

Consent = Callable[[list[str]], None]
"""Hears what a checkpoint would have run, before it runs, and may raise."""


def import_own_layers(
    path: Path, recipe: Mapping[str, Any], consent: Consent, moved: Mapping[str, Any]
) -> None:
    """A network of Keras's own layers needs no file, whoever wrote the function that built it.

    `moved` has the tables in which the user has said where such a file is now.
    """
    for name in ("network", "agent"):
        table = moved.get(name, recipe.get(name))
        kind = str(table.get("kind")) if isinstance(table, dict) else ""
        if names_a_file(kind) and _has_foreign_parts(path):
            reference = anchor(kind, Path())
            if name not in moved and not is_imported(reference):
                consent([f"import and run {reference}"])
            import_reference(reference)


def _has_foreign_parts(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json") if "config.json" in archive.namelist() else b""
    return re.search(rb'"module": "(?!keras[."])', config) is not None
