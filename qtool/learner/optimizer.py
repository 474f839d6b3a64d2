"""Keras's optimizers, in a form that runs inside a pure function on either backend."""

from typing import Any

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

_ELEMENTWISE = (
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "Ftrl",
    "Lion",
    "Nadam",
    "RMSprop",
    "SGD",
)


class _BackendNeutral(keras.optimizers.Optimizer):  # type: ignore[misc]
    """On TensorFlow these methods write straight to the variables, past a `StatelessScope`."""

    assign = BaseOptimizer.assign
    assign_add = BaseOptimizer.assign_add
    assign_sub = BaseOptimizer.assign_sub
    _var_key = BaseOptimizer._var_key
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step


def make_optimizer(kind: str | type, **options: Any) -> Any:
    """From a class, or the name of one of Keras's."""
    base = getattr(keras.optimizers, kind) if isinstance(kind, str) else kind
    return type(base.__name__, (base, _BackendNeutral), {})(**options)


def is_elementwise(optimizer: Any) -> bool:
    """Whether one from `make_optimizer` is known to take no notice of how weights are grouped."""
    return any(type(optimizer).__bases__[0] is getattr(keras.optimizers, n) for n in _ELEMENTWISE)
