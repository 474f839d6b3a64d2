"""The checkpoint: an ordinary .keras file, with one more member that describes the agent."""

import json
import platform
import zipfile
import zlib
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from os.path import expanduser
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.experience.spaces import Spaces, spaces_from_json, spaces_to_json
from qtool.private_apis import without_importing_tensorflow
from qtool.runs import formats
from qtool.runs.atomic import replacing

MEMBER = "qtool.json"
MAX_DESCRIPTION_BYTES = 64 * 2**20
MAX_UNPACKED_BYTES = 4 * 2**30
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError)


@dataclass(frozen=True, kw_only=True)
class Description:
    """What is needed, besides the model, to use and evaluate a checkpoint."""

    recipe: dict[str, Any]
    """The resolved recipe's tables."""
    spaces: Spaces
    history: int
    steps: int
    providers: dict[str, dict[str, str]]
    """By table, the `name` and the `version` of the package that its plugin came from."""
    preprocessing: list[str]
    """What the environment does to observations and actions, outside the network."""
    masked: bool = False
    """Whether it was trained with action masks. Older checkpoints do not say."""


def versions() -> dict[str, str]:
    import keras

    packages = ("qtool", "keras", "gymnasium", "numpy")
    backend = keras.backend.backend()
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
        backend: import_module(backend).__version__,
    }


def save(model: Any, description: Description, path: Path) -> None:
    stored = {
        "format": formats.CHECKPOINT,
        "versions": versions(),
        "providers": description.providers,
        "steps": description.steps,
        "history": description.history,
        "spaces": spaces_to_json(description.spaces),
        "preprocessing": description.preprocessing,
        "masked": description.masked,
        "recipe": description.recipe,
    }
    with replacing(path) as partial, without_importing_tensorflow():
        model.save(partial)
        with zipfile.ZipFile(partial, "a") as archive:
            archive.writestr(MEMBER, json.dumps(stored, indent=1))


def locate(checkpoint: str | Path) -> Path:
    """Return the checkpoint's path: the file itself, or a run folder's best.keras."""
    path = Path(expanduser(checkpoint))
    if path.is_dir():
        path = path / "best.keras"
    if not path.is_file():
        raise InputError(
            f"There is no checkpoint {path}. Name a .keras file that `qtool train` saved, "
            "or its run folder."
        )
    return path


def read_description(path: Path) -> Description:
    """Read and check a checkpoint's description, without importing Keras."""
    try:
        with zipfile.ZipFile(path) as archive:
            stored = _read_member(archive, path)
        formats.refuse_if_newer(path, stored["format"], formats.CHECKPOINT)
        return Description(
            recipe=dict(stored["recipe"]),
            spaces=spaces_from_json(stored["spaces"]),
            history=int(stored["history"]),
            steps=int(stored["steps"]),
            providers={
                table: {key: str(provider[key]) for key in ("name", "version")}
                for table, provider in dict(stored["providers"]).items()
            },
            preprocessing=list(map(str, stored["preprocessing"])),
            masked=bool(stored.get("masked")),
        )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (*DAMAGE, RecursionError) as error:
        raise InputError(
            f"{path} is cut short, damaged or no .keras file ({error}). "
            "Copy it again, or name a checkpoint that `qtool train` saved."
        ) from error


def _read_member(archive: zipfile.ZipFile, path: Path) -> Any:
    if MEMBER not in archive.namelist():
        raise InputError(
            f"{path} was not saved by qtool: it has no {MEMBER} that says what it plays. "
            "Name a checkpoint from a run folder."
        )
    if (
        sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES
        or archive.getinfo(MEMBER).file_size > MAX_DESCRIPTION_BYTES
    ):
        raise InputError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB, or of "
            f"{MAX_DESCRIPTION_BYTES >> 20} MiB for its {MEMBER}."
        )
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    return json.loads(archive.read(MEMBER))
