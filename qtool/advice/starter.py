"""`qtool init`: writing a first recipe for an environment, with a comment on each choice."""

import math
import os
import re
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from qtool.advice import checkup
from qtool.advice.probe import Probe
from qtool.memory import memory_limit
from qtool.recipe.inline import inline_toml
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable
from qtool.training.preflight import text_left_out

Line = tuple[str, Any, str]
"""A key, its value, and why."""

_COMMENT_COLUMN = 28
_LARGEST_TABLE = 1000
_ENVIRONMENTS = 8
_LONG_EPISODE = 10_000
_ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?-v\d")
_ATARI_ROW = (160, 3)


def starter_recipe(env: dict[str, Any], found: Probe) -> str:
    """Return the recipe's text. `env` has the keys of [env] that the user gave."""
    leaves = found.spaces.leaves
    has_images = any(leaf.picture_axis is not None for leaf in leaves)
    is_table = len(leaves) == 1 and leaves[0].categorical and not leaves[0].shape
    is_table = is_table and int(leaves[0].bounds[1][0] - leaves[0].bounds[0][0]) < _LARGEST_TABLE
    goal = _goal(found)
    rate = 1e-2 if is_table else 5e-4 if has_images else 1e-3
    tables: dict[str, list[Line]] = {
        "env": [(key, value, "") for key, value in env.items()]
        + [line for line in _env(found, env, goal) if line[0] not in env],
        "network": _network(found, is_table=is_table, has_images=has_images),
        "replay": [
            ("capacity", _capacity(found), "steps in the replay buffer"),
            ("n_step", 1 if is_table else 3, "higher spreads rewards sooner, with more bias"),
        ],
        "exploration": [
            ("kind", "ez_greedy", "holds random actions, as random play found no reward")
            if len(set(found.rewards)) == 1 and not any(found.terminal)
            else ("kind", "linear", 'for a goal that is far away, try "ez_greedy"'),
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
        "eval": _eval(goal),
    }
    masks = ", of which a mask gives the legal ones" if found.is_masked else ""
    spaces = " ".join(found.spaces.describe().split())[:400]
    lines = [f"# For {spaces}{masks}.", "# `qtool plugins` lists every option."]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *map(_write, table)]
    return "\n".join(lines) + "\n"


def starter_notes(choice: Choice[EnvTable], found: Probe) -> Iterator[str]:
    """Yield what the user should hear at once, and not only read in the recipe."""
    if found.spaces.left_out:
        yield text_left_out(found.spaces)
    if fault := found.instances.fault:
        yield f"The recipe uses a single instance of the environment, as {fault}."
    for key, value in found.suggested_options.items():
        yield f"The recipe has env.{key} = {inline_toml(value)}. That is a guess, so check it."
    game = _ATARI_ID.fullmatch(getattr(choice.options, "id", ""))
    if game and found.spaces.leaves[0].shape[1:] == _ATARI_ROW:
        yield (
            "This recipe learns from the game's raw frames. For the usual preprocessing and "
            f"settings, run instead: qtool train atari-nature --set env.id={game[1]}"
        )


def _write(line: Line) -> str:
    key, value, why = line
    text = f"{key} = {inline_toml(value)}"
    return f"{text:{_COMMENT_COLUMN - 2}}  # {why}" if why else text


def _goal(found: Probe) -> float | None:
    """Return the environment's threshold for solved, unless random play already meets it."""
    goal = found.solved_return
    return None if goal is None or (found.returns and fmean(found.returns) >= goal) else goal


def _env(found: Probe, given: dict[str, Any], goal: float | None) -> list[Line]:
    lines: list[Line] = [
        (key, value, "a guess; set it to false if that is wrong")
        for key, value in found.suggested_options.items()
    ]
    if given.get("single_instance"):
        lines.append(("count", 1, ""))
    elif fault := found.instances.fault:
        lines += [("count", 1, ""), ("single_instance", True, " ".join(fault.split()))]
    elif not (found.instances.is_known or given.keys() & {"count", "num_envs", "workers"}):
        why = "to be safe; if its instances are independent, set false here and count = 8"
        lines += [("count", 1, ""), ("single_instance", True, why)]
    else:
        lines.append(("count", _ENVIRONMENTS, "parallel environments"))
        if found.seconds_per_step > checkup.SLOW_STEP_SECONDS:
            why = f"processes, as a step takes {1000 * found.seconds_per_step:.1f} ms"
            lines.append(("workers", min(os.cpu_count() or 1, _ENVIRONMENTS), why))
    if checkup.lacks_a_step_limit(found):
        why = "a guess, as random play met no time limit; evaluations count what it cuts off"
        lines.append(("max_episode_steps", _guessed_limit(found), why))
    if (scale := checkup.fitting_scale(found.rewards)) != 1:
        lines.append(("reward_scale", scale, "brings rewards near 1, for learning only"))
    if goal is not None:
        lines.append(("success_return", goal, "what the table counts as a success"))
    return lines


def _guessed_limit(found: Probe) -> int:
    """Guess a time limit that ends a policy that goes in circles, but not a good one."""
    typical = len(found.rewards) / len(found.returns) if found.returns else 100
    limit = int(float(f"{max(10 * typical, 200):.0e}"))
    # Where rewards come along the way, the better the policy, the longer its episodes may be.
    steps = zip(found.rewards, found.terminal, strict=True)
    pays_to_go_on = any(reward > 0 and not is_terminal for reward, is_terminal in steps)
    return (max if found.returns and pays_to_go_on else min)(limit, _LONG_EPISODE)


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
    gains = [checkup.fitting_gain(contrast) for contrast in checkup.contrasts(found).values()]
    if gains and all(gains):  # the keys apply to all images alike
        lines.append(("center_pictures", True, "subtracts the mean image"))
        lines.append(("picture_gain", min(filter(None, gains)), "the bounds do not give the scale"))
    return lines


def _capacity(found: Probe) -> int:
    fitting = memory_limit() / 4 / found.spaces.frame_bytes
    return min(100_000, 10 ** max(math.floor(math.log10(fitting)), 2))


def _eval(goal: float | None) -> list[Line]:
    lines: list[Line] = [
        ("every_steps", "5%", "score the greedy policy, and keep the best as best.keras"),
        ("episodes", 24, ""),
    ]
    if goal is not None:
        lines.append(("stop_at", goal, "the environment's own threshold for solved"))
    return lines
