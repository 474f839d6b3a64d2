"""Keras's optimizers and their options, listed so that a typo is found without importing Keras."""

from functools import cache
from typing import Any

from pydantic import Field, create_model

from qtool.errors import InputError, suggest
from qtool.plugin.options import Options

_MOMENTS = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}

# A test checks this table against the installed Keras.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "Adadelta": {"rho": 0.95, "epsilon": 1e-7},
    "Adafactor": {
        "beta_2_decay": -0.8,
        "epsilon_1": 1e-30,
        "epsilon_2": 1e-3,
        "clip_threshold": 1.0,
        "relative_step": True,
    },
    "Adagrad": {"initial_accumulator_value": 0.1, "epsilon": 1e-7},
    "Adam": {**_MOMENTS, "amsgrad": False},
    "Adamax": _MOMENTS,
    "AdamW": {**_MOMENTS, "amsgrad": False, "weight_decay": 0.004},
    "Ftrl": {
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "l1_regularization_strength": 0.0,
        "l2_regularization_strength": 0.0,
        "l2_shrinkage_regularization_strength": 0.0,
        "beta": 0.0,
    },
    "Lamb": _MOMENTS,
    "Lion": {"beta_1": 0.9, "beta_2": 0.99},
    "Muon": {
        "adam_beta_1": 0.9,
        "adam_beta_2": 0.999,
        "adam_weight_decay": 0.004,
        "adam_lr_ratio": 1.0,
        "epsilon": 1e-7,
        "weight_decay": 0.004,
        "muon_a": 3.4445,
        "muon_b": -4.775,
        "muon_c": 2.0315,
        "momentum": 0.95,
        "ns_steps": 5,
        "nesterov": True,
        "rms_rate": 0.2,
    },
    "Nadam": _MOMENTS,
    "RMSprop": {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "centered": False},
    "ScheduleFreeAdamW": {**_MOMENTS, "epsilon": 1e-8, "warmup_steps": 0},
    "SGD": {"momentum": 0.0, "nesterov": False},
}

_DECAY_RATES = {"beta_1", "beta_2", "adam_beta_1", "adam_beta_2", "rho", "momentum"}


def find_optimizer(kind: str) -> str:
    """Return the name of the Keras class for a `kind`, ignoring case and underscores."""
    names = {name.lower(): name for name in OPTIMIZERS}
    if (name := names.get(kind.lower().replace("_", ""))) is None:
        raise InputError(f"Keras has no optimizer `{kind}`. {suggest(kind, names)}")
    return name


@cache
def optimizer_options(name: str) -> type[Options]:
    fields: dict[str, Any] = {"weight_decay": (float, Field(default=0.0, ge=0))}
    for key, default in OPTIMIZERS[name].items():
        limits: dict[str, Any] = {"le": 0} if default < 0 else {"ge": 0}
        if key in _DECAY_RATES:
            limits["lt"] = 1
        fields[key] = (type(default), Field(default, **({} if type(default) is bool else limits)))
    return create_model(f"{name}Options", __base__=Options, **fields)
