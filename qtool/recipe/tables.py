"""The keys that the core owns in each table of a recipe. All others are a plugin's options."""

from typing import Any, Self

from pydantic import Field, NonNegativeFloat, ValidationInfo, field_validator, model_validator

from qtool.backend import Backend
from qtool.plugin.options import DEFAULT_RUN_STEPS, Count, Fraction, Options, StepCount, as_written
from qtool.plugin.references import FilePath
from qtool.plugin.schedule import Schedule

MAX_SEED = 2**63 - 1


class TopLevel(Options):
    seed: int = Field(default=0, ge=0, le=MAX_SEED)
    """Decides every random number of the run."""
    backend: Backend | None = None
    """Left out: KERAS_BACKEND, else TensorFlow."""


class EnvTable(Options):
    count: Count = Field(default=1, le=4096)
    """How many copies are stepped together. A run's steps round up to a multiple of it."""
    workers: int = Field(default=0, ge=0, le=256)
    """Share the copies out among this many processes. It pays where a step takes milliseconds."""
    history: Count = Field(default=1, le=256)
    """How many of the latest frames the network sees."""
    success_return: float | None = None
    """An episode that returns at least this is a success, unless its `info` has `is_success`.
    Left out: a return above 0."""
    reward_scale: float = Field(default=1.0, gt=0)
    """Multiplies the rewards, for learning only."""
    reward_clip: bool | float = False
    """Clips the scaled rewards to ± this (true: 1), for learning only."""
    action_cost: float | list[float] = 0.0
    """Then taken off, for learning only: the cost of every action but the first, or of each."""

    @field_validator("action_cost", mode="plain")
    @classmethod
    def _is_a_cost(cls, value: Any) -> float | list[float]:
        costs = value if isinstance(value, list) else [0 if value is False else value]
        if not all(type(cost) in (int, float) and abs(cost) < 1e38 for cost in costs):
            raise ValueError("must be a number, or a list with a number for each action")
        return costs if isinstance(value, list) else costs[0]

    @field_validator("reward_clip", mode="plain")
    @classmethod
    def _is_a_limit(cls, value: Any) -> bool | float:
        if isinstance(value, bool) or (isinstance(value, int | float) and 0 < value < 1e38):
            return value
        raise ValueError("must be a number above 0, true (for 1) or false")


class NetworkTable(Options):
    scale_inputs: bool = True
    """Map each element of an observation that has finite bounds to ±1; bytes to 0…1.
    A bound past ±10⁶ counts as infinite."""
    normalize_inputs: bool = False
    """Standardise the numbers of an observation, but for pictures, by their running statistics."""
    convolve: bool = True
    """Give pictures to the network's convolutions. false: they are numbers like any others."""
    center_pictures: bool = False
    """Subtract the warm-up's mean frame from each picture, which leaves what moves."""
    picture_gain: float = Field(default=1.0, gt=0, le=1e6)
    """Multiplies the pictures after that, as small things that move give faint numbers."""
    mixed_precision: bool = False
    """Compute the hidden layers in bfloat16, for a GPU. Weights and Q-values stay float32."""


class ReplayTable(Options):
    capacity: Count = 100_000
    """How many steps are kept, summed over the copies. The final frame of an episode that is
    cut short takes the room of one."""
    on_device: bool = True
    """On JAX with a GPU, keep a copy of the pictures there if they fit. It changes no result."""


class ExplorationTable(Options):
    pass


class AgentTable(Options):
    gamma: Fraction = 0.99
    """The discount: what a reward one step later is worth."""


class OptimizerTable(Options):
    learning_rate: Schedule = as_written(1e-3)
    """A number, or a schedule such as { start = 1e-3, end = 1e-4, shape = "cosine" }."""
    clip_norm: float | None = Field(default=10.0, gt=0)
    """Scale the gradient down to this global norm."""
    clip_value: float | None = Field(default=None, gt=0)
    """Clip each element of the gradient to ± this, before `clip_norm`."""

    @field_validator("learning_rate")
    @classmethod
    def _is_not_negative(cls, rate: Schedule) -> Schedule:
        lowest, highest = rate.extremes
        if lowest < 0 or highest == 0:
            raise ValueError("must be above 0")
        return rate


class Limits(Options):
    """The part of [train] that a share of the run depends on, and that is therefore read first."""

    steps: Count | None = DEFAULT_RUN_STEPS
    """Stop after this many steps, summed over the copies. Left out beside another limit: off."""
    episodes: Count | None = None
    """Stop after this many episodes."""
    max_minutes: float | None = Field(default=None, gt=0)
    """Stop after this much time. A run ends at the first of its limits."""

    @model_validator(mode="before")
    @classmethod
    def _another_limit_replaces_the_default(cls, table: dict[str, Any]) -> dict[str, Any]:
        is_limited = table.get("episodes") or table.get("max_minutes")
        return {"steps": False, **table} if is_limited else table


class TrainTable(Limits):
    init_from: FilePath | None = None
    """Start from the weights of this checkpoint, or of this run folder's best, as --init-from."""
    solved_at: float | None = None
    """Note the step at which the mean return of `window_episodes` first reaches this."""
    stop_learning_at: float | None = None
    """Make no more updates, but play on, once that mean has reached this."""
    window_episodes: Count = Field(default=100, le=1_000_000)
    """How many of the latest training episodes the reported means cover."""
    warmup_steps: StepCount = 1000
    """Random play before the first update. Left out: at most a tenth of the run."""
    batch_size: Count = Field(default=64, le=65_536)
    """The samples in one update."""
    every_steps: Count = 16
    """After this many steps..."""
    updates: Count = Field(default=8, le=1_000_000)
    """...make this many gradient updates. They run in one compiled call, so 64 and 32 is faster
    than 2 and 1."""
    overlap: bool = False
    """Make a step's updates while the environment takes the next step, which so acts on weights
    that are one step older. It pays where both take milliseconds and there is a core for each.
    Those of the last step are left for a `resume`."""
    target_sync_updates: int | None = Field(default=100, ge=0, lt=2**31)
    """Copy the network to its target after this many updates. 0: no target network."""
    target_tau: float = Field(default=1.0, gt=0, le=1)
    """Move the target only this share of the way (Polyak's update). Below 1, it is moved after
    every update unless target_sync_updates is written beside this or later."""
    average_tau: float = Field(default=1.0, gt=0, le=1)
    """Below 1: act on, and save, an average of the weights that each update moves this far."""
    random_shift: tuple[NonNegativeFloat, NonNegativeFloat] = as_written(0)
    """In updates, move each sample's pictures by up to this many pixels, or [sideways, upwards]."""
    report_every_steps: StepCount | None = as_written("1%")
    """How often progress.csv gets a row. 0: only at the end."""
    report_every_episodes: Count | None = None
    """The same in episodes. It turns off a report_every_steps that is not written."""
    tensorboard: bool = False
    """Also write the logs, and at each report histograms of the weights, as event files."""
    checkpoint_every_steps: StepCount | None = 50_000
    """How often last.keras and the state for `resume` are saved. 0: not by steps."""
    checkpoint_every_episodes: Count | None = None
    """The same in episodes. It turns off a checkpoint_every_steps that is not written."""
    checkpoint_every_minutes: float | None = Field(default=5.0, ge=0)
    """Also save when this much time has gone by without a save."""
    keep_checkpoints: int | None = Field(default=0, ge=0)
    """How many of the newest saves by steps or episodes are also kept, numbered."""

    @model_validator(mode="before")
    @classmethod
    def _a_short_run_warms_up_briefly(cls, table: Any, info: ValidationInfo) -> Any:
        usual = cls.model_fields["warmup_steps"].default
        if info.context and info.context.run_steps < 10 * usual:
            return {"warmup_steps": info.context.run_steps // 10, **table}
        return table

    @model_validator(mode="before")
    @classmethod
    def _defaults_give_way(cls, table: Any) -> Any:
        defaults = {
            f"{event}_every_steps": 0
            for event in ("report", "checkpoint")
            if table.get(f"{event}_every_episodes")
        }
        return defaults | table

    @field_validator("random_shift", mode="before")
    @classmethod
    def _one_distance_serves_both_ways(cls, most: Any) -> Any:
        return most if isinstance(most, list | tuple) else (most, most)

    @field_validator("target_tau")
    @classmethod
    def _has_a_target(cls, tau: float, info: ValidationInfo) -> float:
        if tau < 1 and not info.data.get("target_sync_updates", 1):
            raise ValueError("has no target network to move. Set train.target_sync_updates = 1")
        return tau

    @field_validator("warmup_steps")
    @classmethod
    def _fits_in_the_run(cls, warmup: int, info: ValidationInfo) -> int:
        steps = info.data.get("steps")
        if steps and warmup > steps:
            raise ValueError(
                f"is longer than the whole run (train.steps = {steps}), so nothing would be "
                "learned. Lower it, or raise train.steps"
            )
        return warmup

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if not (self.steps or self.episodes or self.max_minutes):
            raise ValueError("has no limit. Set steps, episodes or max_minutes")
        return self


class EvalTable(Options):
    every_steps: StepCount | None = as_written("5%")
    """How often the greedy policy is scored; also once at the end. 0: no evaluation of any sort,
    and best.keras is then the last one."""
    episodes: Count = Field(default=20, le=1_000_000)
    """The episodes of one evaluation."""
    epsilon: Fraction = 0.0
    """The probability of a random action in them. `qtool eval` has its own --epsilon."""
    stop_at: float | None = None
    """Stop once an evaluation reaches this mean return and a second, fresh one confirms it."""
    baseline: bool = True
    """Score a random policy before training, to compare with."""
    final_episodes: Count | None = Field(default=None, le=1_000_000)
    """When training ends, play this many fresh, greedy episodes with the last weights."""
    cap_steps: Count = 10_000
    """Cut an episode off here, with a warning, if the environment has no time limit."""
    env: dict[str, Any] = Field(default={})
    """What differs from [env]: other levels, a longer limit. The spaces must stay."""

    @field_validator("stop_at", "final_episodes")
    @classmethod
    def _needs_evaluations(cls, value: float | None, info: ValidationInfo) -> float | None:
        # Turning evaluation off turns off all of it that a recipe brought along.
        return value if info.data.get("every_steps") else None
