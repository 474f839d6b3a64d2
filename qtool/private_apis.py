"""Every use of a private API of TensorFlow or Keras. All but one only save time.

If a release removes or changes one, qtool takes a public way to the same results instead.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np


@contextmanager
def without_importing_tensorflow() -> Iterator[None]:
    """On another backend, keep Keras from importing TensorFlow only to check a type."""
    try:
        from keras.src.utils.module_utils import tensorflow

        settings = vars(tensorflow)
    except (ImportError, TypeError):
        settings = {}  # Keras then imports it, which only costs time
    available = settings.get("_available")
    if "tensorflow" not in sys.modules:
        settings["_available"] = False
    try:
        yield
    finally:
        settings["_available"] = available


@cache
def correct_an_old_keras_addition() -> None:
    """Make `ops.add` of [B, A] and [B, 1] right on TensorFlow, as it is from Keras 3.16.

    If B equals A, Keras 3.13 adds the column as a row, which silently spoils a dueling network.
    """
    import keras
    import tensorflow as tf
    from keras.src import backend

    functions = getattr(backend, "ops", backend).numpy
    usual = functions.add

    def add(x1: Any, x2: Any) -> Any:
        first, second = (list(getattr(x, "shape", ())) for x in (x1, x2))
        is_a_bias = second[-1:] == first[-1:] != [1]
        if len(first) < 2 or not second or is_a_bias:
            return usual(x1, x2)
        x1, x2 = map(keras.ops.convert_to_tensor, (x1, x2))
        dtype = keras.backend.result_type(x1.dtype, x2.dtype)
        return tf.add(tf.cast(x1, dtype), tf.cast(x2, dtype))

    functions.add = add


def arguments_of(operation: Any) -> tuple[Any, ...]:
    """Return the tensors and constants that an operation in a Keras model was called with.

    Callers take an AttributeError to mean that these cannot be known.
    """
    return tuple(operation._inbound_nodes[0].arguments.args)


def fastest_call(function: Any) -> Callable[..., Sequence[Any]]:
    """Wrap a concrete TensorFlow function so that its arguments go unchecked, if that works.

    The public call spends longer on checking the arguments than a small update takes.
    """
    return _unchecked_call(function) if _unchecked_calls_work() else function


def _unchecked_call(function: Any) -> Callable[..., Sequence[Any]]:
    from tensorflow.python.eager import context, execute
    from tensorflow.python.framework.ops import EagerTensor

    eager, captured, count = context.context(), function.captured_inputs, len(function.outputs)
    are_tensors = frozenset([EagerTensor]).issuperset

    def call(*arguments: Any) -> Sequence[Any]:
        tensors = list(arguments)
        if not are_tensors(map(type, tensors)):
            # These may share the arrays' memory, which is safe as the call is synchronous.
            device = eager.device_name
            tensors = [EagerTensor(a, device) if isinstance(a, np.ndarray) else a for a in tensors]
        return execute.quick_execute(function.name, count, tensors + captured, None, eager)

    return call


@cache
def _unchecked_calls_work() -> bool:
    import tensorflow as tf

    negate = tf.function(tf.negative, autograph=False).get_concrete_function(tf.TensorSpec([1]))
    with suppress(Exception):  # a changed API may fail in any way
        return np.array_equal(_unchecked_call(negate)(np.ones(1, np.float32)), [[-1]])
    return False


@cache
def stateless_optimizer_mixin() -> type | None:
    """Return a base class that makes an optimizer respect a `StatelessScope` on TensorFlow.

    It replaces the methods that write straight to the variables with Keras's generic ones.
    Returns None unless a trial step with it changes the scope's value and only that.
    """
    import keras

    with suppress(Exception):  # a changed API may fail in any way
        from keras.src.optimizers.base_optimizer import BaseOptimizer

        names = ["assign", "assign_add", "assign_sub"]
        names += ["_var_key", "_apply_weight_decay", "_backend_update_step"]
        methods = {name: getattr(BaseOptimizer, name) for name in names}
        mixin = type("Stateless", (keras.optimizers.Optimizer,), methods)
        sgd = type("Trial", (keras.optimizers.SGD, mixin), {})(1.0, momentum=0.5, weight_decay=0.5)
        sgd.build([weight := keras.Variable(8.0)])
        with keras.StatelessScope([(v, v) for v in (weight, *sgd.variables)]) as scope:
            sgd.apply([keras.ops.ones(())], [weight])
        if (float(scope.get_current_value(weight)), weight.numpy()) == (3, 8):
            return mixin
    return None
