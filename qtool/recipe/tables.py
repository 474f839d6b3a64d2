"""The keys that qtool itself declares in each table. All other keys are a plugin's options."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, ValidationInfo, field_validator, model_validator

from qtool.backend import Backend
from qtool.plugin import Count, FilePath, Fraction, Options, Schedule, StepCount, as_written
from qtool.plugin.options import DEFAULT_RUN_STEPS

MAX_SEED = 2**63 - 1
ENV_ALIASES = {"num_envs": "count", "frame_stack": "history"}
"""Other spellings of keys of [env], each with its canonical key."""
_STEPS_PER_SAVE = 2000  # of each environment, so that thousands are not saved every few steps
_Code = Annotated[float, Field(ge=-1e30, le=1e30)]


def info_objective(text: str) -> tuple[str, int] | None:
    """Parse "info.NAME" to (NAME, 1) and "min:info.NAME" to (NAME, -1). Other text gives None."""
    match = re.fullmatch(r"(min:)?info\.(.+)", text)
    return (match[2], -1 if match[1] else 1) if match else None


class TopLevel(Options):
    seed: int = Field(default=0, ge=0, le=MAX_SEED)
    """The seed of every random number generator in the run."""
    backend: Backend | None = None
    """The Keras backend. Left out: the variable KERAS_BACKEND, or else the first of these that
    is installed."""


class EnvTable(Options):
    count: Count = Field(default=1, le=65_536)
    """The number of parallel environments, also spelled `num_envs`. They step together, so a
    run can be longer than `train.steps` by less than this."""
    workers: int = Field(default=0, ge=0, le=256)
    """The number of worker processes that run the environments, which helps if a step takes
    milliseconds. 0: run them in the main process."""
    single_instance: bool | None = None
    """Use one instance of the environment for both training and evaluation, as for a game that
    exists only once. Left out: do so if a second one fails to open, or disturbs the first."""
    history: Count = Field(default=1, le=256)
    """How many of the latest observations the network sees, also spelled `frame_stack`."""
    mask_no_ops: bool = False
    """Mask an action that left the observation unchanged, until the observation changes, as for an
    illegal move in a game that has no action mask. Leave it off where waiting can pay."""
    success_return: float | None = None
    """An episode counts as a success if its return is at least this, unless its `info` has
    `is_success`. Left out: a return above 0, but a success rate is then shown only while all
    returns are 1, 0 or −1, and one is 1."""
    reward_scale: float = Field(default=1.0, gt=0)
    """Multiply the rewards by this for learning. Reported returns are not affected."""
    reward_clip: bool | float = False
    """Clip the scaled rewards to ± this (true: 1) for learning only."""
    action_cost: float | list[float] = 0.0
    """Subtract this from the scaled and clipped reward, for learning only. A number is the cost of
    every action but the first. A list gives the cost of each action."""

    @model_validator(mode="before")
    @classmethod
    def _count_a_single_instance(cls, table: dict[str, Any]) -> dict[str, Any]:
        return table | {"count": 1} if table.get("single_instance") is True else table

    @field_validator("action_cost", mode="plain")
    @classmethod
    def _check_action_cost(cls, value: Any) -> float | list[float]:
        costs = value if isinstance(value, list) else [0 if value is False else value]
        if not all(type(cost) in (int, float) and abs(cost) < 1e38 for cost in costs):
            raise ValueError("must be a number, or a list with a number for each action")
        return costs if isinstance(value, list) else costs[0]

    @field_validator("reward_clip", mode="plain")
    @classmethod
    def _check_reward_clip(cls, value: Any) -> bool | float:
        if isinstance(value, bool) or (isinstance(value, int | float) and 0 < value < 1e38):
            return value
        raise ValueError("must be a number above 0, true (for 1) or false")


class NetworkTable(Options):
    memory: Literal["gru", "lstm"] | None = None
    """Add a recurrent layer, "gru" or "lstm", after the hidden layers, for observations that do not
    tell states apart. The agent then learns from sequences of `replay.sequence_steps`."""
    memory_units: Count = Field(default=128, le=4096)
    """The width of the recurrent layer, and of the dense layer that follows it."""
    memory_inputs: list[Literal["action", "reward"]] = Field(default=["action"], max_length=2)
    """What the recurrent layer gets from the previous step: "action", "reward", both or none."""
    scale_inputs: bool = True
    """Scale each element of an observation that has finite bounds to ±1, and bytes to 0…1.
    A bound beyond ±10⁶ counts as infinite."""
    normalize_inputs: bool = False
    """Standardise observations, except images, by their running mean and variance."""
    normalize_epsilon: float = Field(default=1e-8, ge=1e-30, le=1e30)
    """What `normalize_inputs` adds to the variance. Inputs that vary by less than its square root
    stay faint."""
    codes: dict[str, Annotated[list[_Code], Field(min_length=2, max_length=64)]] | None = None
    """Read the numbers of an observation as categories, as on a board: { observation = [0, 1, 2] }.
    The key is the name of a part of the observation, and the first code is the background. A
    number that is not listed counts as a mix of the two codes around it, or beyond them all as
    the nearest one."""
    normalize_values: bool = False
    """Learn Q-values divided by the spread of recent returns, so that the rewards' units do not
    matter. The agent's options are then in those units, and its Q-values in the rewards'."""
    active_bins: Schedule | None = None
    """Choose from only this many of each dimension's `env.bins`. A schedule makes the actions grow
    finer, as in { start = 3, end = 9 }. The other bins' Q-values are interpolated."""
    convolve: bool = True
    """Pass images through the network's convolutions. false: treat them as flat vectors."""
    center_pictures: bool = False
    """Subtract the mean frame of the warm-up from each image, which leaves the moving parts."""
    picture_gain: float = Field(default=1.0, gt=0, le=1e6)
    """Multiply images by this after any centering, to strengthen small moving objects."""
    mixed_precision: bool = False
    """Compute the hidden layers in bfloat16, for a GPU. Weights and Q-values stay float32."""

    @field_validator("active_bins")
    @classmethod
    def _check_active_bins(cls, bins: Schedule | None) -> Schedule | None:
        if bins and bins.extremes[0] < 2:
            raise ValueError("must be at least 2")
        return bins

    @field_validator("codes")
    @classmethod
    def _check_codes(cls, codes: dict[str, list[float]] | None) -> dict[str, list[float]] | None:
        for name, values in (codes or {}).items():
            if np.diff(np.sort(np.array(values, np.float32))).min() < 1e-30:
                raise ValueError(f"has a code twice for `{name}`. List each code once")
        return codes


class ReplayTable(Options):
    capacity: Count = 100_000
    """The size of the replay buffer in steps, summed over all environments. The final observation
    of a truncated episode takes the room of one step."""
    on_device: bool = True
    """On JAX with a GPU, also keep the images in GPU memory if they fit. Results do not change."""
    sequence_steps: Count = Field(default=32, le=4096)
    """With `network.memory`, the number of consecutive steps in a sample. To learn that something
    is worth remembering, one sample must hold both it and the step that needs it."""
    burn_in_steps: int = Field(default=0, ge=0, le=4096)
    """With `network.memory`, begin this many steps before each sample, without learning from them,
    to bring its stored hidden state up to date."""


class AgentTable(Options):
    gamma: Fraction = 0.99
    """The discount factor γ: the weight of a reward that comes one step later."""


class OptimizerTable(Options):
    learning_rate: Schedule = as_written(1e-3)
    """The learning rate, or a schedule such as { start = 1e-3, end = 1e-4, shape = "cosine" }."""
    clip_norm: float | None = Field(default=10.0, gt=0)
    """Scale the gradient down if its global norm is above this."""
    clip_value: float | None = Field(default=None, gt=0)
    """Clip each element of the gradient to ± this, before `clip_norm`."""

    @field_validator("learning_rate")
    @classmethod
    def _check_learning_rate(cls, rate: Schedule) -> Schedule:
        lowest, highest = rate.extremes
        if lowest < 0 or highest == 0:
            raise ValueError("must be above 0")
        return rate


class Limits(Options):
    """The limits in [train]. They are read first, as percentages such as "20%" refer to them."""

    steps: Count | None = DEFAULT_RUN_STEPS
    """Stop after this many steps, summed over all environments. The default does not apply if
    `episodes` or `max_minutes` is set."""
    episodes: Count | None = None
    """Stop after this many episodes."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Stop after this many minutes. A run ends at the first limit that it reaches."""

    @model_validator(mode="before")
    @classmethod
    def _another_limit_replaces_the_default(cls, table: dict[str, Any]) -> dict[str, Any]:
        is_limited = table.get("episodes") or table.get("max_minutes")
        return {"steps": False, **table} if is_limited else table


def downloaded_dataset(name: str) -> Path | None:
    """Return the folder of the Minari dataset with this id, if it is on this machine."""
    if not re.fullmatch(r"\w[\w/-]*-v\d+", name):
        return None
    # Minari's own function would create this folder.
    store = os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")
    return Path(store, name).resolve() if os.path.isdir(Path(store, name)) else None


class Imitation(Schedule):
    # Exponential, as the gap that a weight can hold open between two actions is proportional to it.
    start: NonNegativeFloat = 5.0
    end: NonNegativeFloat = 0.001
    decay_steps: StepCount = as_written("50%")
    shape: Literal["linear", "exponential", "cosine", "constant"] = "exponential"


class TrainTable(Limits):
    init_from: FilePath | None = None
    """Start from the weights of this checkpoint, or of this run folder's best.keras."""
    demonstrations: FilePath | None = None
    """Also learn from this Minari dataset: a folder, as from `qtool record`, or the id of one that
    is downloaded. It is pretrained on, and then makes up a share of each batch."""
    pretrain_updates: int = Field(default=3000, ge=0, le=10**9)
    """The number of updates on `demonstrations` alone, before the first step."""
    demonstration_share: float = Field(default=0.25, gt=0, le=0.9)
    """The share of each batch that is `demonstrations`. They come on top of `batch_size`."""
    imitation: Imitation | None = None
    """The weight of the loss for not choosing what the `demonstrations` chose, as a number or a
    schedule. Left out, it falls exponentially from 5 to 0.001 over half of the run. false: learn
    only their values."""
    offline: bool = False
    """Learn from `demonstrations` alone. Each update then counts as a step, in `steps` and in every
    schedule and interval. The environment is only evaluated on, and [env] may be left out."""
    solved_at: float | None = None
    """Record the step at which the mean return over `window_episodes` first reaches this."""
    stop_learning_at: float | None = None
    """Stop updating, but keep acting, once the mean return over `window_episodes` reaches this."""
    window_episodes: Count = Field(default=100, le=1_000_000)
    """The number of latest training episodes over which the reported means are taken."""
    warmup_steps: StepCount = 1000
    """The number of random steps before the first update. Left out: at most a tenth of the run."""
    batch_size: Count = Field(default=64, le=65_536)
    """The number of samples in one gradient update: steps, or with `network.memory` sequences."""
    every_steps: Count = 16
    """The number of steps, summed over all environments, between two rounds of updates."""
    updates: Count = Field(default=8, le=1_000_000)
    """The number of gradient updates in each round. A round is one compiled call, so 32 updates
    every 64 steps are faster than 1 every 2."""
    overlap: bool = False
    """Run the updates while the environments take their next step, so the agent acts on weights
    that are one step older. It helps if both take milliseconds and each has a CPU core. The last
    step's updates are made only if the run is resumed."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """Where the updates are computed. "auto": on a GPU if the backend finds one, and the network
    has convolutions or at least 262,144 weights."""
    target_sync_updates: int | None = Field(default=100, ge=0, lt=2**31)
    """The number of updates between two syncs of the target network. 0: no target network."""
    target_tau: float = Field(default=1.0, gt=0, le=1)
    """Each sync moves the target network by this fraction of the way to the online one (Polyak
    averaging). A value below 1 replaces a default or inherited `target_sync_updates` with 1."""
    average_tau: float = Field(default=1.0, gt=0, le=1)
    """If below 1, act with and save a moving average of the weights. Each update moves the average
    by this fraction."""
    random_shift: tuple[NonNegativeFloat, NonNegativeFloat] = as_written(0)
    """Augment sampled images with a random shift of up to this many pixels. A pair gives
    [horizontal, vertical]."""
    random_stretch: float = Field(default=1.0, ge=1, le=4)
    """Augment sampled images by stretching them to the right, by a random factor up to this. What
    comes at a player on the left edge then looks farther and faster, and arrives as soon."""
    report_every_steps: StepCount | None = as_written("1%")
    """The number of steps between two rows of progress.csv. 0: only one at the end."""
    report_every_episodes: Count | None = None
    """The number of episodes between two rows of progress.csv. It replaces the default of
    `report_every_steps`."""
    tensorboard: bool = False
    """Also write TensorBoard event files, with the metrics and histograms of the weights."""
    checkpoint_every_steps: StepCount | None = 50_000
    """The number of steps between two saves of last.keras and the state for `resume`. 0: off.
    Left out: at least 2,000 for each parallel environment."""
    checkpoint_every_episodes: Count | None = None
    """The number of episodes between two saves. It replaces the default of
    `checkpoint_every_steps`."""
    checkpoint_every_minutes: float | None = Field(default=5.0, ge=0)
    """Also save whenever this many minutes have passed without a save."""
    keep_checkpoints: int | None = Field(default=0, ge=0)
    """Keep this many of the latest saves by steps or episodes as numbered checkpoints."""

    @model_validator(mode="before")
    @classmethod
    def _adapt_the_defaults(cls, table: Any, info: ValidationInfo) -> Any:
        defaults = {
            f"{event}_every_steps": 0
            for event in ("report", "checkpoint")
            if table.get(f"{event}_every_episodes")
        }
        spaced = _STEPS_PER_SAVE * (info.context.env_count if info.context else 1)
        if spaced > cls.model_fields["checkpoint_every_steps"].default:
            defaults.setdefault("checkpoint_every_steps", spaced)
        if info.context and info.context.run_steps < 10 * cls.model_fields["warmup_steps"].default:
            defaults["warmup_steps"] = info.context.run_steps // 10
        if table.get("demonstrations") and table.get("offline") is not True:
            return defaults | {"imitation": {}} | table
        return defaults | table

    @field_validator("demonstrations", mode="wrap")
    @classmethod
    def _find_a_dataset_by_its_id(cls, given: Any, as_a_path: Callable[[Any], Any]) -> Any:
        path = as_a_path(None if given is False else given)
        found = path and not os.path.lexists(path) and downloaded_dataset(str(given))
        return str(found) if found else path

    @field_validator("imitation")
    @classmethod
    def _check_imitation(cls, weight: Schedule | None) -> Schedule | None:
        if weight and weight.extremes[0] < 0:
            raise ValueError("must be at least 0")
        return weight

    @field_validator("random_shift", mode="before")
    @classmethod
    def _expand_to_a_pair(cls, most: Any) -> Any:
        return most if isinstance(most, list | tuple) else (most, most)

    @field_validator("target_tau")
    @classmethod
    def _check_target_tau(cls, tau: float, info: ValidationInfo) -> float:
        if tau < 1 and not info.data.get("target_sync_updates", 1):
            raise ValueError("has no target network to move. Set train.target_sync_updates = 1")
        return tau

    @field_validator("warmup_steps")
    @classmethod
    def _check_warmup_steps(cls, warmup: int, info: ValidationInfo) -> int:
        steps = info.data.get("steps")
        if steps and warmup > steps:
            raise ValueError(
                f"is longer than the whole run (train.steps = {steps}), so nothing would be "
                "learned. Lower it, or raise train.steps"
            )
        return warmup

    @model_validator(mode="after")
    def _check_for_a_limit(self) -> Self:
        if not (self.steps or self.episodes or self.max_minutes):
            raise ValueError("has no limit. Set steps, episodes or max_minutes")
        return self


class EvalTable(Options):
    every_steps: StepCount | None = as_written("5%")
    """The number of steps between two evaluations of the greedy policy, from the first update
    on. One also follows training. 0: never evaluate; best.keras is then the same as last.keras."""
    episodes: Count = Field(default=20, le=1_000_000)
    """The number of episodes in one evaluation."""
    epsilon: Fraction = 0.0
    """The probability of a random action in an evaluation. `qtool eval` has its own --epsilon."""
    stop_at: float | None = None
    """Stop once an evaluation reaches this mean return and a second one confirms it."""
    patience_steps: StepCount | None = None
    """Stop once the evaluations have not improved for this many steps, nor in the second half of
    the run. While they are no better than random play, wait eight times as long, and four times
    while most episodes terminate although their other steps pay."""
    time_share: float | None = Field(default=None, gt=0, lt=1)
    """Skip and shorten evaluations so that they take at most about this share of the time. Which
    steps are evaluated then depends on the machine's speed."""
    best_by: str | None = None
    """The measure that chooses best.keras. Left out, or "return": the mean return. "info.NAME": the
    mean of `info["NAME"]` at the ends of the episodes. "min:info.NAME": the same, lowest first."""
    baseline: bool = True
    """Evaluate a random policy before training, for comparison."""
    final_episodes: Count | None = Field(default=None, le=1_000_000)
    """When training ends, play this many new greedy episodes with the final weights."""
    cap_steps: Count = 10_000
    """If the environment has no time limit, truncate evaluation episodes at this many steps."""
    env: dict[str, Any] = Field(default={})
    """Overrides of [env] for evaluation, such as other levels. The spaces must stay the same."""

    @field_validator("best_by")
    @classmethod
    def _check_best_by(cls, text: str | None) -> str | None:
        if text not in (None, "return") and not info_objective(text):
            raise ValueError(
                'must be "return", "info.NAME" or "min:info.NAME" (where lower is better). '
                "NAME is a number in the `info` of an episode's last step"
            )
        return text

    @field_validator("stop_at", "final_episodes", "patience_steps")
    @classmethod
    def _off_without_evaluation(cls, value: float | None, info: ValidationInfo) -> float | None:
        # `every_steps = 0` also turns these off, as a recipe may have inherited them.
        return value if info.data.get("every_steps") else None
