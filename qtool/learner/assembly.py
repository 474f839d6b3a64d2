"""Building the learner and its optimizer from a recipe."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np

from qtool.backend import default_keras_settings
from qtool.errors import InputError, MissingPackage
from qtool.extras import pip
from qtool.learner.backends import driver_class
from qtool.learner.backends.driver import on_the_cpu
from qtool.learner.footprint import check_the_batch, limiting_weights, observations_per_update
from qtool.learner.learner import Learner
from qtool.learner.model import build_models, may_convolve
from qtool.learner.shift import Shift
from qtool.learner.state import RecordsSlots
from qtool.learner.update import UpdateRules
from qtool.memory import memory_limit
from qtool.plugin import Agent, Network, Setup
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.tables import OptimizerTable

MAX_FUSED_UPDATES = 256
MAX_FUSED_BYTES, _MAX_FUSED_BYTES_ON_A_GPU = 32 * 2**20, 256 * 2**20
_MIN_WEIGHTS_FOR_A_GPU = 2**18  # with fewer, starting each operation there outweighs its arithmetic
_BATCHES_IN_A_CHECKPOINT = 1000  # how much a checkpoint's input statistics count in a new run


@default_keras_settings()
def make_learner(
    recipe: Recipe,
    setup: Setup,
    network: Network,
    agent: Agent,
    *,
    most_updates_due: int,
    rng: np.random.Generator,
    shift: Shift | None,
    is_real_time: bool,
    set_weights: Callable[[Any], None] | None,
) -> Learner:
    """Build the learner. `set_weights` gets the Q-model before anything is copied from it."""
    with limiting_weights(memory := memory_limit(), recipe.network.origin), on_the_cpu():
        models = build_models(setup, network, agent, recipe.network.core)
        if set_weights:
            set_weights(models.q)
    if not (gpu := _choose_the_gpu(recipe, models.whole)):
        check_the_batch(models.whole, setup, memory)  # a GPU reports a lack of memory itself
    bytes_per_update = observations_per_update(setup) * setup.history * setup.spaces.frame_bytes
    fitting = max((_MAX_FUSED_BYTES_ON_A_GPU if gpu else MAX_FUSED_BYTES) // bytes_per_update, 1)
    rules = UpdateRules(
        target_sync_updates=recipe.train.target_sync_updates or 0,
        target_tau=recipe.train.target_tau,
        average_tau=recipe.train.average_tau,
        clip_value=recipe.optimizer.core.clip_value,
        batches_normalised=_BATCHES_IN_A_CHECKPOINT if recipe.train.init_from else 0,
        shift=shift,
    )
    fused_updates = min(most_updates_due, fitting, MAX_FUSED_UPDATES)
    with nullcontext() if gpu else on_the_cpu():
        optimizer = _optimizer_from(recipe.optimizer)
        return Learner(
            models,
            agent,
            optimizer,
            rules,
            fused_updates=fused_updates,
            rng=rng,
            gpu=gpu,
            acts_meanwhile=is_real_time,
        )


def _choose_the_gpu(recipe: Recipe, model: keras.Model) -> str | None:
    """Return the name of the GPU to train on, or None for the CPU."""
    is_small = not may_convolve(model) and model.count_params() < _MIN_WEIGHTS_FOR_A_GPU
    if recipe.train.device == "cpu" or (recipe.train.device == "auto" and is_small):
        return None
    if not (name := driver_class().gpu_name()) and recipe.train.device == "gpu":
        raise InputError(
            f'train.device is "gpu", but {keras.backend.backend()} finds no GPU. Install its GPU '
            'build, or choose another with --backend: see docs/platforms.md. Or set "auto".'
        )
    return name


def _optimizer_from(choice: Choice[OptimizerTable]) -> Any:
    options = choice.options.model_dump()
    decay = type(choice.options).model_fields.get("weight_decay")
    if decay and not (options["weight_decay"] or decay.default):
        del options["weight_decay"]  # even at 0, Keras would spend time on applying it
    try:
        return make_optimizer(
            choice.kind.plugin,
            learning_rate=choice.core.learning_rate.extremes[1],
            global_clipnorm=choice.core.clip_norm,
            **options,
        )
    except ValueError as error:
        raise InputError(f"{choice.origin}: [optimizer]: {error}") from error


def make_optimizer(kind: str | type, **options: Any) -> Any:
    """Make an optimizer that the update can use, from a class or the name of a Keras class."""
    if isinstance(kind, str) and not hasattr(keras.optimizers, kind):
        upgrade = pip("install", "--upgrade", "keras")
        raise MissingPackage(f"Keras {keras.__version__} has no optimizer {kind}. Run: {upgrade}")
    base = getattr(keras.optimizers, kind) if isinstance(kind, str) else kind
    mixin = driver_class().optimizer_mixin()
    return type(base.__name__, (base, RecordsSlots, *([mixin] if mixin else [])), {})(**options)
