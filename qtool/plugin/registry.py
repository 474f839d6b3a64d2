"""Finding the installed plugins."""

import inspect
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from qtool.errors import InputError, QtoolWarning, suggest
from qtool.plugin.agent import Agent
from qtool.plugin.base import Plugin
from qtool.plugin.environment import Environment
from qtool.plugin.exploration import Exploration
from qtool.plugin.hooks import Hooks
from qtool.plugin.network import Network
from qtool.plugin.options import Options
from qtool.plugin.replay import Replay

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


@cache
def installed() -> tuple[Entry, ...]:
    """Every plugin that loads. One that does not is named in a warning."""
    entries: list[Entry] = []
    # One at a time, because pluggy's own loader gives up at the first failure.
    for entry_point in entry_points(group="qtool"):
        provider = entry_point.dist.name if entry_point.dist else entry_point.name
        try:
            entries += _load(entry_point, provider)
        except (Exception, SystemExit) as error:
            warnings.warn(
                f"The plugin `{entry_point.name}` of {provider} failed to load and is left out "
                f"({type(error).__name__}: {error}). Repair it, or run: pip uninstall {provider}",
                QtoolWarning,
                stacklevel=1,
            )
    categories = list(CONTRACTS)
    return tuple(sorted(entries, key=lambda e: (categories.index(e.category), e.name, e.provider)))


def _load(entry_point: EntryPoint, provider: str) -> list[Entry]:
    manager = pluggy.PluginManager("qtool")
    manager.add_hookspecs(Hooks)
    manager.register(entry_point.load())
    manager.check_pending()
    entries = []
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
    if not matches:
        kinds = [entry.kind for entry in installed() if entry.category == category]
        raise InputError(f"No installed plugin is called `{kind}`. {suggest(kind, kinds)}")
    return matches[0]


def _matching(category: str, kind: str) -> list[Entry]:
    return [
        entry
        for entry in installed()
        if entry.category == category and kind in (entry.name, f"{entry.provider}:{entry.name}")
    ]
