from qtool.plugin import Environment, hookimpl
from qtool_plugins.environments.atari import Atari
from qtool_plugins.environments.gymnasium import Gymnasium

QTOOL_API = 1


@hookimpl
def qtool_environments() -> dict[str, type[Environment]]:
    return {"gymnasium": Gymnasium, "atari": Atari}
