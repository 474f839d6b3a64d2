"""Finds the installed plugins."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from math import isfinite
from typing import Any

import pluggy
from pydantic import create_model

from qtool.errors import InputError, suggest, warn
from qtool.extras import pip
from qtool.plugin.agent import Agent
from qtool.plugin.base import Plugin
from qtool.plugin.callback import Callback
from qtool.plugin.environment import Environment
from qtool.plugin.exploration import Exploration
from qtool.plugin.hooks import API_VERSION, Hooks
from qtool.plugin.network import Network
from qtool.plugin.options import Options
from qtool.plugin.replay import Replay

GROUP = "qtool"
"""The entry-point group in which packages register their plugins."""
BUILT_IN = "qtool"
"""The provider of the built-in plugins."""
CONTRACTS: dict[str, type[Plugin]] = {
    "environments": Environment,
    "networks": Network,
    "replay": Replay,
    "exploration": Exploration,
    "agents": Agent,
    "callbacks": Callback,
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An installed plugin."""

    category: str
    name: str
    provider: str
    """The name of the package that provides the plugin."""
    plugin: Any

    @property
    def options(self) -> type[Options]:
        return options_of(self.plugin)

    @property
    def summary(self) -> str:
        return inspect.cleandoc(self.plugin.__doc__ or "").partition("\n")[0]

    @property
    def kind(self) -> str:
        """The shortest `kind` that picks the plugin."""
        is_shared = len(_matching(self.category, self.name)) > 1
        return f"{self.provider}:{self.name}" if is_shared else self.name

    @property
    def stored_kind(self) -> str:
        """The `kind` that a run stores. It names the package, in case that is missing later."""
        return self.kind if self.provider == BUILT_IN else f"{self.provider}:{self.name}"


@cache
def options_of(plugin: Any) -> type[Options]:
    """Return a plugin's `Options`. A callback without any gets its constructor's parameters."""
    if plugin.Options or not issubclass(plugin, Callback) or plugin.__init__ is Callback.__init__:
        return plugin.Options or Options
    return options_from_signature(plugin, without=("kind",), plain_defaults_only=True)


def options_from_signature(
    function: Callable[..., Any], *, without: tuple[str, ...], plain_defaults_only: bool = False
) -> type[Options]:
    """Declare an option for each named parameter of a function or a constructor.

    With `plain_defaults_only`, a default that recipe.toml might not store exactly becomes None.
    """
    fields: dict[str, Any] = {}
    for name, p in inspect.signature(function).parameters.items():
        default = ... if p.default is p.empty else p.default
        is_plain = type(default) in (bool, int, str) or (
            type(default) is float and isfinite(default)
        )
        if plain_defaults_only and not (is_plain or default is ...):
            default = None
        if name not in without and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            fields[name] = (type(default) if type(default) in (bool, float, str) else Any, default)
    return create_model("OwnOptions", __base__=Options, **fields)


def canonical(provider: str) -> str:
    """Normalise a package's name in the way that pip does."""
    return re.sub(r"[-_.]+", "-", provider).lower()


@cache
def installed() -> tuple[Entry, ...]:
    """Load and return all installed plugins, with a warning for each that fails to load."""
    entries: list[Entry] = []
    # One at a time, because pluggy's own loader gives up at the first failure.
    for entry_point in entry_points(group=GROUP):
        try:
            entries += load(entry_point)
        except (Exception, SystemExit) as error:
            provider = provider_of(entry_point)
            is_newer = isinstance(error, ImportError) and error.name == "qtool.plugin"
            fix = "Install a newer qtool" if is_newer else "Repair it"
            warn(
                f"The plugin `{entry_point.name}` of {provider} failed to load and is left out "
                f"({type(error).__name__}: {error}). {fix}, or run: {pip('uninstall', provider)}"
            )
    categories = list(CONTRACTS)
    return tuple(sorted(entries, key=lambda e: (categories.index(e.category), e.name, e.provider)))


def provider_of(entry_point: EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.name


def load(entry_point: EntryPoint) -> list[Entry]:
    """Import an entry point's module, and return the plugins that its hooks give."""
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
    """Find the plugin that a `kind` picks, which is a `name` or a `provider:name`."""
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
    fix = suggest(kind, kinds) if kinds else 'For a class of your own, set kind = "file.py:Name".'
    raise InputError(f"No installed plugin is called `{kind}`. {fix}")


def _matching(category: str, kind: str) -> list[Entry]:
    provider, _, name = kind.rpartition(":")
    return [
        entry
        for entry in installed()
        if (entry.category, entry.name) == (category, name)
        and (not provider or canonical(provider) == canonical(entry.provider))
    ]
