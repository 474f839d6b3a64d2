from qtool.plugin import Replay, hookimpl
from qtool_plugins.replay.uniform import Uniform


@hookimpl
def qtool_replay() -> dict[str, type[Replay]]:
    return {"uniform": Uniform}
