"""Opening a checkpoint that a newer Keras saved, which lists settings that this one lacks."""

import inspect
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qtool.extras import release_of


@contextmanager
def for_this_keras(path: Path) -> Iterator[Path]:
    """Yield the file, or a copy without the unknown settings that are turned off."""
    import keras

    saved_by = ""
    with zipfile.ZipFile(path) as archive, suppress(KeyError, ValueError, AttributeError):
        saved_by = json.loads(archive.read("metadata.json")).get("keras_version", "")
    if release_of(saved_by) <= release_of(keras.__version__):
        yield path
        return
    with TemporaryDirectory() as folder:
        copy = Path(folder, "copy.keras")
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
            for name in dict.fromkeys(old.namelist()):
                content = old.read(name)
                if name == "config.json":
                    content = json.dumps(json.loads(content, object_hook=_known_only)).encode()
                new.writestr(name, content)
        yield copy


def _known_only(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings of one of Keras's objects that are off, and that its class lacks."""
    module, config = entry.get("module"), entry.get("config")
    if module not in ("keras.layers", "keras.initializers") or not isinstance(config, dict):
        return entry
    kind = getattr(import_module(module), str(entry.get("class_name")), None)
    bases = inspect.getmro(kind) if inspect.isclass(kind) else ()
    makers = (vars(base)["__init__"] for base in bases if "__init__" in vars(base))
    known = {name for maker in makers for name in inspect.signature(maker).parameters}
    off = [key for key in config.keys() - known if config[key] is None or config[key] is False]
    # A setting such as `renorm_momentum` belongs to `renorm`.
    unused = {key for key in config.keys() - known if key in off or key.partition("_")[0] in off}
    return entry | {"config": {k: v for k, v in config.items() if k not in unused}}
