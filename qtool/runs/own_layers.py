"""Checkpoints with layers from the user's own file."""

import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qtool.backend import no_needless_tensorflow
from qtool.errors import InputError
from qtool.plugin import user_files
from qtool.plugin.references import anchor, import_reference, names_a_file
from qtool.runs import checkpoint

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
            if name not in moved and Path(reference.rpartition(":")[0]) not in user_files.imported:
                consent([f"import and run {reference}"])
            import_reference(reference)


def check_that_it_can_be_stored(model: Any) -> None:
    """Found out before training, and not at the first save or when the agent is needed."""
    with TemporaryDirectory() as folder, no_needless_tensorflow():
        try:
            model.save(path := Path(folder, "trial.keras"))
            checkpoint.load_model(path)
        except (InputError, NotImplementedError, TypeError, ValueError) as error:
            text = str(error.__cause__ or error).rpartition("Exception encountered: ")[2]
            reason = " ".join(text.split())[:200].rstrip(".")
            raise InputError(
                f"Keras cannot save this network and open it again: {reason}. A layer or model "
                "class of your own must be defined at the top level of its file, pass `**kwargs` "
                "on to `super().__init__`, and give its other arguments in `get_config`."
            ) from error


def _has_foreign_parts(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json") if "config.json" in archive.namelist() else b""
    return re.search(rb'"module": "(?!keras[."])', config) is not None
