"""The settings for learning that calibration writes, which depend on the kind of game."""

import math

from qtool_plugins.screen.options import ScreenOptions

_PIXELS = 200
_TEMPLATE = """\
size = {size}
color = true
steps_per_second = 15
count = {count}
history = 2               # a frame stack, so that movement shows
max_episode_steps = 3_000

[network]
convolve = false          # the image is too small to need convolutions
center_pictures = true
picture_gain = 8
hidden = [128, 128]
layer_norm = true
dueling = true

[replay]
n_step = 3

[exploration]
start = 0.5
end = 0.005
decay_minutes = 3

[agent]
gamma = 0.95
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
every_steps = 2
updates = 1
average_tau = 0.005
random_shift = 0.5
window_episodes = 20

[eval]
episodes = 3              # after training
"""


def settings(options: ScreenOptions, view_size: tuple[int, int]) -> str:
    """Return the rest of the recipe: the end of [env], and the other tables."""
    shrinkage = max(math.sqrt(view_size[0] * view_size[1] / _PIXELS), 1)
    size = [max(round(side / shrinkage), 8) for side in view_size]
    return _TEMPLATE.format(size=size, count=1 if options.is_visible else 4)
