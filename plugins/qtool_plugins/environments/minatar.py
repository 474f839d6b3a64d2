"""MinAtar's games, made to resume exactly and to be filmed."""

from typing import Any

import gymnasium
import numpy as np

from qtool.plugin import require_packages

_PIXELS_PER_CELL = 32


def register_games() -> None:
    require_packages("MinAtar", {"minatar": "minatar"})
    from minatar.gym import register_envs

    if "MinAtar/Breakout-v1" not in gymnasium.registry:
        register_envs()


class WellBehaved(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A game keeps its generator out of sight, and lets an action stick past an episode's end."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        base: Any = self.unwrapped
        gymnasium.Env.reset(base, seed=seed)
        base.game.last_action = 0
        return self.env.reset(seed=int(base.np_random.integers(2**31)))

    def render(self) -> Any:
        cells = self.env.render()
        if cells is None:
            return None
        picture = (255 * np.asarray(cells)).astype(np.uint8)
        return picture.repeat(_PIXELS_PER_CELL, axis=0).repeat(_PIXELS_PER_CELL, axis=1)
