"""The settings for learning that calibration writes, which depend on the kind of game."""

import math
import os

import psutil

from qtool_plugins.screen.calibration.following import moving_axes
from qtool_plugins.screen.moves import Click, MoveTo, Place
from qtool_plugins.screen.options import ScreenOptions

_PIXELS, _PIXELS_PER_CELL, _LEAST_SIDE, _LONGEST_SIDE = 200, 1.5, 8, 64
_MOST_GAMES = 12
_SHARE_FOR_GAMES = 0.5  # of the cores and the memory. The rest is for learning, and for peaks
_EXPLORING_KEYS = "start = 0.5\nend = 0.005\ndecay_minutes = 3"
_EXPLORING_CLICKS = "start = 1.0\nend = 0.05\ndecay_minutes = 8"
_MASK = "mask_no_ops = true        # after a click that changes nothing, try another place\n"
_TEMPLATE = """\
size = {size}
color = true
steps_per_second = 15
max_episode_steps = {max_episode_steps:_}
count = {count}
history = 2               # a frame stack, so that movement shows
reward_clip = true
{mask}
[network]
convolve = false          # the image is too small to need convolutions
center_pictures = true    # leaves what moves
picture_gain = 8
hidden = [128, 128]
layer_norm = true
dueling = true

[replay]
capacity = 200_000        # holds the whole run
n_step = {n_step}

[exploration]
{exploration}

[agent]
gamma = {gamma}
loss = "mse"
munchausen = true
munchausen_tau = 0.01
munchausen_alpha = 0.6

[optimizer]
kind = "adamw"
learning_rate = {{ start = 1e-3, end = 1e-4, decay_minutes = 15 }}
weight_decay = 0.1

[train]
max_minutes = 15
every_steps = 4
updates = 2
average_tau = 0.005
random_shift = {shift}
window_episodes = 20

[eval]
episodes = 3              # after training
"""


def games_that_fit(cores_per_game: float, bytes_per_game: int) -> int:
    """Return how many games this machine can play in parallel while it learns."""
    by_cores = (os.cpu_count() or 1) / max(cores_per_game, 1e-3)
    by_memory = psutil.virtual_memory().available / max(bytes_per_game, 1)
    return min(max(int(_SHARE_FOR_GAMES * min(by_cores, by_memory)), 1), _MOST_GAMES)


def settings(options: ScreenOptions, window_size: tuple[int, int], count: int) -> str:
    """Return the rest of the recipe: the end of [env], and the other tables."""
    view = options.crop[2:] if options.crop else window_size
    shrinkage = max(math.sqrt(view[0] * view[1] / _PIXELS), 1)
    parts = [part for choices in options.choices for press in choices for part in press.parts]
    places = [part.place or Place(0, 0) for part in parts if isinstance(part, Click | MoveTo)]
    grid = max((place.grid for place in places if place.grid), default=(1, 1))
    sides = (max(s / shrinkage, _PIXELS_PER_CELL * n) for s, n in zip(view, grid, strict=True))
    # A click on a target pays at once, and nearly all of many clicks miss.
    aims = min(grid) > 1
    jumps = max(grid) > 1  # the pointer is anywhere in one step, so there is little to plan
    shift = [0.0, 0.0]  # shifting a fixed background would drown the small objects on it
    if follow := options.follow:  # along an axis on which it stays, a shift only blurs distances
        shift = [0.5 * moves for moves in moving_axes(follow.at, window_size)]
    steps = (options.seconds_of("after") or 0) * options.steps_per_second
    return _TEMPLATE.format(
        size=[min(max(round(side), _LEAST_SIDE), _LONGEST_SIDE) for side in sides],
        max_episode_steps=max(3_000, math.ceil(2 * steps)),
        count=1 if options.is_visible else count,
        n_step=1 if jumps else 2,
        exploration=_EXPLORING_CLICKS if aims else _EXPLORING_KEYS,
        mask=_MASK * (aims and len(options.choices) == 1),
        gamma=0.5 if aims else 0.8 if jumps else 0.9,
        shift=shift,
    )
