from qtool.plugin import Replay, hookimpl
from qtool_plugins.replay.episodes import Episodes
from qtool_plugins.replay.returns import LambdaCache, Rollout
from qtool_plugins.replay.sweep import Sweep
from qtool_plugins.replay.transitions import Prioritized, Uniform

QTOOL_API = 1


@hookimpl
def qtool_replay() -> dict[str, type[Replay]]:
    return {
        "uniform": Uniform,
        "prioritized": Prioritized,
        "episodes": Episodes,
        "sweep": Sweep,
        "lambda_cache": LambdaCache,
        "rollout": Rollout,
    }
