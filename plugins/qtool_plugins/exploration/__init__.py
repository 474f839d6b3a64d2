from qtool.plugin import Exploration, hookimpl
from qtool_plugins.exploration.boltzmann import Boltzmann
from qtool_plugins.exploration.epsilon import Constant, Greedy, Linear, OnSuccess, PerEpisode
from qtool_plugins.exploration.ez_greedy import EzGreedy

QTOOL_API = 1


@hookimpl
def qtool_exploration() -> dict[str, type[Exploration]]:
    return {
        "constant": Constant,
        "linear": Linear,
        "greedy": Greedy,
        "per_episode": PerEpisode,
        "on_success": OnSuccess,
        "boltzmann": Boltzmann,
        "ez_greedy": EzGreedy,
    }
