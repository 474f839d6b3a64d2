"""An Atari game as a person would see it."""

import numpy as np

from qtool.plugin import Array, require_packages
from qtool_plugins.environments.atari_emulators import Emulators
from qtool_plugins.environments.atari_options import SCREEN_HEIGHT, SCREEN_WIDTH, AtariOptions

_ZOOM = 2


class Screen:
    """The emulators give only the shrunken picture, so one more plays the first copy's game."""

    def __init__(self, options: AtariOptions, *, is_watched: bool, frames_per_second: float):
        if is_watched:
            require_packages("Watching a game", {"pygame": "pygame-ce"})
        whole = {"size": (SCREEN_WIDTH, SCREEN_HEIGHT), "crop_rows": (0, SCREEN_HEIGHT)}
        self._twin = Emulators(options.model_copy(update={**whole, "grey": False}), 1)
        self._window = _Window(options.id, frames_per_second) if is_watched else None

    def reset(self, seed: int) -> None:
        self._twin.reset({0: seed})

    def step(self, action: int) -> None:
        self._twin.step(np.array([action]))
        if self._window:
            self._window.show(self.picture())

    def picture(self) -> Array:
        return self._twin.frames[0].repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1)

    def close(self) -> None:
        self._twin.close()
        if self._window:
            self._window.close()


class _Window:
    def __init__(self, title: str, frames_per_second: float) -> None:
        import pygame

        pygame.display.init()
        pygame.display.set_caption(title)
        self._surface = pygame.display.set_mode((_ZOOM * SCREEN_WIDTH, _ZOOM * SCREEN_HEIGHT))
        self._clock, self._rate = pygame.time.Clock(), frames_per_second

    def show(self, picture: Array) -> None:
        import pygame

        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        self._surface.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (0, 0))
        self._clock.tick(self._rate)
        pygame.display.flip()

    def close(self) -> None:
        import pygame

        pygame.display.quit()
