"""Finding the installed plugins."""

import inspect
import re
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from qtool.errors import InputError, QtoolWarning, suggest
from qtool.extras import pip
from qtool.plugin.agent import Agent
from qtool.plugin.base import Plugin
from qtool.plugin.environment import Environment
from qtool.plugin.exploration import Exploration
from qtool.plugin.hooks import API_VERSION, Hooks
from qtool.plugin.network import Network
from qtool.plugin.options import Options
from qtool.plugin.replay import Replay

GROUP = "qtool"
"""Of entry points."""
BUILT_IN = "qtool"
"""The provider."""
CONTRACTS: dict[str, type[Plugin]] = {
    "environments": Environment,
    "networks": Network,
    "replay": Replay,
    "exploration": Exploration,
    "agents": Agent,
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An installed plugin."""

    category: str
    name: str
    provider: str
    """The distribution that brought it."""
    plugin: Any

    @property
    def options(self) -> type[Options]:
        return self.plugin.Options or Options

    @property
    def summary(self) -> str:
        return inspect.cleandoc(self.plugin.__doc__ or "").partition("\n")[0]

    @property
    def kind(self) -> str:
        """The shortest `kind` that picks it."""
        is_shared = len(_matching(self.category, self.name)) > 1
        return f"{self.provider}:{self.name}" if is_shared else self.name

    @property
    def stored_kind(self) -> str:
        """As a run records it: whoever lacks the plugin is then told whose it is."""
        return self.kind if self.provider == BUILT_IN else f"{self.provider}:{self.name}"


def canonical(provider: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", provider).lower()


@cache
def installed() -> tuple[Entry, ...]:
    """Every plugin that loads. One that does not is named in a warning."""
    entries: list[Entry] = []
    # One at a time, because pluggy's own loader gives up at the first failure.
    for entry_point in entry_points(group=GROUP):
        try:
            entries += load(entry_point)
        except (Exception, SystemExit) as error:
            provider = provider_of(entry_point)
            is_newer = isinstance(error, ImportError) and error.name == "qtool.plugin"
            fix = "Install a newer qtool" if is_newer else "Repair it"
            warnings.warn(
                f"The plugin `{entry_point.name}` of {provider} failed to load and is left out "
                f"({type(error).__name__}: {error}). {fix}, or run: {pip('uninstall', provider)}",
                QtoolWarning,
                stacklevel=1,
            )
    categories = list(CONTRACTS)
    return tuple(sorted(entries, key=lambda e: (categories.index(e.category), e.name, e.provider)))


def provider_of(entry_point: EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.name


def load(entry_point: EntryPoint) -> list[Entry]:
    module = entry_point.load()
    if (needed := getattr(module, "QTOOL_API", 1)) > API_VERSION:
        message = f"it needs plugin API {needed}, and this qtool has {API_VERSION}"
        raise ImportError(message, name="qtool.plugin")
    manager = pluggy.PluginManager("qtool")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    manager.check_pending()
    entries, provider = [], provider_of(entry_point)
    for category, contract in CONTRACTS.items():
        for plugins in getattr(manager.hook, f"qtool_{category}")():
            for name, plugin in plugins.items():
                if not (isinstance(plugin, type) and issubclass(plugin, contract)):
                    raise TypeError(f"`{name}` is no subclass of qtool.plugin.{contract.__name__}")
                entry = Entry(category=category, name=name, provider=provider, plugin=plugin)
                if not issubclass(entry.options, Options):
                    raise TypeError(f"`{name}`'s Options is no subclass of qtool.plugin.Options")
                entries.append(entry)
    return entries


def find(category: str, kind: str) -> Entry:
    """The plugin that a `kind` picks: by `name`, or by `provider:name`."""
    matches = _matching(category, kind)
    if len(matches) > 1:
        choices = " or ".join(f'"{entry.kind}"' for entry in matches)
        raise InputError(f"More than one package provides `{kind}`. Write {choices}.")
    if matches:
        return matches[0]
    provider, _, name = kind.rpartition(":")
    if provider and canonical(provider) not in {canonical(e.provider) for e in installed()}:
        raise InputError(
            f"`{name}` is a plugin of the package `{provider}`, which is not installed here. "
            'Install that package. A file of your own is named as in "my_file.py:Name".'
        )
    kinds = [e.stored_kind if provider else e.kind for e in installed() if e.category == category]
    raise InputError(f"No installed plugin is called `{kind}`. {suggest(kind, kinds)}")


def _matching(category: str, kind: str) -> list[Entry]:
    provider, _, name = kind.rpartition(":")
    return [
        entry
        for entry in installed()
        if (entry.category, entry.name) == (category, name)
        and (not provider or canonical(provider) == canonical(entry.provider))
    ]
