from qtool.plugin import Agent, hookimpl
from qtool_plugins.agents.dqn import Dqn


@hookimpl
def qtool_agents() -> dict[str, type[Agent]]:
    return {"dqn": Dqn}
