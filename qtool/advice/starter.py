"""`qtool init`: writing a first recipe for an environment, with a comment on each choice."""

import math
import os
from typing import Any

from qtool.advice import checkup
from qtool.advice.probe import Probe
from qtool.recipe.inline import inline_toml
from qtool.training.preflight import memory_limit

Line = tuple[str, Any, str]
"""A key, its value, and why."""

_COMMENT_COLUMN = 28
_LARGEST_TABLE = 1000
_ENVIRONMENTS = 8


def starter_recipe(env: dict[str, Any], found: Probe) -> str:
    """Return the recipe's text. `env` has the keys of [env] that the user gave."""
    leaves = found.spaces.leaves
    has_images = any(leaf.picture_axis is not None for leaf in leaves)
    is_table = len(leaves) == 1 and leaves[0].categorical and not leaves[0].shape
    is_table = is_table and int(leaves[0].bounds[1][0] - leaves[0].bounds[0][0]) < _LARGEST_TABLE
    rate = 1e-2 if is_table else 5e-4 if has_images else 1e-3
    tables: dict[str, list[Line]] = {
        "env": [(key, value, "") for key, value in env.items()]
        + [line for line in _env(found) if line[0] not in env],
        "network": _network(found, is_table=is_table, has_images=has_images),
        "replay": [
            ("capacity", _capacity(found), "steps in the replay buffer"),
            ("n_step", 1 if is_table else 3, "higher spreads rewards sooner, with more bias"),
        ],
        "exploration": [
            ("kind", "linear", 'for a goal that is far away, try "ez_greedy"'),
            ("start", 1.0, "ε, the chance of a random action"),
            ("end", 0.2 if is_table else 0.03, "the final ε"),
            ("decay_steps", "20%", "the share of the run over which ε falls"),
        ],
        "agent": [
            ("gamma", 0.99, "looks about 1 / (1 − γ) = 100 steps ahead"),
            ("double", True, "double DQN, against overestimated values"),
            ("loss", "mse", 'learns the mean outcome; "huber" limits the effect of large errors'),
        ],
        "optimizer": [("learning_rate", {"start": rate, "end": rate / 50}, "")],
        "train": [
            ("steps", 100_000, "summed over the parallel environments"),
            ("batch_size", 32 if has_images else 64, "samples in one gradient update"),
            ("every_steps", 32, "steps between two rounds of updates"),
            ("updates", 4 if has_images else 16, "gradient updates in each round"),
            ("target_sync_updates", 20 if is_table else 100, "updates between two target syncs"),
        ],
        "eval": _eval(found),
    }
    masks = ", of which a mask gives the legal ones" if found.is_masked else ""
    spaces = " ".join(found.spaces.describe().split())[:400]
    lines = [f"# For {spaces}{masks}.", "# `qtool plugins` lists every option."]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *map(_write, table)]
    return "\n".join(lines) + "\n"


def _write(line: Line) -> str:
    key, value, why = line
    text = f"{key} = {inline_toml(value)}"
    return f"{text:{_COMMENT_COLUMN - 2}}  # {why}" if why else text


def _env(found: Probe) -> list[Line]:
    lines: list[Line] = [("count", _ENVIRONMENTS, "parallel environments")]
    if found.seconds_per_step > checkup.SLOW_STEP_SECONDS:
        why = f"processes, as a step takes {1000 * found.seconds_per_step:.1f} ms"
        lines.append(("workers", min(os.cpu_count() or 1, _ENVIRONMENTS), why))
    if checkup.lacks_a_step_limit(found):
        typical = len(found.rewards) / len(found.returns) if len(found.returns) > 1 else 100
        limit = int(float(f"{max(10 * typical, 200):.0e}"))
        lines.append(("max_episode_steps", limit, "a guess: the environment has no limit itself"))
    if (scale := checkup.fitting_scale(found.rewards)) != 1:
        lines.append(("reward_scale", scale, "brings rewards near 1, for learning only"))
    if found.solved_return is not None:
        lines.append(("success_return", found.solved_return, "what the table counts as a success"))
    return lines


def _network(found: Probe, *, is_table: bool, has_images: bool) -> list[Line]:
    if is_table:
        return [
            ("kind", "linear", "one dense layer on the one-hot state"),
            ("bias", False, "so that its weights are a table of Q-values"),
        ]
    lines: list[Line] = [
        ("kind", "mlp", "an image goes through a small CNN first" if has_images else ""),
        ("hidden", [128] if has_images else [64, 64], ""),
        ("layer_norm", True, "steadies learning"),
    ]
    if checkup.badly_scaled(found):
        lines.append(("normalize_inputs", True, "the space's bounds do not give the scale"))
    return lines


def _capacity(found: Probe) -> int:
    fitting = memory_limit() / 4 / found.spaces.frame_bytes
    return min(100_000, 10 ** max(math.floor(math.log10(fitting)), 2))


def _eval(found: Probe) -> list[Line]:
    lines: list[Line] = [
        ("every_steps", "5%", "score the greedy policy, and keep the best as best.keras"),
        ("episodes", 24, ""),
    ]
    if found.solved_return is not None:
        lines.append(("stop_at", found.solved_return, "the environment's own threshold for solved"))
    return lines
