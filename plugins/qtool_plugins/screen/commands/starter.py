"""Writes the starter recipe that `qtool screen calibrate` produces."""

import json
import math
import os
from itertools import chain
from pathlib import Path
from typing import Any

from qtool.plugin import InputError
from qtool_plugins.screen.vision import unpack

_CELLS = 256
_IMAGE_KEYS = {"game_over": "picture", "score": "digits"}
_WHERE = ("launch", "visible", "display_size", "monitor", "region")
_ORDER = (*_WHERE, "actions", "start", "restart", *_IMAGE_KEYS)
_LEARNING = """\
steps_per_second = 15
history = 3               # enough to see movement
action_cost = 0.01        # press no key without a reason

[network]
convolve = false          # so few cells need no convolutions
hidden = [128, 128]
layer_norm = true
dueling = true

[replay]
n_step = 2

[exploration]
start = 0.2
end = 0.001
decay_steps = "20%"

[agent]
gamma = 0.95
double = true
loss = "mse"
advantage = 0.5

[optimizer]
learning_rate = { start = 1e-3, end = 1e-4 }

[train]
steps = 15_000            # enough for a simple game; the dinosaur takes ten times as many
every_steps = 2
updates = 1
average_tau = 0.01
window_episodes = 20

[eval]
episodes = 3              # after training
"""


def _image_path(path: Path, key: str) -> Path:
    return path.with_name(f"{path.stem}-{key.replace('_', '-')}.png")


def check_is_free(path: Path) -> None:
    # Lazily, because a path such as "." exists but has no name to derive an image's from.
    for file in chain([path], (_image_path(path, key) for key in _IMAGE_KEYS)):
        if os.path.lexists(file):
            raise InputError(f"{file} exists, and is never overwritten. Name another recipe.")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"{path.parent} is no folder that can be written to. Name another.")


def write(path: Path, table: dict[str, Any], *, is_visible: bool, only_survives: bool) -> None:
    """Write the recipe, and its images as files beside it."""
    check_is_free(path)
    env: dict[str, Any] = {"kind": "screen"} | {key: table[key] for key in _ORDER if table.get(key)}
    width, height = table["region"][2:]
    shrinkage = max(math.sqrt(width * height / _CELLS), 1)
    env["size"] = [max(round(side / shrinkage), 1) for side in (width, height)]
    rest = {
        "filters": ["contrast"],
        "reward": {"score" if "score" in table else "step": 1},
        "learning_reward": {"end": -1} if only_survives else {"score": 1, "end": -1},
        **({} if only_survives else {"reward_clip": True}),
        "count": 1 if is_visible else 3,
    }
    for key, name in _IMAGE_KEYS.items():
        if image := table.get(key, {}).get(name):
            unpack(image).save(file := _image_path(path, key))
            env[key] = table[key] | {name: file.name}
    lines = "".join(f"{key} = {_inline(value)}\n" for key, value in (env | rest).items())
    path.write_text(f"[env]\n{lines}{_LEARNING}", encoding="utf-8")


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_inline(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
