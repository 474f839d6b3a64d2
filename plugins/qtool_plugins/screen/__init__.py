"""Environments that play a desktop game through screen capture, keyboard and mouse."""

from qtool.plugin import Environment, hookimpl

QTOOL_API = 1


@hookimpl
def qtool_environments() -> dict[str, type[Environment]]:
    from qtool_plugins.screen.dino import Dino
    from qtool_plugins.screen.environment import Screen

    return {"screen": Screen, "dino": Dino}
