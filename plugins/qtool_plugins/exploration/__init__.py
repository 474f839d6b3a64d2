from qtool.plugin import Exploration, hookimpl
from qtool_plugins.exploration.epsilon import Constant, Greedy, Linear


@hookimpl
def qtool_exploration() -> dict[str, type[Exploration]]:
    return {"constant": Constant, "linear": Linear, "greedy": Greedy}
