from qtool.plugin import Agent, hookimpl
from qtool_plugins.agents.c51 import C51
from qtool_plugins.agents.dqn import Dqn
from qtool_plugins.agents.quantile import Iqn, Quantile

QTOOL_API = 1


@hookimpl
def qtool_agents() -> dict[str, type[Agent]]:
    return {"dqn": Dqn, "c51": C51, "quantile": Quantile, "iqn": Iqn}
