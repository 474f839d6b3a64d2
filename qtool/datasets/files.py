"""Reading and writing Minari datasets."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest as digest

from qtool.errors import InputError, QtoolError
from qtool.experience.records import Array
from qtool.extras import command_line, require_packages
from qtool.plugin.references import on_this_machine
from qtool.recipe.recipe import Choice
from qtool.recipe.relocation import has_paths
from qtool.recipe.tables import EnvTable
from qtool.runs import formats
from qtool.runs.atomic import writing
from qtool.runs.lock import FolderLock

LEARNING_REWARD = "learning_reward"
"""The key of `infos` that holds the rewards for learning, where they are not the reported ones."""
_METADATA = "metadata.json"
_SECONDS_BETWEEN_WRITES, _SECONDS_FOR_THE_LOCK = 1.0, 60
_WITHOUT_EFFECT = {"bins", "action_range", "factored", "action_mask", "max_episode_steps"}
_WITHOUT_EFFECT |= {"visible", "monitor", "region", "display_size", "countdown_seconds", "opponent"}
"""The keys of [env] that do not change what a recorded step means."""


class StoredEpisode(NamedTuple):
    """An episode of T steps, as Minari stores it. For a Dict or Tuple space, each part is an array.

    `observations` and `infos` have T + 1 rows, of which the first is from the reset.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminations: Array
    truncations: Array
    infos: dict[str, Any]


def data_folder(path: Path) -> Path | None:
    """Return the folder with a dataset's files, given the dataset, that folder or a file in it."""
    folders = (path / "data", path, *[path.parent] * os.path.isfile(path))
    is_its_own = path.name in (_METADATA, "main_data.hdf5") or os.path.isdir(path)
    return next((f for f in folders if is_its_own and os.path.isfile(f / _METADATA)), None)


class Dataset:
    """An open Minari dataset, whose episodes are read one at a time."""

    def __init__(self, path: str | Path) -> None:
        from minari.dataset.minari_storage import MinariStorage

        self.path = path = on_this_machine(Path(path))
        if (folder := data_folder(path)) is None:
            raise InputError(_why_it_is_none(path))
        with self._reading(_METADATA):
            metadata = MinariStorage.read_raw_metadata(folder)
            _refuse_to_run_code(path, metadata)
            if metadata["data_format"] != "hdf5":
                require_packages(f"The dataset {path}", {"pyarrow": "pyarrow"})
            self.storage = MinariStorage.read(folder.resolve())
            self.episode_count, self.step_count = (
                int(metadata[key]) for key in ("total_episodes", "total_steps")
            )
            own = metadata.get("qtool", {})
            formats.refuse_if_newer(path, own.get("format", 0), formats.DATASET)
            self.settings: dict[str, str] = dict(own.get("settings", {}))
            """By key of [env], a hash of the value that it was recorded with."""
            self.history = int(own.get("history", 1))
            """The frame stack of the recipe that it was recorded with."""
            self.columns, self.labels = (dict(own.get(key, {})) for key in ("columns", "labels"))
            """If it is of a table: the columns of each role, and the categories of each column."""
        self.observation_space = self.storage.observation_space
        self.action_space = self.storage.action_space

    def episodes(self) -> Iterator[StoredEpisode]:
        stored = iter(self.storage.get_episodes(range(self.episode_count)))
        for index in range(self.episode_count):
            with self._reading(f"episode {index:,} of {self.episode_count:,}"):
                found = next(stored)
            found["infos"] = found["infos"] or {}
            yield StoredEpisode(*(found[name] for name in StoredEpisode._fields))

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (QtoolError, MemoryError):
            raise
        except Exception as error:  # each storage format has its own kinds
            raise InputError(
                f"{self.path}: {what} cannot be read ({type(error).__name__}: {str(error)[:200]}). "
                "The dataset is cut short, damaged or still being recorded. Copy it again."
            ) from error


def _why_it_is_none(path: Path) -> str:
    if os.path.isfile(path):
        convert = command_line("convert", path, "-o", path.stem)
        return (
            f"{path} is a file, and a dataset is a folder. To make one of a table, run: {convert}"
        )
    if os.path.isdir(path):
        return (
            f"{path} is no Minari dataset, as it has no data/{_METADATA}. `qtool record` makes one."
        )
    return (
        f"There is no dataset {path}. Give a folder from `qtool record`, relative to the recipe, "
        "or the id of a dataset that `minari download` has fetched."
    )


def _refuse_to_run_code(path: Path, metadata: Mapping[str, Any]) -> None:
    """Minari makes the environment of a dataset that lacks its spaces, by whatever it names."""
    if metadata.keys() >= {"observation_space", "action_space"}:
        return
    spec = json.loads(metadata["env_spec"])
    if spec.get("additional_wrappers") or not spec["entry_point"].startswith("gymnasium.envs."):
        raise InputError(
            f"{path} does not state its spaces, and finding them would run "
            f"{spec['entry_point'][:200]}. If you trust it, load it with Minari, and save it again "
            "with `create_dataset_from_buffers`, giving both spaces."
        )


def settings_of(env: Choice[EnvTable]) -> dict[str, str]:
    """Hash each option of an environment, except those with a path, which may move."""
    options = {k: v for k, v in env.to_table().items() if k in env.kind.options.model_fields}
    return {
        key: digest(json.dumps(value, sort_keys=True, default=str).encode())
        for key, value in options.items()
        if not (has_paths({key: value}) or key in _WITHOUT_EFFECT)
    }


def stored_key(key: Any) -> str:
    """Return the name under which a part of a Dict is stored. To HDF5, a slash means a group."""
    return str(key).replace("/", "_")


def _with_stored_keys(value: Any) -> Any:
    """Rename the keys in a space, or in nested dicts and tuples of arrays."""
    from gymnasium import spaces as gym_spaces  # here, as importing it would slow down `--help`

    if isinstance(value, gym_spaces.Dict):
        return gym_spaces.Dict(list(_with_stored_keys(value.spaces).items()))
    if isinstance(value, gym_spaces.Tuple):
        return gym_spaces.Tuple(_with_stored_keys(value.spaces))
    if isinstance(value, dict):
        return {stored_key(key): _with_stored_keys(part) for key, part in value.items()}
    return tuple(map(_with_stored_keys, value)) if isinstance(value, tuple) else value


def check_can_add_to(path: Path) -> None:
    if os.path.lexists(path) and not (
        os.path.isdir(path) and (data_folder(path) or not any(path.glob("[!.]*")))
    ):
        raise InputError(f"{path} exists and is no dataset. Name a new folder with -o.")


class DatasetWriter:
    """Adds episodes to a new or an existing dataset. Nothing is written before the first one."""

    def __init__(self, path: Path, spaces: tuple[Any, Any], **metadata: Any) -> None:
        """`metadata` is what `Dataset` reads as `settings`, `history`, `columns` and `labels`."""
        check_can_add_to(path)
        self._path, self._spaces, self._metadata = path, _with_stored_keys(spaces), metadata
        self._waiting: list[StoredEpisode] = []
        self._written_at = -_SECONDS_BETWEEN_WRITES
        self.earlier_episodes = found.episode_count if (found := self._existing()) else 0

    def _existing(self) -> Dataset | None:
        if not data_folder(self._path):
            return None
        found, settings = Dataset(self._path), self._metadata.get("settings", {})
        changed = [k for k, v in found.settings.items() if settings.get(k, v) != v]
        has_them = (found.observation_space, found.action_space) == self._spaces
        if changed or not has_them or found.storage.jpeg_encoding:
            other = f"another `{changed[0]}`" if changed else "other spaces or storage"
            raise InputError(
                f"{self._path} holds episodes with {other}. Name a new folder with -o."
            )
        return found

    def add(self, episode: StoredEpisode) -> None:
        self._waiting.append(episode)
        if monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:  # opening the file takes time
            self.flush()

    def flush(self) -> None:
        from minari.data_collector import EpisodeBuffer

        episodes, self._waiting = self._waiting, []
        if not episodes:
            return
        with writing(self._path):
            lock = FolderLock(self._path, _SECONDS_FOR_THE_LOCK)  # another may be recording too
            try:
                storage = found.storage if (found := self._existing()) else self._create()
                fields = (_with_stored_keys(own._asdict()) for own in episodes)
                storage.update_episodes(EpisodeBuffer(**own) for own in fields)
            finally:
                lock.release()
        self._written_at = monotonic()

    def _create(self) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        folder = self._path.resolve() / "data"  # Minari fails on a relative path
        storage = MinariStorage.new(folder, *self._spaces, jpeg_encoding=False)
        name = re.sub(r"[^\w-]", "_", self._path.resolve().name)
        storage.update_metadata(
            {
                "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                "minari_version": minari.__version__,
                "qtool": {"format": formats.DATASET, **self._metadata},
            }
        )
        return storage
