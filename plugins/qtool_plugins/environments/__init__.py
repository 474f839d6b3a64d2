from qtool.plugin import Environment, hookimpl
from qtool_plugins.environments.atari import Atari
from qtool_plugins.environments.gymnasium import Gymnasium
from qtool_plugins.environments.vector import Vector

QTOOL_API = 1


@hookimpl
def qtool_environments() -> dict[str, type[Environment]]:
    return {"gymnasium": Gymnasium, "vector": Vector, "atari": Atari}
