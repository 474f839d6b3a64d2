"""Collecting the conformance checks of a package, or of one plugin."""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from qtool.backend import choose_backend, if_keras_is_imported
from qtool.conformance import callbacks, environments, exploration, models, packages, replay
from qtool.conformance.check import Check
from qtool.conformance.harness import CALLBACK_TABLE, PluginUnderTest, options
from qtool.errors import InputError, QtoolWarning, suggest
from qtool.plugin import registry
from qtool.plugin.references import anchor, import_reference, names_a_file
from qtool.recipe.inline import brief_toml
from qtool.recipe.kinds import TABLES, slot_at
from qtool.recipe.reader import OFFLINE

_CHECKS: dict[str, Any] = {
    "env": environments.CHECKS,
    "network": models.NETWORK_CHECKS,
    "replay": replay.CHECKS,
    "exploration": exploration.CHECKS,
    "agent": models.AGENT_CHECKS,
    "callbacks": callbacks.CHECKS,
}


def checks(package: str | Path, *, backend: str | None = None, trust: bool = False) -> list[Check]:
    """Return the checks that `qtool plugins test` runs.

    Args:
        package: the folder or the name of a package. Or one plugin, as "package:kind" or
            "file.py:Name".
        backend: "tensorflow", "jax" or "torch". By default as for training.
        trust: also play a real-time environment that would start programs or press keys.
    """
    name, backend = str(package), choose_backend(backend)
    if name.endswith(".py"):
        raise InputError(f'Also name what to test in the file, as in "{name}:MyClass".')
    with if_keras_is_imported(backend), warnings.catch_warnings():
        warnings.simplefilter("ignore", QtoolWarning)  # a check says why a package does not load
        if names_a_file(name):
            return list(_of_a_file(anchor(name, Path()), backend, trust))
        return list(_of_a_package(name, backend, trust))


def _of_a_package(name: str, backend: str, trust: bool) -> Iterator[Check]:
    is_one = ":" in name and not os.path.isdir(name)
    place, only = name.rsplit(":", 1) if is_one else (name, "")
    package = packages.find_package(place)
    entries = [entry for entry in registry.installed() if entry.provider == package.name]
    if only and only not in (names := {entry.name for entry in entries}):
        raise InputError(f"{package.name} has no plugin `{only}`. {suggest(only, names)}")
    for test in () if only else packages.CHECKS:
        yield Check(f"package {package.name}", test.__name__, partial(test, package))
    for entry in entries:
        if only in ("", entry.name):
            kind = f"{entry.provider}:{entry.name}"
            yield from _of_a_plugin(TABLES[entry.category], kind, entry.plugin, backend, trust)


def _of_a_file(reference: str, backend: str, trust: bool) -> Iterator[Check]:
    if not os.path.isfile(file := reference.rpartition(":")[0]):
        raise InputError(f"There is no file {file}. Name the one that has the plugin.")
    found = import_reference(reference)
    contracts = registry.CONTRACTS.items() if isinstance(found, type) else ()
    categories = (category for category, contract in contracts if issubclass(found, contract))
    if isinstance(found, type) and not issubclass(found, tuple(registry.CONTRACTS.values())):
        raise InputError(
            f"{reference} has none of the base classes of `qtool.plugin`. "
            "To try a Gymnasium environment, use `qtool init` and `qtool check`."
        )
    table = TABLES[next(categories, "networks")]  # the only kind that can be a function
    return _of_a_plugin(table, reference, slot_at((table,)).pick(reference).plugin, backend, trust)


def _of_a_plugin(table: str, kind: str, plugin: Any, backend: str, trust: bool) -> Iterator[Check]:
    key = CALLBACK_TABLE if table == "callbacks" else table
    is_offline = table == "agent" and OFFLINE in plugin.supported_features
    tests = models.OFFLINE_AGENT_CHECKS if is_offline else _CHECKS[table]
    if table == "env" and plugin.is_real_time:
        tests = environments.REAL_TIME_CHECKS
    for example in plugin.examples or [{}]:
        subject = PluginUnderTest(
            table=key, kind=kind, plugin=plugin, example=example, backend=backend, is_trusted=trust
        )
        label = f"{table} {kind.rpartition(':')[2]}"
        label += f" {brief_toml(dict(example))}" if example else ""
        for test in (options, *tests):
            yield Check(label, test.__name__.removeprefix(f"{table}_"), partial(test, subject))
