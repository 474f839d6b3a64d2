"""Writing a first recipe for an environment, with a comment on each choice."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np

from qtool.advice import checkup
from qtool.advice.probe import MOST_CODES, Probe
from qtool.experience.actions import bins_by_dimension
from qtool.experience.spaces import board_of
from qtool.memory import memory_limit
from qtool.plugin import Leaf, Spaces
from qtool.plugin.references import is_in_this_process_only
from qtool.recipe.inline import inline_toml
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable
from qtool.training.aliasing import ALIASING, sequences_for
from qtool.training.preflight import text_left_out

Line = tuple[str, Any, str]
"""A key, its value, and why."""

_COMMENT_COLUMN = 28
_LARGEST_TABLE = 1000
_SHORT_EPISODE, _LONG_EPISODE = 10, 10_000
_N_STEP = 3
_USUAL_MEMORY = 50
VECTOR_COUNT = 64
_KEPT_FOR_A_GAME = ("max_minutes", "report_every_steps", "checkpoint_every_steps")
_GAME_LEARNING_RATE = [[0, 2e-3], [1_000_000, 7e-4], [3_000_000, 2e-4]]
_MINUTES = 9  # starting and the last evaluation must fit in ten
_FEWEST_CODED_NUMBERS, _MOST_CODED_FEATURES = 9, 20_000
_LARGEST_BOARD_SIDE, _MOST_PAIRS_OF_KINDS, _MOST_PAIRS_IN_CELLS = 24, 256, 10_000
_CAPACITIES = (100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000)
_FEWEST_REPEATED_NO_OPS, _LEAST_SHARE_REWARDED = 20, 0.1
_FACTORED_GUESS = (
    "A head for each dimension of the actions usually learns sooner. If a choice pays only "
    "together with certain others, set it to false."
)
_ATARI_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(\w+?)(?:NoFrameskip|Deterministic)?-v\d")
_ATARI_ROW = (160, 3)


def starter_recipe(
    env: dict[str, Any], found: Probe, memory: Any = None, why_the_kind: str = ""
) -> str:
    """Return the recipe's text. `env` has the keys of [env] that the user gave.

    `memory` is the user's value for `network.memory`, if any.
    """
    task = _Task(found, env, memory)
    tables: dict[str, list[Line]] = {
        "env": [(key, value, why_the_kind * (key == "kind")) for key, value in env.items()]
        + [line for line in _env(task, env) if line[0] not in env],
        "network": _network(task),
        "replay": _replay(task),
        "exploration": _exploration(task),
        "agent": _agent(task),
        "optimizer": [("learning_rate", _learning_rate(task), "at these steps")],
        "train": _train(task),
        "eval": _eval(task),
    }
    if found.is_a_game:
        tables |= _for_a_game(task)
    return recipe_text_of(tables, found.spaces, is_masked=found.is_masked)


def recipe_text_of(
    tables: dict[str, list[Line]], spaces: Spaces, *, is_masked: bool = False
) -> str:
    masks = ", of which a mask gives the legal ones" if is_masked else ""
    described = " ".join(spaces.describe().split())[:400]
    lines = [f"# For {described}{masks}.", "# `qtool plugins` lists every option."]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *map(_write, table)]
    return "\n".join(lines) + "\n"


def _against_aliasing(found: Probe, env: dict[str, Any], memory: Any) -> dict[str, Any]:
    """Choose a frame stack where one will do, as it learns sooner, and otherwise memory."""
    if not found.aliasing.history or memory or found.is_a_game:
        return {}
    if not found.aliasing.needs_memory and "history" not in env:
        return {"env.history": found.aliasing.history}
    return {"network.memory": "gru"} if memory is None else {}


def starter_notes(
    choice: Choice[EnvTable], found: Probe, env: dict[str, Any], memory: Any
) -> Iterator[str]:
    """Yield what the user should hear at once, and not only read in the recipe."""
    for key, value in _against_aliasing(found, env, memory).items():
        yield f"{ALIASING} So the recipe has {key} = {inline_toml(value)}."
    if found.spaces.left_out:
        yield text_left_out(found.spaces)
    if fault := found.instances.fault:
        yield f"The recipe uses a single instance of the environment, as {fault}."
    for key, value in found.suggested_options.items():
        check = _FACTORED_GUESS if key == "factored" else "That is a guess, so check it."
        yield f"The recipe has env.{key} = {inline_toml(value)}. {check}"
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


class _Task:
    """What the choices go by. None of it depends on the units of rewards or observations."""

    def __init__(self, found: Probe, given: dict[str, Any], memory: Any) -> None:
        added = _against_aliasing(found, given, memory)
        self.added_history, memory = added.get("env.history"), added.get("network.memory", memory)
        self.found, self.memory, leaves = found, memory, found.spaces.leaves
        is_one_category = len(leaves) == 1 and leaves[0].categorical and not leaves[0].shape
        history = max(given.get("history", 1), given.get("frame_stack", 1), self.added_history or 1)
        is_small = np.ptp(leaves[0].bounds) < _LARGEST_TABLE if is_one_category else False
        self.is_table = bool(is_small) and history == 1 and not memory
        self.codes = {leaf.name: codes for leaf in leaves if (codes := _codes(leaf, found))}
        self.images = [leaf for leaf in leaves if leaf.picture_axis is not None]
        self.has_photos = any(map(is_a_photo, self.images))
        coded = [leaf for leaf in leaves if leaf.name in self.codes]
        self.boards = {leaf.name: board for leaf in coded if (board := board_of(leaf))}
        self.reach = self._reach(history)
        """`network.reach`, or 0 if the `board` network does not suit the observation."""
        actions = found.spaces.actions
        self.bins = [len(bins) for bins in bins_by_dimension(actions) if bins]
        """The number of bins of each Box dimension of the actions."""
        self._may_mask = given.get("mask_no_ops", True) and not (
            actions.is_factored or self.bins or found.is_a_game
        )
        self.inputs = sum(self._features(leaf) for leaf in leaves)
        self.is_slow = found.seconds_per_step > checkup.SLOW_STEP_SECONDS
        self.limit = found.max_episode_steps or (max(found.lengths) if found.truncates else None)
        """The environment's own time limit."""
        self.length = fmean(found.lengths or [_LONG_EPISODE])
        """The mean length of an episode of random play."""
        self.steps_per_update = 8 if self.inputs > 64 else 4
        # More updates pay only if a step costs as much as one, whose cost grows with the inputs.
        if found.seconds_per_step > checkup.SLOW_STEP_SECONDS * max(1, self.inputs / 128):
            self.steps_per_update = 2
        if self.has_photos:
            self.steps_per_update = 8 if self.is_slow else 16
        if self.is_table:
            self.steps_per_update = 4
        self.batch_size = 32 if self.has_photos else 128
        if memory:
            reach = found.aliasing.history or min(self.length, _USUAL_MEMORY)
            self.sequence_steps, self.batch_size = sequences_for(math.ceil(reach))
            self.steps_per_update *= 4

    def _reach(self, history: int) -> int:
        has_other_images = any(leaf.name not in self.boards for leaf in self.images)
        if not self.boards or self.has_photos or has_other_images:
            return 0
        pairs = work = 0
        for name, (shape, axis) in self.boards.items():
            cells = shape[axis] * shape[axis + 1]
            kinds = history * math.prod(shape) // cells * (len(self.codes[name]) - 1)
            pairs, work = pairs + kinds**2, work + cells * kinds**2
        if pairs > _MOST_PAIRS_OF_KINDS or work > _MOST_PAIRS_IN_CELLS:
            return 0
        return 2 if pairs <= _MOST_PAIRS_OF_KINDS / 4 else 1

    def _features(self, leaf: Leaf) -> int:
        if leaf.categorical:
            return int((leaf.bounds[1] - leaf.bounds[0] + 1).sum())
        return math.prod(leaf.shape) * (len(self.codes.get(leaf.name, (0, 1))) - 1)

    @property
    def gamma(self) -> float:
        """Look about half an episode ahead."""
        return round(min(max(1 - 2 / self.limit, 0.97), 0.995), 3) if self.limit else 0.99

    @property
    def is_sparse(self) -> bool:
        """Whether nearly all steps of random play had one reward, and most episodes one return."""
        shares = ((self.found.rewards, 0.995), (self.found.returns, 0.5))
        return all(max(Counter(of).values(), default=1) > most * len(of) for of, most in shares)

    @property
    def has_noisy_returns(self) -> bool:
        """Whether the targets will vary much. In a table, only chance makes them vary."""
        return not self.is_sparse and (self.found.is_stochastic or not self.is_table)

    @property
    def has_no_ops(self) -> bool:
        """Whether some actions are sure to change nothing. A table learns that exactly."""
        repeats = self.found.repeated_no_ops
        if self.is_table or self.memory:  # where memory is needed, they may change what is hidden
            return False
        return len(repeats) >= _FEWEST_REPEATED_NO_OPS and all(repeats)

    @property
    def has_illegal_moves(self) -> bool:
        """Whether those actions are never worth taking: others often earn more, and never less.

        With rare rewards, random play may have missed a goal at which it pays to stay.
        """
        found = self.found
        if not (self.has_no_ops and self._may_mask) or max(found.no_op_rewards) > 0:
            return False
        steps, least = zip(found.rewards, found.terminal, strict=True), min(found.no_op_rewards)
        if any(reward < least and not is_last for reward, is_last in steps):
            return False
        return fmean(reward > 0 for reward in found.rewards) > _LEAST_SHARE_REWARDED

    @property
    def has_cheap_no_ops(self) -> bool:
        """Whether those actions have no reward that warns of them."""
        usual = max(map(abs, self.found.rewards), default=0)
        return self.has_no_ops and max(map(abs, self.found.no_op_rewards)) <= usual / 10


def is_a_photo(leaf: Leaf) -> bool:
    """Tell an image that needs convolutions from a board, or from a long table with few columns."""
    short, long = sorted(leaf.shape[leaf.picture_axis :][:2])
    return long > _LARGEST_BOARD_SIDE and short > _LARGEST_BOARD_SIDE / 2


def _codes(leaf: Leaf, found: Probe) -> list[float] | None:
    """Return the codes of an array that had few different values, with the commonest first."""
    counts, size = found.values.get(leaf.name, Counter[float]()), math.prod(leaf.shape)
    if len(counts) < 2 or size < _FEWEST_CODED_NUMBERS:
        return None
    low, high = float(leaf.bounds[0].min()), float(leaf.bounds[1].max())

    def is_rarer(code: float) -> bool:
        return counts[code] < max(counts.values())

    if leaf.categorical:  # it needs codes only to be seen as a board
        every = range(int(low), int(high) + 1)
        return sorted(every, key=is_rarer) if board_of(leaf) and len(every) <= MOST_CODES else None
    if leaf.picture_axis is not None and max(leaf.shape) > _LARGEST_BOARD_SIDE and len(counts) > 4:
        return None
    codes = sorted(counts)
    # Better play may go further along a series such as 1, 2, 3 or 2, 4, 8.
    gaps = np.diff(codes[-5:])
    if len(gaps) == 4 and np.allclose(ratios := gaps[1:] / gaps[:-1], ratios[-1], rtol=0.01):
        for _ in range(4):
            following = codes[-1] + (codes[-1] - codes[-2]) * round(float(ratios[-1]), 1)
            codes += [following] * (following <= high)
    # A far code on each open side keeps the values that only better play reaches apart.
    if len(codes) > 2:
        far = 4 * (codes[-1] - codes[0])
        codes += [min(codes[-1] + far, high)] * (codes[-1] < high)
        codes += [max(codes[0] - far, low)] * (low < codes[0] != 0)
    if size * (len(codes) - 1) > _MOST_CODED_FEATURES:
        return None
    codes.sort(key=is_rarer)
    shortest = (float(str(np.float32(code))) for code in codes)
    distinct = dict.fromkeys(shortest)  # a bound may differ from a code only in float64
    return [int(code) if code.is_integer() and abs(code) < 1e15 else code for code in distinct]


def _env(task: _Task, given: dict[str, Any]) -> list[Line]:
    found, is_vector = task.found, given.get("kind") == "vector"
    lines: list[Line] = [
        (key, value, "a guess; set it to false if that is wrong")
        for key, value in found.suggested_options.items()
    ]
    if task.added_history:
        lines.append(("history", task.added_history, "frames, as one does not tell states apart"))
    if task.bins and min(task.bins) > 1:
        bins = task.bins[0] if len(set(task.bins)) == 1 else task.bins
        lines.append(("bins", bins, "values that each Box dimension of an action can take"))
    if found.spaces.actions.is_factored and "factored" not in found.suggested_options:
        lines.append(
            ("factored", True, "a head for each dimension, as there are many combinations")
        )
    if given.get("single_instance"):
        lines.append(("count", 1, ""))
    elif fault := found.instances.fault:
        lines += [("count", 1, ""), ("single_instance", True, " ".join(fault.split()))]
    elif not (found.instances.is_known or given.keys() & {"count", "num_envs", "workers"}):
        why = "to be safe; if its instances are independent, set false here and count = 8"
        lines += [("count", 1, ""), ("single_instance", True, why)]
    else:
        if "num_envs" not in given:
            count = 8 if task.is_slow else 64 if found.is_a_game else 16
            lines.append(("count", VECTOR_COUNT if is_vector else count, "parallel environments"))
        if task.is_slow and not (is_vector or is_in_this_process_only(given["id"])):
            why = f"processes, as a step takes {1000 * found.seconds_per_step:.1f} ms"
            lines.append(("workers", min(os.cpu_count() or 1, 8), why))
    if checkup.lacks_a_step_limit(found) and not is_vector:  # which must truncate by itself
        why = "a guess, as random play met no time limit; evaluations count what it cuts off"
        lines.append(("max_episode_steps", _guessed_limit(found), why))
    if task.has_illegal_moves:
        lines.append(("mask_no_ops", True, "some actions change nothing, and would be repeated"))
    goal = found.solved_return
    if goal is not None and not (found.returns and fmean(found.returns) >= goal):
        lines.append(("success_return", goal, "the environment's own threshold for solved"))
    return lines


def _guessed_limit(found: Probe) -> int:
    """Guess a time limit that ends a policy that goes in circles, but not a good one."""
    typical = len(found.rewards) / len(found.returns) if found.returns else 100
    limit = int(float(f"{max(10 * typical, 200):.0e}"))
    # Where rewards come along the way, the better the policy, the longer its episodes may be.
    steps = zip(found.rewards, found.terminal, strict=True)
    pays_to_go_on = any(reward > 0 and not is_terminal for reward, is_terminal in steps)
    return (max if found.returns and pays_to_go_on else min)(limit, _LONG_EPISODE)


def _network(task: _Task) -> list[Line]:
    head: list[Line] = [
        ("dueling", True, "separate outputs for the state's value and the actions' advantages"),
        ("normalize_values", True, "so that the rewards' units do not matter"),
    ]
    if task.has_noisy_returns and not task.found.is_a_game:
        scale = 0.3 if task.is_table else 0.2
        head.append(("advantage_scale", scale, "so that noisy returns change the policy less"))
    if task.is_table:
        return [
            ("kind", "linear", "a table of Q-values: one layer on the one-hot state"),
            ("bias", False, "so that each state has its own weights"),
            *head,
        ]
    lines: list[Line] = [("kind", "mlp", ""), ("hidden", [128, 128], "")]
    if task.found.is_a_game and task.boards and not task.memory:
        return [
            ("kind", "cnn", "finds the same pattern anywhere on the board"),
            ("convolutions", [[96, 4, 1]], "[filters, kernel, stride]"),
            lines[1],
            *head,
            ("codes", task.codes, "read as categories"),
        ]
    if task.reach:
        lines[0] = ("kind", "board", "also sees where the pieces are relative to each other")
        lines.append(("reach", task.reach, "the longest distance within a pair of pieces"))
    elif task.has_photos:
        lines = [("kind", "mlp", "an image goes through a small CNN first"), ("hidden", [256], "")]
    elif task.images or task.boards:
        lines.append(("convolve", False, "on so small an image, dense layers learn sooner"))
    if task.memory:
        lines[1] = ("hidden", lines[1][1][:1], "")
        lines.append(("memory", task.memory, "for observations that do not tell states apart"))
    lines += [("layer_norm", True, "steadies learning"), *head]
    if task.codes:
        lines.append(("codes", task.codes, "read as categories"))
    others = [
        leaf
        for leaf in task.found.spaces.leaves
        if not (leaf.categorical or leaf.name in task.codes)
    ]
    photos = [leaf.name for leaf in others if leaf in task.images and task.has_photos]
    if len(others) > len(photos):
        lines += [
            ("normalize_inputs", True, "so that the observations' units do not matter"),
            ("normalize_epsilon", 1e-30, "however small they are"),
        ]
    if photos:
        contrast = max(checkup.contrasts(task.found).get(name, 1) for name in photos) or 1
        lines.append(("center_pictures", True, "subtracts the mean image"))
        gain = min(float(f"{2 / contrast:.1e}"), 1e6)
        lines.append(("picture_gain", gain, "brings the contrast near 1"))
    return lines


def _replay(task: _Task) -> list[Line]:
    fitting = min(memory_limit() / 4, 1e9) / task.found.spaces.frame_bytes
    if task.memory:  # the stored hidden states go out of date
        fitting = min(fitting, 30_000)
    capacity = max(steps for steps in _CAPACITIES if steps <= max(fitting, _CAPACITIES[0]))
    # In very short episodes, more steps would only add the cost of exploring to the targets.
    n_step = 1 if task.is_table or task.reach or task.length < _N_STEP else _N_STEP
    lines: list[Line] = [
        ("capacity", capacity, "steps in the replay buffer"),
        ("n_step", n_step, "higher spreads rewards sooner, with more bias"),
    ]
    if task.memory:
        lines.append(("sequence_steps", task.sequence_steps, "longer than it must remember for"))
    if task.has_cheap_no_ops and not task.has_illegal_moves:
        lines.append(("no_op_weight", 0.3, "some actions change nothing, and would be repeated"))
    return lines


def _exploration(task: _Task) -> list[Line]:
    return [
        ("kind", "novelty", "ε-greedy that holds its random actions, and seeks new states"),
        ("decay_steps", 20_000, "steps over which ε falls"),
        ("share", 0.3, "of the episodes seek new states, as random play met few rewards")
        if task.is_sparse
        else ("share", 0.05, "of the episodes seek new states; raise it for a far goal"),
    ]


def _agent(task: _Task) -> list[Line]:
    horizon = round(1 / (1 - task.gamma))
    return [
        ("gamma", task.gamma, f"looks about 1 / (1 − γ) = {horizon} steps ahead"),
        ("double", True, "double DQN, against overestimated values"),
        ("loss", "mse", 'learns the mean outcome; "huber" limits the effect of large errors'),
        ("advantage", 0.7 if task.is_table else 0.5, "widens the gap to the best action"),
    ]


def _learning_rate(task: _Task) -> list[list[float]]:
    """Fall with the updates, as the length of the run is not known."""
    rate = 5e-4 if task.has_photos else 1e-3
    falls = ((0, 1), (20_000, 2), (100_000, 5), (500_000, 10))
    if task.is_table:  # it fits soon, and must then average out chance
        rate, falls = 1e-2, ((0, 1), (5000, 2), (20_000, 8), (100_000, 25))
    return [[updates * task.steps_per_update, rate / fall] for updates, fall in falls]


def _train(task: _Task) -> list[Line]:
    return [
        ("max_minutes", _MINUTES, "at most; eval.patience_steps usually ends it sooner"),
        (
            "batch_size",
            task.batch_size,
            f"{'sequences' if task.memory else 'samples'} in one gradient update",
        ),
        ("every_steps", 64, "steps between two rounds of updates"),
        ("updates", 64 // task.steps_per_update, "gradient updates in each round"),
        ("target_sync_updates", 20 if task.is_table else 50, "updates between two target syncs"),
        ("average_tau", 0.01, "acts with a moving average of the weights"),
        ("report_every_steps", 2000, ""),
        ("checkpoint_every_steps", 0, "saves by the clock instead"),
        ("checkpoint_every_minutes", 2, ""),
    ]


def _eval(task: _Task) -> list[Line]:
    patience = 25_000 * task.steps_per_update
    # Very short episodes cost little, and are mostly chance, as in a game of cards.
    episodes = 64 * min(max(round(_SHORT_EPISODE / task.length), 1), 8)
    return [
        ("every_steps", 5000, "score the greedy policy, and keep the best as best.keras"),
        ("episodes", episodes, "at most"),
        ("time_share", 0.15, "of the run at most goes to evaluations"),
        ("patience_steps", patience, "stop when they have not improved for at least this long"),
    ]


def _for_a_game(task: _Task) -> dict[str, list[Line]]:
    """Return the tables that differ in self-play, where the opponent changes as the agent does."""
    depth = (
        4 if task.length <= _SHORT_EPISODE else 2 if task.found.spaces.actions.count < 100 else 1
    )
    opponent = {"opponent": "self", "search_depth": depth, "count": 32}
    tables: dict[str, list[Line]] = {
        "eval": [
            ("every_steps", 25_000, "play a search, and keep the best as best.keras"),
            ("episodes", 128, "at most, from both seats and with random openings"),
            ("time_share", 0.15, "of the run at most goes to evaluations"),
            (
                "patience_steps",
                20_000 * round(min(task.length, 100)),
                "stop when they do not improve",
            ),
            ("env", opponent, 'here "self" is a search, if the game can be copied'),
        ]
    }
    if task.memory:  # against an opponent, with the usual settings for sequences
        return tables
    if task.is_table or task.length <= _SHORT_EPISODE:  # every position can be tried
        why = "so high that all positions come up; one-step targets allow for that"
        return tables | {
            "replay": [("capacity", 100_000, "steps in the replay buffer")],
            "exploration": [("kind", "constant", ""), ("epsilon", 0.6, why)],
        }
    return tables | {
        "replay": [
            ("kind", "lambda_cache", "λ-returns, which bring a game's result to its early moves"),
            ("capacity", 50_000, "small, as old games were played worse"),
            ("trace_lambda", 0.6, "higher relies more on the moves that were played"),
            ("block_steps", 32, ""),
        ],
        "exploration": [
            ("kind", "boltzmann", "varies the good moves, and rarely makes a losing one"),
            ("temperature", round(0.15 * max(map(abs, task.found.returns or [1])), 6) or 0.15, ""),
        ],
        "agent": [
            ("gamma", round(1 - 1 / max(task.length, 20), 3), "for each move"),
            ("loss", "mse", ""),
        ],
        "train": [
            *(line for line in _train(task) if line[0] in _KEPT_FOR_A_GAME),
            ("batch_size", 256, "samples in one gradient update"),
            ("every_steps", 2048, "steps between two rounds of updates"),
            ("updates", 32, "gradient updates in each round"),
        ],
        "optimizer": [("learning_rate", _GAME_LEARNING_RATE, "at these steps")],
    }
