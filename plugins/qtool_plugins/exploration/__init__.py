from qtool.plugin import Exploration, hookimpl
from qtool_plugins.exploration import boltzmann, epsilon

QTOOL_API = 1


@hookimpl
def qtool_exploration() -> dict[str, type[Exploration]]:
    return {
        "constant": epsilon.Constant,
        "linear": epsilon.Linear,
        "greedy": epsilon.Greedy,
        "per_episode": epsilon.PerEpisode,
        "on_success": epsilon.OnSuccess,
        "boltzmann": boltzmann.Boltzmann,
        "ez_greedy": epsilon.EzGreedy,
    }
