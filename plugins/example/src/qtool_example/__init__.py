from qtool.plugin import Agent, Environment, Exploration, Network, Replay, hookimpl
from qtool_example.catch import Catch
from qtool_example.count_bonus import CountBonus
from qtool_example.fourier import Fourier
from qtool_example.predictive import Predictive
from qtool_example.rank import Rank

QTOOL_API = 1


@hookimpl
def qtool_environments() -> dict[str, type[Environment]]:
    return {"catch": Catch}


@hookimpl
def qtool_networks() -> dict[str, type[Network]]:
    return {"fourier": Fourier}


@hookimpl
def qtool_replay() -> dict[str, type[Replay]]:
    return {"rank": Rank}


@hookimpl
def qtool_exploration() -> dict[str, type[Exploration]]:
    return {"count_bonus": CountBonus}


@hookimpl
def qtool_agents() -> dict[str, type[Agent]]:
    return {"predictive": Predictive}
