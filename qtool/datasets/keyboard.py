"""A window in which a person plays an environment by keyboard."""

import os
from collections.abc import Callable, Mapping
from time import perf_counter, sleep
from typing import Any

import numpy as np

from qtool.errors import InputError
from qtool.experience.spaces import MASK_KEY
from qtool.extras import require_packages
from qtool.plugin import Environment

_USUAL_KEYS = {
    "AcrobotEnv": "left,nothing,right",
    "BlackjackEnv": "s,h",
    "CartPoleEnv": "left,right",
    "CliffWalkingEnv": "up,right,down,left",
    "FrozenLakeEnv": "left,down,right,up",
    "LunarLander": "nothing,left,up,right",
    "MountainCarEnv": "left,nothing,right",
    "TaxiEnv": "down,up,right,left,p,d",
}
_ALIASES = {"enter": "return", "shift": "left shift", "ctrl": "left ctrl", "alt": "left alt"}
_BY_DEFAULT = "1234567890abcdefghijklmnopqrstuvwxyz"
_SMALLEST_WINDOW = 480
_SECONDS_TO_REPEAT, _POLL_SECONDS = 0.25, 0.002


class Quit(Exception):
    """The person has stopped the recording."""


def open_the_display() -> None:
    """Call this before making an environment, which would choose a driver that shows nothing."""
    require_packages("Playing by keyboard", {"pygame": "pygame-ce"})
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    try:
        pygame.display.init()
        has_a_screen = pygame.display.get_driver() not in ("dummy", "offscreen")
    except pygame.error:
        has_a_screen = False
    if not has_a_screen:
        raise InputError(
            "Without --policy a person plays, and there is no display to play on. Use a desktop, "
            "or give --policy file.py:function or a checkpoint."
        )


class Keyboard:
    """Shows the environment, and returns the action whose keys are pressed.

    If an action is "nothing", the environment runs on by the clock, once a first key has begun the
    episode. Otherwise it waits for a key at each step. It always waits while it lacks the focus.
    """

    def __init__(
        self,
        environment: Environment,
        env: Any,
        keys: str | None,
        fps: float | None,
        while_waiting: Callable[[], None],
    ) -> None:
        import pygame

        self._pygame, self._env, self._while_waiting = pygame, env, while_waiting
        self._actions = actions = environment.spaces.actions
        self._period = 1 / (fps or environment.frames_per_second)
        usual = _USUAL_KEYS.get(type(env.unwrapped).__name__, "")
        if actions.is_factored or (actions.count > len(_BY_DEFAULT) and not keys):
            raise InputError(
                "There are too many actions to give each a key. Lower env.bins, or use --policy."
            )
        if not keys:
            is_usual = usual.count(",") + 1 == actions.count and not actions.bins
            keys = usual if usual and is_usual else ",".join(_BY_DEFAULT[: actions.count])
        names = [name.strip().lower() for name in keys.split(",")]
        self._keys = list(map(self._codes, names))
        if len(set(self._keys)) != len(names) or len(names) != actions.count:
            raise InputError(
                f"--keys must name other keys for each of the {actions.count} actions, in their "
                "order, as in nothing,left,right,left+space."
            )
        meanings = (f"{name} = {actions.decode(number)}" for number, name in enumerate(names))
        self.help = f"Keys and actions: {', '.join(meanings)}."
        self._window: Any = None
        self._down: dict[int, float] = {}
        """When each key that is down may begin to repeat."""
        self._due = self._total = 0.0

    def _codes(self, name: str) -> frozenset[int]:
        parts = () if name in ("nothing", "none") else map(str.strip, name.split("+"))
        try:
            return frozenset(self._pygame.key.key_code(_ALIASES.get(own, own)) for own in parts)
        except ValueError:
            raise InputError(
                f"--keys: `{name[:40]}` is no key. Use names such as left, space, a, 1 or nothing."
            ) from None

    def __call__(self, observation: Any, info: Mapping[str, Any], reward: float | None) -> Any:
        is_first, legal = reward is None, info.get(MASK_KEY, [True] * len(self._keys))
        self._total = 0.0 if reward is None else self._total + reward
        self._draw(f"return {self._total:.4g}" + " - press a key to begin" * is_first)
        runs_on = frozenset() in self._keys
        tapped: set[int] = set()
        while True:
            tapped |= self._listen()
            now, has_focus = perf_counter(), self._pygame.key.get_focused()
            if has_focus and (tapped or not is_first) and (now >= self._due or not runs_on):
                held = (
                    key for key, at in self._down.items() if runs_on or now >= max(at, self._due)
                )
                pressed, tapped = tapped.union(held), set()
                found = [a for a, keys in enumerate(self._keys) if keys <= pressed and legal[a]]
                if found:
                    self._due = max(self._due, now - self._period / 2) + self._period
                    return self._actions.decode(max(found, key=lambda a: len(self._keys[a])))
            sleep(_POLL_SECONDS)

    def _listen(self) -> set[int]:
        """Return the keys that went down since the last call, so that no short tap is missed."""
        self._while_waiting()
        pygame, tapped = self._pygame, set()
        for event in pygame.event.get():
            if event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE:
                raise Quit
            if event.type == pygame.KEYDOWN:
                tapped.add(event.key)
                self._down[event.key] = perf_counter() + _SECONDS_TO_REPEAT
            elif event.type == pygame.KEYUP:
                self._down.pop(event.key, None)
            elif event.type == pygame.WINDOWEXPOSED:
                pygame.display.flip()
        return tapped

    def _draw(self, status: str) -> None:
        pygame, image = self._pygame, self._env.render()
        if np.ndim(image) != 3:
            raise InputError(
                "The environment gives no image to play by. Let `render` return one in the mode "
                '"rgb_array", or use --policy.'
            )
        surface = pygame.surfarray.make_surface(np.swapaxes(image[..., :3], 0, 1))
        surface = pygame.transform.scale_by(surface, max(_SMALLEST_WINDOW // max(image.shape), 1))
        if self._window is None or self._window.get_size() != surface.get_size():
            self._window = pygame.display.set_mode(surface.get_size())
        self._window.blit(surface, (0, 0))
        pygame.display.set_caption(f"qtool: {status}")
        pygame.display.flip()
