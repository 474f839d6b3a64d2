"""The pluggy hooks, one per category. Each returns plugin classes by their `kind`."""

from collections.abc import Mapping

import pluggy

from qtool.plugin.agent import Agent
from qtool.plugin.callback import Callback
from qtool.plugin.environment import Environment
from qtool.plugin.exploration import Exploration
from qtool.plugin.network import Network
from qtool.plugin.replay import Replay

API_VERSION = 2
"""Rises when the base classes gain something. A module declares the one it needs as QTOOL_API."""

hookimpl = pluggy.HookimplMarker("qtool")
_hookspec = pluggy.HookspecMarker("qtool")


class Hooks:
    @_hookspec
    def qtool_environments(self) -> Mapping[str, type[Environment]] | None:
        """The kinds of [env]."""

    @_hookspec
    def qtool_networks(self) -> Mapping[str, type[Network]] | None:
        """The kinds of [network]."""

    @_hookspec
    def qtool_replay(self) -> Mapping[str, type[Replay]] | None:
        """The kinds of [replay]."""

    @_hookspec
    def qtool_exploration(self) -> Mapping[str, type[Exploration]] | None:
        """The kinds of [exploration]."""

    @_hookspec
    def qtool_agents(self) -> Mapping[str, type[Agent]] | None:
        """The kinds of [agent]."""

    @_hookspec
    def qtool_callbacks(self) -> Mapping[str, type[Callback]] | None:
        """The kinds of [callbacks.NAME]."""
